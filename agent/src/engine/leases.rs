//! Takes and ends leases for kubelet's calls, within their deadlines.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Inbox, Message};
use crate::core::{Given, Input, Lease, LeaseError, Obstacle};
use crate::views::Views;

const RETRY: Duration = Duration::from_millis(20);
/// A scheduler can give a pod's room away before we hear that the pod has ended.
const NEWS_LIMIT: Duration = Duration::from_secs(2);

impl Inbox {
    /// Gives each part, in order, once the lease is on disk and its partitions exist. By then the
    /// snapshot shows it. A new lease that fails, or takes longer than `patience`, is undone.
    pub async fn lease(
        &self,
        lease: Lease,
        views: &Views,
        patience: Duration,
    ) -> Result<Vec<Given>, LeaseError> {
        let started = Instant::now();
        let error = loop {
            let asked = self.ask(|reply| Message::Lease(Box::new(lease.clone()), reply)).await;
            match asked.map_err(LeaseError::Failed)? {
                Ok(given) => {
                    views.pods_changed.notify_one();
                    return Ok(given);
                }
                Err(Obstacle::Passing(_)) if started.elapsed() < patience => {}
                Err(Obstacle::Taken(_)) if started.elapsed() < patience.min(NEWS_LIMIT) => {
                    views.pods_changed.notify_one()
                }
                Err(Obstacle::Passing(error) | Obstacle::Taken(error) | Obstacle::Final(error)) => {
                    break error;
                }
            }
            sleep(RETRY).await;
        };
        self.send([Input::Abandoned(lease.key)]).await;
        Err(error)
    }

    /// Returns once the snapshot lacks the lease; [`Self::stored`] waits for the disk too. Its
    /// partitions are destroyed after that. An unknown key is no error.
    pub async fn end_lease(&self, key: &str) -> Result<(), String> {
        self.send([Input::LeaseEnded(key.to_owned())]).await;
        self.ping().await.map(drop)
    }
}
