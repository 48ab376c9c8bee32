//! The loop that brings an object to its wanted state, and backs off while that fails.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use crate::client::retries;

/// How long a writer waits after a change, so that a burst of changes takes one write.
pub const GATHER: Duration = Duration::from_millis(100);

/// The result of one pass, which decides when the next one starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// Nothing is left to do. The back-off is reset, and the next pass waits for a change.
    Settled,
    /// The next pass starts after this pause. The back-off stays as it is.
    RepeatAfter(Duration),
    /// The next pass starts after the back-off's next delay.
    Failed,
}

/// A writer that [`reconcile_loop`] drives. An `Err` from any method ends the loop, so a failure
/// that can be retried is [`Outcome::Failed`] instead.
pub trait Reconciler: Send {
    /// Compares the wanted state with the present one, and writes the difference.
    fn reconcile(&mut self) -> impl Future<Output = Result<Outcome>> + Send;

    /// Returns when another pass may have something to do.
    fn wait_for_change(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Waits after a failed pass. `delay` is the back-off's next delay.
    fn wait_to_retry(&mut self, delay: Duration) -> impl Future<Output = Result<()>> + Send {
        async move {
            sleep(delay).await;
            Ok(())
        }
    }
}

/// Runs the first pass at once.
pub async fn reconcile_loop(mut reconciler: impl Reconciler) -> Result<Infallible> {
    let mut backoff = retries();
    loop {
        match reconciler.reconcile().await? {
            Outcome::Settled => {
                backoff.reset();
                reconciler.wait_for_change().await?;
            }
            // Even a sleep of zero would wait for the timer's next tick.
            Outcome::RepeatAfter(Duration::ZERO) => {}
            Outcome::RepeatAfter(pause) => sleep(pause).await,
            Outcome::Failed => reconciler.wait_to_retry(backoff.jittered()).await?,
        }
    }
}
