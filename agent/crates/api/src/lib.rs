//! The connection to the API server, and what has been learned of the node's pods.

pub mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as k8s;
use kube::{Client, Config};
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{sleep, timeout};

use npu_agent_engine::Backoff;
use npu_agent_model::{PodName, Snapshot};
use npu_agent_model::{Pod, Pods};
use npu_agent_engine::{ProblemKind, NodeReader};

/// Changes that come together, as at start, are written together.
pub const GATHER: Duration = Duration::from_millis(100);
const CONFLICT: u16 = 409;
const WRITE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Api {
    client: Sender<Option<Client>>,
    pods: Sender<Option<Pods>>,
    reader: NodeReader,
}

/// Wakes a writer when the snapshot or the pods change.
pub struct Changes(Receiver<Arc<Snapshot>>, Receiver<Option<Pods>>);

impl Changes {
    pub async fn next_pods(&mut self) -> Result<()> {
        Ok(self.1.changed().await?)
    }

    pub async fn next(&mut self) -> Result<()> {
        tokio::select! {
            changed = self.0.changed() => Ok(changed?),
            changed = self.1.changed() => Ok(changed?),
        }
    }
}

pub fn retries() -> Backoff {
    Backoff::new(Duration::from_millis(500), Duration::from_secs(20))
}

pub async fn client() -> Result<Client> {
    let mut config = Config::infer().await.context("no cluster access")?;
    // Each writer has a back-off of its own, and tries again with newer data.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

/// The server's own words, or else the root cause.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = || std::iter::successors(Some(error), |error| error.source());
    let refusal = chain().find_map(|error| match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.message.clone()),
        _ => None,
    });
    refusal.or_else(|| chain().last().map(ToString::to_string)).unwrap_or_default()
}

impl Api {
    pub fn new(reader: &NodeReader) -> Self {
        Self { client: Sender::default(), pods: Sender::default(), reader: reader.clone() }
    }

    pub async fn connect(&self) -> Client {
        let mut delays = retries();
        loop {
            match client().await {
                Ok(client) => {
                    self.report("connect", None);
                    self.client.send_replace(Some(client.clone()));
                    return client;
                }
                Err(error) => self.report("connect", Some(format!("{error:#}"))),
            }
            sleep(delays.jittered()).await;
        }
    }

    /// Waits until there is a client.
    pub async fn connected(&self) -> Result<Client> {
        let client = self.client.subscribe().wait_for(Option::is_some).await?.clone();
        client.context("no cluster access")
    }

    /// Absent until they have been listed once.
    pub fn pods(&self) -> Option<Pods> {
        self.pods.borrow().clone()
    }

    pub fn publish_pods(&self, pods: Pods) {
        self.pods.send_replace(Some(pods));
    }

    pub fn changes(&self) -> Changes {
        Changes(self.reader.snapshot.clone(), self.pods.subscribe())
    }

    pub async fn fetch_pod(&self, name: &PodName) -> Result<Option<Arc<Pod>>> {
        let client = self.client.borrow().clone().context("no cluster access")?;
        let found =
            kube::Api::<k8s::Pod>::namespaced(client, &name.namespace).get_opt(&name.name).await?;
        Ok(found.map(|pod| reduce_pod(pod).1))
    }

    pub fn report(&self, purpose: &'static str, error: Option<String>) {
        self.reader.counters.api_errors.fetch_add(error.is_some().into(), Ordering::Relaxed);
        self.reader
            .notice(ProblemKind::Api(purpose), error.map(|why| format!("API server, {purpose}: {why}")));
    }

    /// The error is the HTTP status, if there was one. A conflict is routine, and is not reported.
    pub async fn write<T>(
        &self,
        purpose: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Option<u16>> {
        self.reader.counters.api_writes.fetch_add(1, Ordering::Relaxed);
        let (outcome, error) = match timeout(WRITE_LIMIT, request).await {
            Ok(Ok(written)) => (Ok(written), None),
            Ok(Err(kube::Error::Api(status))) => {
                (Err(Some(status.code)), (status.code != CONFLICT).then_some(status.message))
            }
            Ok(Err(error)) => (Err(None), Some(describe(&error))),
            Err(_) => (Err(None), Some("no answer within 10s".to_owned())),
        };
        self.report(purpose, error);
        outcome
    }
}
