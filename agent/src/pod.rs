//! The little that the agent keeps of each pod on its node.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as k8s;
use npu_hal::DeviceId;

use crate::core::PodName;

pub const PREDICATE_TIME: &str = "predicate-time";
/// In the order that the vendor's plugin tries them.
const JOB_LABELS: [&str; 3] =
    ["volcano.sh/job-name", "training.kubeflow.org/job-name", "deploy-name"];

pub type Pods = BTreeMap<PodName, Arc<Pod>>;

/// Every pod that kubelet lists, with the container that holds each of its ids of our resources.
pub type Listing = BTreeMap<PodName, Vec<(DeviceId, String)>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: PodName,
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
    pub job: Option<String>,
    pub asks: Vec<Ask>,
    pub host_ip: String,
    /// Kubelet has admitted it.
    pub started: bool,
    pub pending: bool,
    pub finished: bool,
    pub deleting: bool,
}

/// One container's request for an extended resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Ask {
    pub container: String,
    pub resource: String,
    pub count: usize,
    /// Pod-resources lists regular containers and sidecars, and not other init containers.
    pub listed: bool,
}

/// Whether the agent reads or writes an annotation.
fn matters(key: &str) -> bool {
    key.starts_with("huawei.com/")
        || key.starts_with("ascend.kubectl.kubernetes.io/")
        || key == PREDICATE_TIME
}

impl Pod {
    pub fn keyed(pod: k8s::Pod) -> (PodName, Arc<Self>) {
        let k8s::Pod { metadata, spec, status } = pod;
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let init = spec
            .init_containers
            .into_iter()
            .flatten()
            .map(|it| (it.restart_policy.as_deref() == Some("Always"), it));
        let asks = init.chain(spec.containers.into_iter().map(|it| (true, it))).flat_map(
            |(listed, container)| {
                let limits = container.resources.and_then(|it| it.limits).into_iter().flatten();
                limits.filter(|(resource, _)| resource.contains('/')).filter_map(
                    move |(resource, quantity)| {
                        let count = quantity.0.parse().ok().filter(|count| *count > 0)?;
                        Some(Ask { container: container.name.clone(), resource, count, listed })
                    },
                )
            },
        );
        let labels = metadata.labels.unwrap_or_default();
        let name = PodName {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
        };
        let pod = Self {
            name: name.clone(),
            uid: metadata.uid.unwrap_or_default(),
            annotations: metadata
                .annotations
                .into_iter()
                .flatten()
                .filter(|(key, _)| matters(key))
                .collect(),
            job: JOB_LABELS.iter().find_map(|key| labels.get(*key).cloned()),
            asks: asks.collect(),
            host_ip: status.host_ip.unwrap_or_default(),
            started: status.start_time.is_some(),
            pending: status.phase.as_deref().is_none_or(|phase| phase == "Pending"),
            finished: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            deleting: metadata.deletion_timestamp.is_some(),
        };
        (name, Arc::new(pod))
    }

    /// Whether it may be about to use chips that pod-resources does not show.
    pub fn unaccounted(&self) -> bool {
        self.pending && (!self.started || self.asks.iter().any(|ask| !ask.listed))
    }

    pub fn asks_for<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a Ask> {
        self.asks.iter().filter(move |ask| ask.resource == resource)
    }
}
