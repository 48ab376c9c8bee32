//! A probe leads a process group, which also holds the tools that it and the driver start.
//! Whenever the probe ends, the whole group must: nothing else would time those tools out.

use std::thread;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, killpg, raise};
use nix::unistd::{Pid, getpid};

pub fn kill(leader: Pid) {
    let _ = killpg(leader, Signal::SIGKILL);
}

/// In the probe. Not `exit`, which would run the driver's destructors while its calls are in flight.
pub fn kill_own() {
    kill(getpid());
    let _ = raise(Signal::SIGKILL);
}

/// In the probe, before it starts any other thread: ends the group when the agent dies.
pub fn end_with_parent() -> Result<()> {
    // SIGKILL would leave the probe no time to kill its tools.
    let parent_died = SigSet::from(Signal::SIGHUP);
    parent_died.thread_block()?;
    thread::Builder::new().name("parent".to_owned()).spawn(move || {
        let _ = parent_died.wait();
        kill_own();
    })?;
    Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGHUP)?)
}
