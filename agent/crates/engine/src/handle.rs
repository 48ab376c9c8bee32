//! How other tasks send inputs and requests to the engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use npu_agent_model::{Action, Input, Lease, LeaseRefusal, LeasedDevice};
use thiserror::Error;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::activity::TaskActivity;
use crate::lease_call::{CallId, LeaseCall};
use crate::problems::Problems;

pub(crate) enum Message {
    /// Nothing is published between two inputs of one message.
    Inputs(Vec<Input>),
    Act(String, Action, oneshot::Sender<Result<String, EngineError>>),
    Lease(CallId, Box<Lease>, oneshot::Sender<Result<Vec<LeasedDevice>, LeaseRefusal>>),
    /// With the keys of the leases that the call has given to kubelet.
    CallEnded(CallId, Vec<String>),
    Ping(oneshot::Sender<u64>),
}

/// A revision of the state for each of its two files.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Revisions {
    pub state: u64,
    pub spare: u64,
}

/// The latest attempt to write the state file.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Written {
    pub attempted: Revisions,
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
    /// The highest that any caller has waited for. The store writes those without delay.
    pub(crate) awaited: watch::Sender<Revisions>,
    lease_calls: Arc<AtomicU64>,
    pods_changed: Arc<Notify>,
    stopping: watch::Sender<bool>,
    pub problems: Problems,
    pub activity: TaskActivity,
}

impl EngineHandle {
    pub(crate) fn new(messages: mpsc::Sender<Message>) -> Self {
        Self {
            messages,
            written: watch::Sender::default(),
            awaited: watch::Sender::default(),
            lease_calls: Arc::default(),
            pods_changed: Arc::default(),
            stopping: watch::Sender::default(),
            problems: Problems::default(),
            activity: TaskActivity::default(),
        }
    }

    /// The inputs are lost only while the agent shuts down.
    pub async fn send(&self, inputs: impl IntoIterator<Item = Input>) {
        self.post(Message::Inputs(inputs.into_iter().collect())).await;
    }

    pub(crate) async fn post(&self, message: Message) {
        let _ = self.messages.send(message).await;
    }

    pub(crate) async fn ask<T>(
        &self,
        message: impl FnOnce(oneshot::Sender<T>) -> Message,
    ) -> Result<T, EngineError> {
        let (reply, replied) = oneshot::channel();
        self.post(message(reply)).await;
        replied.await.map_err(|_| EngineError::Stopping)
    }

    /// Waits until all that was sent before is published, and returns the state's revision.
    pub async fn ping(&self) -> Result<u64, EngineError> {
        self.ask(Message::Ping).await
    }

    /// Waits until all that was sent before is on disk, or has failed to be written.
    pub async fn stored(&self, limit: Duration) -> Result<(), EngineError> {
        self.wait_for_disk(limit, false).await
    }

    /// Like [`Self::stored`], but also waits for the spare, so that damage to one file loses nothing.
    pub async fn stored_twice(&self, limit: Duration) -> Result<(), EngineError> {
        self.wait_for_disk(limit, true).await
    }

    async fn wait_for_disk(&self, limit: Duration, with_spare: bool) -> Result<(), EngineError> {
        let mut attempts = self.written.subscribe();
        let wait = async {
            let state = self.ping().await?;
            let spare = if with_spare { state } else { 0 };
            self.awaited.send_modify(|awaited| {
                awaited.state = awaited.state.max(state);
                awaited.spare = awaited.spare.max(spare);
            });
            let is_attempted = |Written { attempted, .. }: &Written| {
                attempted.state >= state && attempted.spare >= spare
            };
            let attempt = attempts.wait_for(is_attempted).await;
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

    /// Becomes true when the agent stops. A task with something to save drops it once it has.
    pub fn stop_signal(&self) -> watch::Receiver<bool> {
        self.stopping.subscribe()
    }

    /// Returns when every [`Self::stop_signal`] has been dropped, or after `limit`.
    pub async fn announce_stop(&self, limit: Duration) {
        self.stopping.send_replace(true);
        let _ = timeout(limit, self.stopping.closed()).await;
    }

    /// Asks for kubelet's list of pods to be read again now.
    pub fn request_pod_listing(&self) {
        self.pods_changed.notify_one();
    }

    /// Returns after a call of [`Self::request_pod_listing`]. Only one task may wait here.
    pub async fn pod_listing_requested(&self) {
        self.pods_changed.notified().await;
    }

    /// For one call of kubelet's that takes leases.
    pub fn begin_lease_call(&self) -> LeaseCall {
        LeaseCall::new(self.clone(), CallId(self.lease_calls.fetch_add(1, Ordering::Relaxed)))
    }

    /// Returns once the snapshot no longer has the lease; [`Self::stored`] also waits for the disk.
    /// The lease's vNPUs are destroyed after that. An unknown key is not an error.
    pub async fn end_lease(&self, key: &str) -> Result<(), EngineError> {
        self.send([Input::LeaseEnded(key.to_owned())]).await;
        self.ping().await?;
        Ok(())
    }
}
