//! Keeps the cluster's view of the node true. The API server may be slow, away or refusing at any
//! time: nothing else waits for this, and each writer catches up by comparing and writing differences.

mod device_info;
mod events;
pub mod fleet;
#[cfg(test)]
mod fuzz;
pub mod host;
pub mod job_files;
mod node;
pub mod node_info;
pub mod node_plan;
mod pod_annotator;
mod pod_ends;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use npu_agent_api::{Api, Changes, GATHER, watch};
use crate::config::Settings;
use npu_agent_model::{Input, Snapshot, OperatorEdit};
use npu_agent_engine::EngineHandle;
use npu_agent_mindcluster::policy_documents::{LEVELS, REPEAT_OFFENDERS, RULES, SWITCH_LEVELS};
use npu_agent_model::Pod;
use npu_agent_engine::policy::FromCluster;
use npu_agent_engine::NodeReader;

/// The ConfigMaps that hold policy: namespace, name and keys.
pub const POLICY: [(&str, &str, &[&str]); 2] = [
    ("kube-system", "mindx-dl-fault-config", &[LEVELS, RULES, SWITCH_LEVELS]),
    ("cluster-system", "clusterd-config-cm", &[REPEAT_OFFENDERS]),
];

#[derive(Clone)]
pub struct Link {
    pub settings: Settings,
    pub api: Api,
    pub engine: EngineHandle,
    pub reader: NodeReader,
}

/// What each task needs once there is a client.
#[derive(Clone)]
struct Session {
    link: Link,
    client: Client,
    node: String,
}

impl Link {
    /// `first_start` says that no state was recalled, so the cluster's record is the only one.
    pub async fn run(self, documents: mpsc::Sender<FromCluster>, first_start: bool) -> Result<()> {
        let Some(node) = self.settings.node_name.clone() else {
            // No one could lift these any more.
            self.engine.send([Input::Operator(OperatorEdit::Cordoned(BTreeSet::new()))]).await;
            return std::future::pending().await;
        };
        // A node without chips costs the API server nothing, and a part of them is not published.
        let has_chips = |it: &Arc<Snapshot>| !it.chips.is_empty() && it.awaited.is_empty();
        let (mut snapshots, host_health) = (self.reader.snapshot.clone(), self.settings.host_health);
        snapshots.wait_for(|it| host_health || has_chips(it)).await?;
        let session = Session { client: self.api.connect().await, link: self, node };
        let mut tasks = JoinSet::new();
        if host_health {
            host::spawn(&session, &documents, &mut tasks);
            snapshots.wait_for(has_chips).await?;
        }
        tasks.spawn(session.clone().follow_pods());
        tasks.spawn(node::keep(session.clone()));
        tasks.spawn(events::tell(session.clone()));
        tasks.spawn(pod_ends::follow(session.clone()));
        if session.link.settings.mindcluster {
            tasks.spawn(device_info::keep(session.clone(), first_start));
            tasks.spawn(pod_annotator::keep(session.clone()));
            tasks.spawn(job_files::keep(session.clone()));
            for source in POLICY {
                tasks.spawn(session.clone().follow_policy(source, documents.clone()));
            }
        }
        bail!("a cluster task ended: {:?}", tasks.join_next().await)
    }
}

impl Session {
    async fn follow_pods(self) -> Result<Infallible> {
        let Link { api, engine, reader, .. } = &self.link;
        let mut watched = watch::objects(
            api,
            "watch pods",
            kube::Api::all(self.client.clone()),
            format!("spec.nodeName={}", self.node),
            reduce_pod,
        );
        let mut told = None;
        engine.send([Input::Pods(PodFacts::Admitted(None))]).await;
        loop {
            let pods = watched.next().await?;
            let snapshot = reader.current();
            let mut resources = snapshot.resources();
            // Only a reset waits for such a pod.
            resources.retain(|resource| {
                let mut chips = snapshot.chips_of(resource).peekable();
                chips.peek().is_none() || chips.any(|chip| chip.device.reset.is_some())
            });
            let asks =
                |pod: &&Arc<Pod>| pod.requests.iter().any(|ask| resources.contains(&*ask.resource));
            let arriving = pods
                .values()
                .filter(asks)
                .find(|pod| pod.unaccounted())
                .map(|pod| pod.name.clone());
            if arriving != told {
                told.clone_from(&arriving);
                engine.send([Input::Pods(PodFacts::Arriving(arriving))]).await;
            }
            let admitted =
                pods.values().filter(|it| it.started && !it.finished && !it.requests.is_empty());
            let admitted = admitted.map(|pod| pod.name.clone()).collect();
            engine.send([Input::Pods(PodFacts::Admitted(Some(admitted)))]).await;
            api.publish_pods(pods);
            reader.pods_changed.notify_one();
        }
    }

    async fn follow_policy(
        self,
        (namespace, name, keys): (&str, &'static str, &'static [&'static str]),
        documents: mpsc::Sender<FromCluster>,
    ) -> Result<Infallible> {
        let mut watched = self.config_map(name, namespace, name);
        loop {
            let mut data = watched.next().await?.and_then(|found| found.data).unwrap_or_default();
            for key in keys {
                documents.send((key, data.remove(*key))).await?;
            }
        }
    }

    fn config_maps(&self, namespace: &str) -> kube::Api<ConfigMap> {
        kube::Api::namespaced(self.client.clone(), namespace)
    }

    fn config_map(
        &self,
        purpose: &'static str,
        namespace: &str,
        name: &str,
    ) -> watch::One<ConfigMap> {
        watch::object(&self.link.api, purpose, self.config_maps(namespace), name)
    }

    /// Passes on what operators have changed, and waits until the snapshot shows it.
    async fn tell_core(&self, words: Vec<OperatorEdit>) {
        if !words.is_empty() {
            self.link.engine.send(words.into_iter().map(Input::Operator)).await;
            // An edit is about to be overwritten, so it must first be safe from a crash.
            let _ = self.link.engine.stored(&self.link.reader, Duration::from_secs(2)).await;
        }
    }

    /// Returns a moment after the snapshot, the pods or `other` have changed.
    async fn changed(
        &self,
        changes: &mut Changes,
        other: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        tokio::select! {
            changed = changes.next() => changed?,
            changed = other => changed?,
        }
        sleep(GATHER).await;
        Ok(())
    }
}
