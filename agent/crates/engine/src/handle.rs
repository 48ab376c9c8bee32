//! How other tasks send inputs and requests to the engine.

use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{Action, Input, Lease, LeaseError, LeaseRefusal, LeasedDevice};
use thiserror::Error;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::activity::TaskActivity;
use crate::problems::Problems;

const LEASE_RETRY: Duration = Duration::from_millis(20);
/// A scheduler can give away a pod's room before the agent hears that the pod has ended. A lease
/// on occupied room waits this long for that news.
const OCCUPIED_WAIT: Duration = Duration::from_secs(2);

pub(crate) enum Message {
    /// Nothing is published between two inputs of one message.
    Inputs(Vec<Input>),
    Act(String, Action, oneshot::Sender<Result<String, EngineError>>),
    Lease(Box<Lease>, oneshot::Sender<Result<Vec<LeasedDevice>, LeaseRefusal>>),
    Ping(oneshot::Sender<u64>),
}

/// The latest attempt to write the state file.
#[derive(Clone, Default)]
pub(crate) struct Written {
    pub revision: u64,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Error)]
pub enum EngineError {
    #[error("the agent is stopping")]
    Stopping,
    #[error("the disk does not answer")]
    DiskTimeout,
    #[error("{0}")]
    WriteFailed(String),
    /// The core refused an operator's command.
    #[error("{0}")]
    Refused(String),
}

#[derive(Clone)]
pub struct EngineHandle {
    messages: mpsc::Sender<Message>,
    pub(crate) written: watch::Sender<Written>,
    pods_changed: Arc<Notify>,
    pub problems: Problems,
    pub activity: TaskActivity,
}

impl EngineHandle {
    pub(crate) fn new(messages: mpsc::Sender<Message>) -> Self {
        Self {
            messages,
            written: watch::Sender::default(),
            pods_changed: Arc::default(),
            problems: Problems::default(),
            activity: TaskActivity::default(),
        }
    }

    /// The inputs are lost only while the agent shuts down.
    pub async fn send(&self, inputs: impl IntoIterator<Item = Input>) {
        let _ = self.messages.send(Message::Inputs(inputs.into_iter().collect())).await;
    }

    async fn ask<T>(
        &self,
        message: impl FnOnce(oneshot::Sender<T>) -> Message,
    ) -> Result<T, EngineError> {
        let (reply, replied) = oneshot::channel();
        let _ = self.messages.send(message(reply)).await;
        replied.await.map_err(|_| EngineError::Stopping)
    }

    /// Waits until all that was sent before is published, and returns the state's revision.
    pub async fn ping(&self) -> Result<u64, EngineError> {
        self.ask(Message::Ping).await
    }

    /// Waits until all that was sent before is on disk, or has failed to be written.
    pub async fn stored(&self, limit: Duration) -> Result<(), EngineError> {
        let mut attempts = self.written.subscribe();
        let wait = async {
            let revision = self.ping().await?;
            let attempt = attempts.wait_for(|written| written.revision >= revision).await;
            match &attempt.map_err(|_| EngineError::Stopping)?.error {
                Some(error) => Err(EngineError::WriteFailed(error.clone())),
                None => Ok(()),
            }
        };
        timeout(limit, wait).await.unwrap_or(Err(EngineError::DiskTimeout))
    }

    /// Executes an operator's command, and returns the text to show.
    pub async fn act(&self, chip: String, action: Action) -> Result<String, EngineError> {
        self.ask(|reply| Message::Act(chip, action, reply)).await?
    }

    /// Asks for kubelet's list of pods to be read again now.
    pub fn request_pod_listing(&self) {
        self.pods_changed.notify_one();
    }

    /// Returns after a call of [`Self::request_pod_listing`]. Only one task may wait here.
    pub async fn pod_listing_requested(&self) {
        self.pods_changed.notified().await;
    }

    /// Returns the lease's devices, in order, once it is on disk and its vNPUs exist. By then the
    /// snapshot shows it. A new lease that fails, or takes longer than `limit`, is undone.
    pub async fn lease(
        &self,
        lease: Lease,
        limit: Duration,
    ) -> Result<Vec<LeasedDevice>, LeaseError> {
        let started = Instant::now();
        let error = loop {
            let answer = self.ask(|reply| Message::Lease(Box::new(lease.clone()), reply)).await;
            match answer.map_err(|error| LeaseError::Failed(error.to_string()))? {
                Ok(devices) => {
                    self.request_pod_listing();
                    return Ok(devices);
                }
                Err(LeaseRefusal::Pending(_)) if started.elapsed() < limit => {}
                Err(LeaseRefusal::Occupied(_)) if started.elapsed() < limit.min(OCCUPIED_WAIT) => {
                    self.request_pod_listing();
                }
                Err(
                    LeaseRefusal::Pending(error)
                    | LeaseRefusal::Occupied(error)
                    | LeaseRefusal::Final(error),
                ) => break error,
            }
            sleep(LEASE_RETRY).await;
        };
        self.send([Input::Abandoned(lease.key)]).await;
        Err(error)
    }

    /// Returns once the snapshot no longer has the lease; [`Self::stored`] also waits for the disk.
    /// The lease's vNPUs are destroyed after that. An unknown key is not an error.
    pub async fn end_lease(&self, key: &str) -> Result<(), EngineError> {
        self.send([Input::LeaseEnded(key.to_owned())]).await;
        self.ping().await?;
        Ok(())
    }
}
