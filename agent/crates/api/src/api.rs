//! The connection to the API server that all tasks share, and the latest list of the node's pods.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as k8s;
use kube::Client;
use kube::api::ListParams;
use npu_agent_engine::{Counters, EngineHandle, NodeReader, ProblemKind, Problems, ScopedReporter};
use npu_agent_model::{Pod, PodName, Pods, Program, Snapshot};
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{sleep, timeout};

use crate::access::Access;
use crate::client::{REQUEST_TIMEOUT, TIMED_OUT, describe, retries};
use crate::liveness::Liveness;
use crate::pod::reduce_pod;
use crate::retry_after::RetryAfter;
use crate::schedulers_view::SchedulersView;
use crate::status::CONFLICT;

const LONGEST_RETRY_UNIT: Duration = Duration::from_secs(1);

/// The error is the HTTP status, or `None` if the API server gave no answer.
pub type WriteResult<T> = Result<T, Option<u16>>;

#[derive(Clone)]
pub struct Api {
    client: Sender<Option<Client>>,
    pods: Sender<Option<Pods>>,
    schedulers_view: Sender<SchedulersView>,
    snapshot: Receiver<Arc<Snapshot>>,
    problems: Problems,
    /// By purpose. Clones share them, except those from [`Self::scoped`].
    reporters: Arc<Mutex<BTreeMap<&'static str, ScopedReporter>>>,
    counters: Arc<Counters>,
    pub(crate) liveness: Liveness,
    pub(crate) retry_after: RetryAfter,
    /// Signals each write that succeeded or met a conflict. Either shows that the server is up.
    pub(crate) answered_writes: Sender<()>,
    /// The delays of reads are multiples of this. The setting `poll-interval` can only shorten it.
    pub(crate) retry_unit: Duration,
    /// How often objects are listed where they may not be watched.
    pub(crate) poll_interval: Duration,
    /// The role is one of the vendor's, which lack some verbs. So a request that is forbidden is
    /// made again with another verb that does the same job.
    pub has_vendor_role: bool,
}

/// Wakes a writer when the snapshot or the pods change.
pub struct Changes {
    snapshot: Receiver<Arc<Snapshot>>,
    pods: Receiver<Option<Pods>>,
}

impl Changes {
    /// Waits for a change of the pods alone.
    pub async fn next_pods(&mut self) -> Result<()> {
        Ok(self.pods.changed().await?)
    }

    pub async fn next(&mut self) -> Result<()> {
        tokio::select! {
            changed = self.snapshot.changed() => Ok(changed?),
            changed = self.pods.changed() => Ok(changed?),
        }
    }
}

impl Api {
    /// There is no client until [`Self::connect`] has returned.
    pub fn new(engine: &EngineHandle, reader: &NodeReader) -> Self {
        Self {
            client: Sender::default(),
            pods: Sender::default(),
            schedulers_view: Sender::default(),
            snapshot: reader.snapshot.clone(),
            problems: engine.problems.clone(),
            reporters: Arc::default(),
            counters: engine.activity.counters.clone(),
            liveness: Liveness::new(&reader.timing),
            retry_after: RetryAfter::default(),
            answered_writes: Sender::default(),
            retry_unit: reader.timing.poll_interval.min(LONGEST_RETRY_UNIT),
            poll_interval: reader.timing.intervals().object_poll,
            has_vendor_role: reader.program == Program::DevicePlugin,
        }
    }

    /// A clone with problems of its own, for one of several watches or objects that share a
    /// purpose. No other request's success ends them, and they end when the clone is dropped.
    pub fn scoped(&self) -> Self {
        Self { reporters: Arc::default(), ..self.clone() }
    }

    /// Creates the shared client, and retries until that works.
    pub async fn connect(&self) -> Client {
        let client = self.separate_client().await;
        self.client.send_replace(Some(client.clone()));
        client
    }

    /// A client with a connection of its own, for watches whose number has no fixed bound. A server
    /// may allow only 100 requests at once on a connection, and further ones would wait for good.
    pub async fn separate_client(&self) -> Client {
        let mut backoff = retries();
        loop {
            match Access::default().client_with(self.liveness.clone(), &self.retry_after).await {
                Ok(client) => {
                    self.report("connect", None);
                    return client;
                }
                Err(error) => self.report("connect", Some(format!("{error:#}"))),
            }
            sleep(backoff.jittered()).await;
        }
    }

    /// Waits until another task has connected.
    pub async fn connected(&self) -> Result<Client> {
        let client = self.client.subscribe().wait_for(Option::is_some).await?.clone();
        client.context("no cluster access")
    }

    /// The node's pods, or `None` until they have been listed once.
    pub fn pods(&self) -> Option<Pods> {
        self.pods.borrow().clone()
    }

    pub fn publish_pods(&self, pods: Pods) {
        self.pods.send_replace(Some(pods));
    }

    /// It is kept current only while pods may be evicted.
    pub fn schedulers_view(&self) -> Receiver<SchedulersView> {
        self.schedulers_view.subscribe()
    }

    pub fn update_schedulers_view(&self, update: impl FnOnce(&mut SchedulersView)) {
        self.schedulers_view.send_if_modified(|view| {
            let before = view.clone();
            update(view);
            *view != before
        });
    }

    pub fn changes(&self) -> Changes {
        Changes { snapshot: self.snapshot.clone(), pods: self.pods.subscribe() }
    }

    /// Asks the API server directly, since the watch behind [`Self::pods`] can lag.
    pub async fn fetch_pod(&self, name: &PodName) -> Result<Option<Arc<Pod>>> {
        let found = self.pods_in(&name.namespace)?.get_opt(&name.name).await?;
        Ok(found.map(|pod| reduce_pod(pod).1))
    }

    /// Like [`Self::fetch_pod`], but it can be slower. The agent may list pods in every mode, and
    /// get them only under Volcano.
    pub async fn list_pod(&self, name: &PodName) -> Result<Option<Arc<Pod>>> {
        let by_name = ListParams::default().fields(&format!("metadata.name={}", name.name));
        let found = self.pods_in(&name.namespace)?.list(&by_name).await?.items.pop();
        Ok(found.map(|pod| reduce_pod(pod).1))
    }

    fn pods_in(&self, namespace: &str) -> Result<kube::Api<k8s::Pod>> {
        let client = self.client.borrow().clone().context("no cluster access")?;
        Ok(kube::Api::namespaced(client, namespace))
    }

    /// Counts a failed request and shows it as a problem. `None` ends the problem. `purpose` names
    /// the kind of request, such as `watch pods`, and each kind is a problem of its own.
    pub fn report(&self, purpose: &'static str, error: Option<String>) {
        if error.is_some() {
            self.counters.api_errors.fetch_add(1, Ordering::Relaxed);
        }
        let problem = error.map(|why| format!("API server, {purpose}: {why}"));
        let mut reporters = self.reporters.lock().unwrap_or_else(PoisonError::into_inner);
        let new_reporter = || self.problems.scoped(ProblemKind::Api(purpose));
        reporters.entry(purpose).or_insert_with(new_reporter).report(problem);
    }

    /// Ends the problem of a write that has failed and is no longer needed.
    pub fn not_needed(&self, purpose: &'static str) {
        self.report(purpose, None);
    }

    /// Sends a write with a time limit, counts it, and reports how it went. A conflict is routine,
    /// so it is returned without being reported.
    ///
    /// If the server refuses with `Retry-After`, the failure is returned only after that time. The
    /// caller's next attempt is then built from current data.
    pub async fn write<T>(
        &self,
        purpose: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> WriteResult<T> {
        self.honour_retry_after(self.write_ignoring_retry_after(purpose, request).await).await
    }

    /// Like [`Self::write`], but it never waits, and so returns within the request's time limit.
    pub async fn write_ignoring_retry_after<T>(
        &self,
        purpose: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> WriteResult<T> {
        self.counters.api_writes.fetch_add(1, Ordering::Relaxed);
        let result = self.send(purpose, request).await;
        if matches!(result, Ok(_) | Err(Some(CONFLICT))) {
            self.answered_writes.send_replace(());
        }
        result
    }

    /// Like [`Self::write`], for a request that changes nothing.
    pub async fn read<T>(
        &self,
        purpose: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> WriteResult<T> {
        self.honour_retry_after(self.send(purpose, request).await).await
    }

    async fn honour_retry_after<T>(&self, result: WriteResult<T>) -> WriteResult<T> {
        match result {
            Err(Some(status)) if status != CONFLICT => {
                self.retry_after.wait().await;
                Err(Some(status))
            }
            other => other,
        }
    }

    async fn send<T>(
        &self,
        purpose: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> WriteResult<T> {
        let (result, problem) = match timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(written)) => (Ok(written), None),
            Ok(Err(kube::Error::Api(status))) if status.code == CONFLICT => {
                (Err(Some(CONFLICT)), None)
            }
            Ok(Err(kube::Error::Api(status))) => (Err(Some(status.code)), Some(status.message)),
            Ok(Err(error)) => (Err(None), Some(describe(&error))),
            Err(_) => (Err(None), Some(TIMED_OUT.to_owned())),
        };
        self.report(purpose, problem);
        result
    }
}
