//! The permissions that the agent needs from the API server.
//!
//! The Helm chart's roles must grant these. A black-box test compares this table with the manifests
//! that are generated from the chart, and the cluster tests run `doctor` under the chart's roles.

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use npu_agent_cluster::{POLICY, host, job_files, node_info};
use npu_agent_mindcluster::device_info::{NAME_PREFIX, NAMESPACE};
use npu_agent_model::{EvictPods, Program};

use super::slots;
use crate::config::Settings;

const DRA_GROUP: &str = "resource.k8s.io";
const LEASE_GROUP: &str = "coordination.k8s.io";
const WATCH: &[&str] = &["list", "watch"];

/// Some verbs on one resource. It covers every namespace and name unless it is narrowed.
#[derive(Default)]
struct Permission<'a> {
    verbs: &'a [&'a str],
    /// Such as `pods` or `nodes/status`.
    resource: &'a str,
    group: Option<&'a str>,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
}

impl<'a> Permission<'a> {
    fn new(verbs: &'a [&'a str], resource: &'a str) -> Self {
        Self { verbs, resource, ..Self::default() }
    }

    fn config_maps(verbs: &'a [&'a str], namespace: &'a str) -> Self {
        Self { namespace: Some(namespace), ..Self::new(verbs, "configmaps") }
    }

    fn in_group(self, group: &'a str) -> Self {
        Self { group: Some(group), ..self }
    }

    fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    fn requests(&self) -> impl Iterator<Item = ResourceAttributes> {
        let (resource, subresource) = match self.resource.split_once('/') {
            Some((resource, subresource)) => (resource, Some(subresource)),
            None => (self.resource, None),
        };
        self.verbs.iter().map(move |&verb| ResourceAttributes {
            group: self.group.map(Into::into),
            verb: Some(verb.into()),
            resource: Some(resource.into()),
            subresource: subresource.map(Into::into),
            namespace: self.namespace.map(Into::into),
            name: self.name.map(Into::into),
            ..ResourceAttributes::default()
        })
    }
}

pub fn pod_subresource(verb: &str, subresource: &str) -> ResourceAttributes {
    ResourceAttributes {
        verb: Some(verb.into()),
        resource: Some("pods".into()),
        subresource: Some(subresource.into()),
        ..ResourceAttributes::default()
    }
}

/// The requests with which `device-plugin` does the job of `request`, if that is forbidden.
pub fn substitutes(
    settings: &Settings,
    request: &ResourceAttributes,
) -> Option<Vec<ResourceAttributes>> {
    if settings.program != Program::DevicePlugin || request.subresource.is_some() {
        return None;
    }
    let with_verb = |verb: &str| ResourceAttributes { verb: Some(verb.into()), ..request.clone() };
    let sets_taints = settings.taint.is_some() || settings.taint_when_unfit;
    match (request.verb.as_deref()?, request.resource.as_deref()?) {
        ("list" | "watch", "configmaps") => Some(vec![with_verb("get")]),
        ("watch", "pods") => Some(vec![with_verb("list")]),
        ("patch", "pods") => Some(vec![with_verb("get"), with_verb("update")]),
        ("patch", "nodes") if !sets_taints => {
            Some(vec![ResourceAttributes { subresource: Some("status".into()), ..request.clone() }])
        }
        _ => None,
    }
}

/// Every kind of request that the agent on `node` makes under these settings.
pub fn needed_requests(settings: &Settings, node: &str) -> Vec<ResourceAttributes> {
    let device_info = format!("{NAME_PREFIX}{node}");
    let node_info = node_info::name(node);
    let slot_names = settings.evict_slots.names(settings.evict_limit.0);
    // The role of the vendor's pod does not allow watching nodes.
    let read_node = if settings.program == Program::DevicePlugin { &["get"] } else { WATCH };

    let mut needed = vec![
        Permission::new(read_node, "nodes").named(node),
        Permission::new(&["patch"], "nodes").named(node),
        Permission::new(&["patch"], "nodes/status").named(node),
        Permission::new(WATCH, "pods"),
        Permission::new(&["create"], "events"),
    ];
    if settings.volcano {
        needed.push(Permission::new(&["get"], "pods"));
    }
    if settings.mindcluster {
        needed.push(Permission::new(&["patch"], "pods"));
        if job_files::parents(&settings.job_files_root).iter().any(|parent| parent.is_dir()) {
            needed.push(Permission::new(WATCH, "configmaps"));
        }
        needed.extend([
            Permission::config_maps(WATCH, NAMESPACE).named(&device_info),
            Permission::config_maps(&["create"], NAMESPACE),
            Permission::config_maps(&["update"], NAMESPACE).named(&device_info),
        ]);
        for (namespace, name, _) in POLICY {
            needed.push(Permission::config_maps(WATCH, namespace).named(name));
        }
    }
    if settings.mindcluster && settings.host_health {
        let (namespace, name, _) = host::POLICY;
        needed.extend([
            Permission::config_maps(WATCH, namespace).named(name),
            Permission::config_maps(&["create"], namespace),
            Permission::config_maps(&["list", "watch", "update", "delete"], namespace)
                .named(&node_info),
        ]);
    }
    if settings.dra {
        needed.extend([
            Permission::new(&["list", "watch", "create", "update"], "resourceslices")
                .in_group(DRA_GROUP),
            Permission::new(&["get"], "resourceclaims").in_group(DRA_GROUP),
        ]);
    }
    if slots::are_needed(settings) {
        let leases = |verbs| Permission {
            namespace: Some(&settings.evict_slots.namespace),
            ..Permission::new(verbs, "leases").in_group(LEASE_GROUP)
        };
        needed.extend([Permission::new(&["list"], "nodes"), leases(&["list"])]);
        needed.extend(slot_names.iter().map(|name| leases(&["update"]).named(name)));
        if settings.evict_pods != EvictPods::Off {
            needed.push(Permission::new(&["create"], "pods/eviction"));
            needed.push(Permission::new(&["patch"], "pods/status"));
        }
    }
    needed.iter().flat_map(Permission::requests).collect()
}
