//! The asynchronous runtime that commands run on.

use std::time::Duration;

use anyhow::Result;

/// Runs on the calling thread alone. That is enough for the work, and it matters for the probes:
/// the kernel kills each when the thread that spawned it ends, and this thread outlives them all.
pub fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A write to a dead disk must not keep the agent from exiting.
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}
