//! Whether an admission policy confines the rights to evict pods and to change their status.
//!
//! The agent may not read policies. So this makes dry runs of requests that the chart's policy
//! refuses, and that change nothing even without it.

use std::env;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Api, Client, Resource, ResourceExt};
use npu_agent_api::status::NOT_FOUND;
use npu_agent_model::{EvictPods, Program, abridged};
use serde_json::{Value, json};

use super::access::is_allowed;
use super::evidence::Evidence;
use super::permissions::pod_subresource;
use super::report::Finding;
use crate::config::Settings;

const NO_SUCH_POD: &str = "npu-agent-doctor-no-such-pod";
const CURE: &str = "On Kubernetes 1.30 or later, set the chart's admissionPolicy to true, or apply \
                    deploy/eviction-policy.yaml.";

#[derive(Clone, Copy)]
pub enum Reach {
    NotGranted,
    Confined,
    Everywhere,
    /// The node has no pod to try it on.
    Untried,
}

pub struct Confinement {
    eviction: Reach,
    pod_status: Reach,
}

/// In a pod the role can have rights that no setting shows, as with the chart's `readinessGate`.
/// Elsewhere the credentials may well be an administrator's.
pub fn is_of_interest(settings: &Settings) -> bool {
    let is_in_pod = env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    settings.program == Program::Agent && (is_in_pod || settings.evict_pods != EvictPods::Off)
}

pub async fn try_rights(client: &Client, settings: &Settings, node: &str) -> Result<Confinement> {
    let (eviction, pod_status) = tokio::try_join!(
        try_eviction(client, &settings.evict_slots.namespace),
        try_pod_status(client, node),
    )?;
    Ok(Confinement { eviction, pod_status })
}

/// The policy refuses an Eviction without its label before the server looks for the pod.
async fn try_eviction(client: &Client, namespace: &str) -> Result<Reach> {
    if !is_allowed(client, &pod_subresource("create", "eviction")).await? {
        return Ok(Reach::NotGranted);
    }
    let eviction = json!({
        "metadata": {"name": NO_SUCH_POD},
        "deleteOptions": {"dryRun": ["All"], "preconditions": {"uid": NO_SUCH_POD}},
    });
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let request = Request::new(Pod::url_path(&(), Some(namespace))).create_subresource(
        "eviction",
        NO_SUCH_POD,
        &dry_run,
        eviction.to_string().into(),
    )?;
    match client.request::<Value>(request).await {
        Err(kube::Error::Api(status)) if status.code == NOT_FOUND => Ok(Reach::Everywhere),
        answer => judge(answer.map(drop)),
    }
}

/// The policy refuses any condition but the agent's own.
async fn try_pod_status(client: &Client, node: &str) -> Result<Reach> {
    if !is_allowed(client, &pod_subresource("patch", "status")).await? {
        return Ok(Reach::NotGranted);
    }
    // `match_any` lets the server answer from its cache.
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
    let pods = Api::<Pod>::all(client.clone()).list(&on_node).await?.items;
    let Some(pod) = pods.iter().find(|pod| pod.metadata.deletion_timestamp.is_none()) else {
        return Ok(Reach::Untried);
    };
    let condition = json!({"type": "npu-agent.io/doctor", "status": "Unknown"});
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let answer =
        pods.patch_status(&pod.name_any(), &PatchParams::default().dry_run(), &patch).await;
    judge(answer.map(drop))
}

fn judge(answer: kube::Result<()>) -> Result<Reach> {
    match answer {
        Ok(()) => Ok(Reach::Everywhere),
        Err(kube::Error::Api(status)) if status.message.contains("ValidatingAdmissionPolicy") => {
            Ok(Reach::Confined)
        }
        Err(kube::Error::Api(status)) => bail!("{}", abridged(&status.message)),
        Err(error) => Err(error.into()),
    }
}

pub fn check(Evidence { settings, api, .. }: &Evidence) -> Finding {
    if !is_of_interest(settings) {
        return Finding::skipped("needed only with evict-pods, or in the agent's pod");
    }
    let found = match api.answered().and_then(|answers| answers.confinement.as_ref()) {
        None => return Finding::skipped("the API server was not reached"),
        Some(Err(why)) => return Finding::warn(format!("cannot tell: {why}"), CURE),
        Some(Ok(found)) => found,
    };
    let rights = [("evict", found.eviction), ("change the status of", found.pod_status)];
    let findings = rights.into_iter().filter_map(|(action, reach)| match reach {
        Reach::NotGranted => None,
        Reach::Confined => {
            Some(Finding::pass(format!("a policy confines the right to {action} pods")))
        }
        Reach::Everywhere => {
            Some(Finding::warn(format!("may {action} any pod in the cluster"), CURE))
        }
        Reach::Untried => Some(Finding::skipped(format!("this node has no pod to {action}"))),
    });
    Finding::combine(findings)
        .unwrap_or_else(|| Finding::pass("may neither evict pods nor change their status"))
}
