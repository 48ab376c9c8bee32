//! The asynchronous runtime that commands run on.

use std::time::Duration;
use std::{process, thread};

use anyhow::Result;
use tokio::runtime::Builder;

use crate::agent;

/// Longer than an orderly stop can take, and within the 10 s that the chart gives a pod to end.
const STOP_LIMIT: Duration = Duration::from_millis(9500);

/// Runs on the calling thread alone. That is enough for the work, and it matters for the probes:
/// the kernel kills each when the thread that spawned it ends, and this thread outlives them all.
pub fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A write to a dead disk must not keep the agent from exiting.
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

/// Ends the process if it outlasts SIGTERM or SIGINT by [`STOP_LIMIT`]. The main thread cannot see
/// a signal while it is stuck in the kernel, as on a dead mount during the start.
pub fn exit_if_stopping_hangs() -> Result<()> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let signalled = {
        let _context = runtime.enter();
        agent::termination()?
    };
    thread::Builder::new().name("stop-limit".to_owned()).spawn(move || {
        if runtime.block_on(signalled).is_ok() {
            thread::sleep(STOP_LIMIT);
            process::exit(1);
        }
    })?;
    Ok(())
}
