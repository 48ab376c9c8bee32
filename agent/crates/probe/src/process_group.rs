//! A probe leads a process group, which also holds the tools that it and the driver start.
//! Whenever the probe ends, the whole group must be killed, since nothing else would time those
//! tools out.

use std::thread;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, killpg, raise};
use nix::unistd::{Pid, getpid};

pub fn kill(leader: Pid) {
    let _ = killpg(leader, Signal::SIGKILL);
}

/// Ends the calling probe and its group. `exit` would run the driver's destructors while its calls
/// are still in flight.
pub fn kill_own() {
    kill(getpid());
    let _ = raise(Signal::SIGKILL);
}

/// Makes the calling probe end its group when the agent dies. Call it before starting any thread.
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
