//! `doctor`'s list of permissions, against the roles that the chart generates.

use std::collections::BTreeSet;
use std::fs;

use serde::Deserialize;
use serde_json::Value;

use super::doctor;
use crate::api_server::{ApiServer, Flaws};
use crate::node::*;

/// Between them, these have the chart's rules for every feature. A cluster test keeps them equal to
/// the chart's output.
const MANIFESTS: [&str; 3] = [
    include_str!("../../../deploy/eviction.yaml"),
    include_str!("../../../deploy/npu-agent.yaml"),
    include_str!("../../../deploy/host-health.yaml"),
];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Permission {
    /// `None` in a ClusterRole.
    namespace: Option<String>,
    group: String,
    resource: String,
    verb: String,
}

impl Permission {
    fn covers(&self, other: &Self) -> bool {
        (self.namespace.is_none() || self.namespace == other.namespace)
            && (&self.group, &self.resource, &self.verb)
                == (&other.group, &other.resource, &other.verb)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Rule {
    api_groups: [String; 1],
    resources: [String; 1],
    /// The cures name no objects, so these are not compared.
    #[serde(default, rename = "resourceNames")]
    _names: Vec<String>,
    verbs: Vec<String>,
}

impl Rule {
    fn permissions(&self, namespace: Option<&str>) -> impl Iterator<Item = Permission> {
        self.verbs.iter().map(move |verb| Permission {
            namespace: namespace.map(str::to_owned),
            group: self.api_groups[0].clone(),
            resource: self.resources[0].clone(),
            verb: verb.clone(),
        })
    }
}

fn granted_by_chart() -> BTreeSet<Permission> {
    let mut granted = BTreeSet::new();
    for manifest in MANIFESTS {
        for object in serde_saphyr::from_multiple::<Value>(manifest).unwrap() {
            for rule in object["rules"].as_array().into_iter().flatten() {
                let rule = Rule::deserialize(rule).unwrap();
                granted.extend(rule.permissions(object["metadata"]["namespace"].as_str()));
            }
        }
    }
    granted
}

/// The rules in the cures that `doctor` gives with this flag, on a server that denies everything.
async fn needed_by_doctor(node: &Node, flag: &str) -> BTreeSet<Permission> {
    let job_files = format!("--job-files-root={}", node.path("user").display());
    let flags =
        ["--node-name=node", "--driver-library=/dev/null", "--host-health", &job_files, flag];
    let report = doctor(node, &flags).await;
    let checks = report.0["checks"].as_array().unwrap();
    let rbac = checks.iter().find(|check| check["name"] == "rbac").unwrap();
    let mut needed = BTreeSet::new();
    for cure in rbac["cures"].as_array().unwrap() {
        let (role, rule) = cure.as_str().unwrap().split_once(": ").unwrap();
        let namespace = role.split_once("Role in ").map(|(_, namespace)| namespace);
        needed.extend(serde_saphyr::from_str::<Rule>(rule).unwrap().permissions(namespace));
    }
    needed
}

#[tokio::test]
async fn the_chart_grants_what_doctor_requires_and_nothing_more() {
    let node = Node::new(SERVER);
    fs::create_dir_all(node.path("user/restore/reset")).unwrap();
    ApiServer::flawed(&node, Flaws { denies_all: true, ..Flaws::default() }).await;

    // These two cannot be on together.
    let mut needed = needed_by_doctor(&node, "--volcano").await;
    needed.extend(needed_by_doctor(&node, "--dra").await);
    needed.extend(needed_by_doctor(&node, "--evict-pods").await);
    let granted = granted_by_chart();
    for need in &needed {
        assert!(granted.iter().any(|grant| grant.covers(need)), "the chart lacks {need:?}");
    }
    for grant in &granted {
        assert!(needed.contains(grant), "doctor does not require {grant:?}");
    }
}
