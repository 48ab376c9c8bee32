//! Pods and containers, as far as the agent needs to know them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::ids::KubeletId;
use crate::readiness::GateCondition;

pub const PREDICATE_TIME: &str = "predicate-time";
/// The annotation that lists the chips that a pod really has, with commas between them.
pub const REAL_CHIPS: &str = "huawei.com/AscendReal";

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A container of a pod.
///
/// Kubelet's pod-resources API gives no UID. `status --json` shows these fields under these names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ContainerRef {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The container's name.
    pub container: String,
}

impl ContainerRef {
    pub fn pod_name(&self) -> PodName {
        PodName { namespace: self.namespace.clone(), name: self.pod.clone() }
    }
}

/// Shows the pod alone.
impl fmt::Display for ContainerRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pod_name().fmt(f)
    }
}

/// The pods of these containers, sorted and each once.
pub fn pods(containers: &[ContainerRef]) -> Vec<PodName> {
    let distinct: BTreeSet<_> = containers.iter().map(ContainerRef::pod_name).collect();
    distinct.into_iter().collect()
}

/// The node's pods, as the API server lists them.
pub type Pods = BTreeMap<PodName, Arc<Pod>>;

/// Every pod that kubelet lists, with each of its ids of our resources and the container that has it.
pub type PodListing = BTreeMap<PodName, Vec<(KubeletId, String)>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: PodName,
    pub uid: String,
    /// Only those that the agent reads or writes.
    pub annotations: BTreeMap<String, String>,
    pub job: Option<String>,
    pub requests: Vec<ResourceRequest>,
    pub host_ip: String,
    /// Kubelet has admitted it.
    pub started: bool,
    pub pending: bool,
    pub finished: bool,
    /// Its containers have exited and will not be restarted, so it is about to be finished.
    pub exited: bool,
    pub deleting: bool,
    /// The kind of the owner that controls it, such as `ReplicaSet`.
    pub controller: Option<String>,
    /// It mirrors a static pod.
    pub is_static: bool,
    /// It has a system-critical priority.
    pub critical: bool,
    pub volcano_reschedules: bool,
    /// It has ResourceClaims, of any driver.
    pub has_claims: bool,
    /// The ResourceClaims that it names directly, and not through a template.
    pub named_claims: Vec<String>,
    /// `None` unless it declares the agent's readiness gate.
    pub readiness_gate: Option<GateCondition>,
}

/// One container's request for an extended resource.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceRequest {
    pub container: String,
    pub resource: String,
    pub count: usize,
    /// Pod-resources lists regular containers and sidecars, and not other init containers.
    pub listed: bool,
}

impl Pod {
    /// Whether it has begun to end, or has ended.
    pub fn is_ending(&self) -> bool {
        self.deleting || self.exited || self.finished
    }

    /// Whether it may be about to use chips that pod-resources does not show.
    pub fn unaccounted(&self) -> bool {
        self.pending && (!self.started || self.requests.iter().any(|request| !request.listed))
    }

    pub fn requests_for<'a>(
        &'a self,
        resource: &'a str,
    ) -> impl Iterator<Item = &'a ResourceRequest> {
        self.requests.iter().filter(move |request| request.resource == resource)
    }
}
