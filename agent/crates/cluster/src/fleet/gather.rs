//! Reads the objects. Only the nodes are required, and the rest is used if the user may read it.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kube::Client;
use kube::api::ListParams;
use npu_agent_api::status::{FORBIDDEN, NOT_FOUND};
use npu_agent_mindcluster::device_info::{LABEL, NAME_PREFIX, NAMESPACE};
use npu_agent_model::{DRA_DRIVER, Policy};
use serde::{Deserialize, Serialize};

use super::agent::{AgentPods, SELECTORS};
use super::holders;
use super::list::{self, ListError};
use super::member::Member;
use super::node::{NodeFacts, NodeState};
use super::report::Report;

/// Which nodes to read. The default is all.
#[derive(Default)]
pub struct Selection {
    /// A label selector.
    pub labels: Option<String>,
    pub name: Option<String>,
}

/// The document of `fleet --json`.
#[derive(Serialize)]
pub struct Fleet {
    /// Worst first.
    pub nodes: Vec<Member>,
    /// What could not be read, why, and what is missing as a result.
    pub unread: Vec<String>,
}

impl Selection {
    /// Options for objects in which `field` holds `prefix` and the node's name.
    fn by_name(&self, field: &str, prefix: &str) -> ListParams {
        let field_selector = self.name.as_ref().map(|name| format!("{field}={prefix}{name}"));
        ListParams { field_selector, ..ListParams::default() }
    }
}

pub async fn gather(client: &Client, selection: &Selection) -> Result<Fleet> {
    let (nodes, (pods, pods_error), reports) = tokio::try_join!(
        async { read_nodes(client, selection).await.context("cannot list nodes") },
        async { Ok(read_agent_pods(client, selection).await) },
        async { Ok(read_reports(client, selection).await) },
    )?;
    let mut unread = Vec::new();
    if let Some(error) = &pods_error {
        unread.push(format!("Cannot list all pods, so an agent's state may be unknown: {error}"));
    }
    let mut reports = reports.unwrap_or_else(|error| {
        unread.push(format!(
            "Cannot list ConfigMaps in {NAMESPACE}, so harmless faults and those under the vendor's \
             plugin are missing: {error}"
        ));
        BTreeMap::new()
    });

    let may_use_dra = |node: &NodeFacts| {
        let is_written_by_agent = node.healthy_label.is_some();
        let is_ready = node.state != NodeState::NotReady;
        is_written_by_agent && is_ready && !node.has_capacity() && pods.on(&node.name).is_none()
    };
    let mut with_slices = BTreeSet::new();
    if nodes.iter().any(may_use_dra) {
        match read_slices(client).await {
            Ok(nodes) => with_slices = nodes,
            Err(error) if error.status() == Some(NOT_FOUND) => {}
            Err(error) => unread.push(format!(
                "Cannot list ResourceSlices, so an agent that serves DRA may be missed: {error}"
            )),
        }
    }

    // An agent that has never started has left nothing on its node that shows the chips.
    let has_failing_agent = |node: &NodeFacts| {
        node.state != NodeState::NotReady && pods.on(&node.name).is_some_and(|pod| !pod.is_ready())
    };
    let mut members = Vec::new();
    for node in nodes.into_iter().filter(|node| node.has_chips() || has_failing_agent(node)) {
        let (report, has_slices) = (reports.remove(&node.name), with_slices.contains(&node.name));
        members.push(Member::of(node, report, &pods, has_slices));
    }
    members.sort_by_cached_key(|member| {
        let lists = (member.faulty.len(), member.network_unhealthy.len(), member.faults.len());
        (Reverse((!member.current, member.unfit(), member.trouble, lists)), member.node.clone())
    });

    if pods_error.is_none() {
        match holders::add_pods(client, &mut members).await {
            Ok(0) => {}
            Ok(nodes) => unread.push(format!(
                "The pods of {nodes} troubled nodes were not looked up; select fewer nodes"
            )),
            Err(error) => unread.push(format!("Cannot list the pods on troubled chips: {error}")),
        }
    }
    Ok(Fleet { nodes: members, unread })
}

async fn read_nodes(client: &Client, selection: &Selection) -> Result<Vec<NodeFacts>, ListError> {
    let mut options = selection.by_name("metadata.name", "");
    options.label_selector.clone_from(&selection.labels);
    let mut nodes = Vec::new();
    list::for_each(client, "/api/v1/nodes", options, |node| nodes.push(NodeFacts::of(node)))
        .await?;
    Ok(nodes)
}

/// A user who may not list all pods may still list those where the agent is usually installed.
async fn read_agent_pods(client: &Client, selection: &Selection) -> (AgentPods, Option<ListError>) {
    let pods = RefCell::new(AgentPods::default());
    let read = async |path: &str| {
        let [current, released, vendors] = SELECTORS.map(|labels| {
            let options = selection.by_name("spec.nodeName", "").labels(labels);
            list::for_each(client, path, options, |pod| pods.borrow_mut().add(pod))
        });
        tokio::try_join!(current, released, vendors)
    };
    let error = read("/api/v1/pods").await.err();
    if error.as_ref().is_some_and(|error| error.status() == Some(FORBIDDEN)) {
        for namespace in BTreeSet::from([NAMESPACE, client.default_namespace()]) {
            // The first error is reported, and another would add nothing to it.
            let _ = read(&format!("/api/v1/namespaces/{namespace}/pods")).await;
        }
    }
    let mut pods = pods.into_inner();
    pods.incomplete = error.is_some();
    (pods, error)
}

async fn read_reports(
    client: &Client,
    selection: &Selection,
) -> Result<BTreeMap<String, Report>, ListError> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/configmaps");
    let (policy, mut reports) = (Policy::default(), BTreeMap::new());
    // Early releases of the vendor's plugin do not set the label.
    for labels in [LABEL.0.to_owned(), format!("!{}", LABEL.0)] {
        let options = selection.by_name("metadata.name", NAME_PREFIX).labels(&labels);
        let add = |map| reports.extend(Report::of(map, &policy));
        list::for_each(client, &path, options, add).await?;
    }
    Ok(reports)
}

/// The nodes that have slices. Kubelet deletes those of a driver that has gone.
async fn read_slices(client: &Client) -> Result<BTreeSet<String>, ListError> {
    #[derive(Deserialize)]
    struct Slice {
        spec: Spec,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec {
        node_name: Option<String>,
    }
    let options = ListParams::default().fields(&format!("spec.driver={DRA_DRIVER}"));
    let path = "/apis/resource.k8s.io/v1/resourceslices";
    let mut nodes = BTreeSet::new();
    list::for_each(client, path, options, |slice: Slice| nodes.extend(slice.spec.node_name))
        .await?;
    Ok(nodes)
}
