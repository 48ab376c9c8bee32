//! Whether anything applies the repeat-offender rule under Volcano, where the agent leaves it to
//! ClusterD.

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::ListParams;
use kube::{Api, Client};
use npu_agent_cluster::POLICY;
use npu_agent_engine::policy::{PolicyConfig, Sources};

use super::api::ApiError;
use super::evidence::Evidence;
use super::report::Finding;

/// The vendor's manifests have given ClusterD's pod this label since 6.0.
const POD_LABEL: &str = "app=clusterd";
const NOBODY: &str = "nobody applies the repeat-offender rule";
const ENABLE_HERE: &str = "set `policy: {repeat-offenders: {enabled: true}}` in the settings, so that the agent applies the rule.";

/// What the API server says about ClusterD.
pub struct Clusterd {
    pub runs: Result<bool, ApiError>,
    /// Whether the ConfigMap with its rule exists. The rule and the ConfigMap came in 26.0.
    pub has_rule: Result<bool, ApiError>,
}

/// The agent may list pods, and no Deployments or Services.
pub async fn runs(client: &Client) -> Result<bool> {
    // `match_any` lets the server answer from its cache.
    let running = ListParams::default().labels(POD_LABEL).fields("status.phase=Running");
    let pods = Api::<Pod>::all(client.clone()).list(&running.match_any()).await?;
    Ok(!pods.items.is_empty())
}

/// This lists by name, since the agent's role allows that.
pub async fn has_rule(client: &Client) -> Result<bool> {
    let [_, (namespace, name, _)] = POLICY;
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace).list(&by_name).await?;
    Ok(!maps.items.is_empty())
}

pub fn check(Evidence { settings, api, .. }: &Evidence) -> Finding {
    if !settings.volcano {
        return Finding::skipped("needed only with volcano");
    }
    let rule_is_on = |volcano| {
        let config = PolicyConfig { volcano, ..settings.policy_config() };
        Sources::load(config, Default::default()).policy().repeat.is_some()
    };
    if rule_is_on(true) {
        return Finding::pass("the agent applies the repeat-offender rule itself");
    }
    if !rule_is_on(false) {
        return Finding::skipped("this node's policy turns the repeat-offender rule off");
    }
    match api.answered().and_then(|answers| answers.clusterd.as_ref()) {
        Some(clusterd) => judge(clusterd),
        None => cannot_tell("the API server was not reached"),
    }
}

fn judge(clusterd: &Clusterd) -> Finding {
    let [_, (namespace, name, _)] = POLICY;
    match (&clusterd.runs, &clusterd.has_rule) {
        (Ok(false), _) => Finding::warn(
            format!(
                "{NOBODY}: volcano leaves it to ClusterD, and no pod with the label {POD_LABEL} runs"
            ),
            format!("Install ClusterD 26.0 or later, or {ENABLE_HERE}"),
        ),
        (Ok(true), Ok(false)) => Finding::warn(
            format!(
                "{NOBODY}: ClusterD runs without {namespace}/{name}, and has the rule only from 26.0"
            ),
            format!("Upgrade ClusterD with its ConfigMap, or {ENABLE_HERE}"),
        ),
        (Ok(true), Ok(true)) => Finding::pass(format!(
            "ClusterD runs, and takes the repeat-offender rule from {namespace}/{name}"
        )),
        (Err(why), _) => cannot_tell(&format!("cannot list pods: {why}")),
        (Ok(true), Err(why)) => cannot_tell(&format!("cannot read {namespace}/{name}: {why}")),
    }
}

fn cannot_tell(why: &str) -> Finding {
    Finding::warn(
        format!("cannot tell whether ClusterD applies the repeat-offender rule: {why}"),
        format!(
            "Look for it with `kubectl get pods -A -l {POD_LABEL}`. Without ClusterD 26.0 or later, {ENABLE_HERE}"
        ),
    )
}
