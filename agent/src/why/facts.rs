//! What was read about a pod. A part that is `None` or absent could not be read, or was not needed.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Event, Node, Pod, PodSpec, PodStatus};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use npu_agent_mindcluster::device_info::Data;
use npu_agent_model::PodName;

pub struct Facts {
    pub now: Timestamp,
    pub name: PodName,
    /// `None` if it has been deleted, and only its Events are left.
    pub pod: Option<Subject>,
    /// Oldest first.
    pub events: Vec<Event>,
    pub node_events: Vec<Event>,
    /// The pod's node. If it has none yet, every node that has devices of any kind.
    pub nodes: Option<Vec<Node>>,
    /// By node.
    pub neighbours: BTreeMap<String, Neighbours>,
    /// The device-info ConfigMaps, by node. `None` for a node that is known to have none.
    pub device_info: BTreeMap<String, Option<Data>>,
    /// The pod's claims, by name. `None` for one that is known not to exist.
    pub claims: BTreeMap<String, Option<ResourceClaim>>,
    pub published: Option<Vec<PublishedDevice>>,
    /// The node and name of each of our devices that any claim has.
    pub claimed: Option<BTreeSet<(String, String)>>,
    /// What Volcano says about the pod's group.
    pub group_message: Option<String>,
    /// The end of each container's log, with the container's name.
    pub logs: Vec<(String, String)>,
    /// Sentences that say what could not be read, and why.
    pub unread: Vec<String>,
}

/// The pod in question, with its optional parts filled in.
pub struct Subject {
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
    pub spec: PodSpec,
    pub status: PodStatus,
    pub deleting: bool,
}

/// The unfinished pods on a node.
pub struct Neighbours {
    pub pods: Vec<(PodName, Subject)>,
    /// If not, these are only those of the user's namespace.
    pub complete: bool,
}

/// A device in one of the agent's ResourceSlices.
pub struct PublishedDevice {
    pub node: String,
    pub name: String,
    /// Its attribute `type`.
    pub kind: String,
}

impl From<Pod> for Subject {
    fn from(Pod { metadata, spec, status }: Pod) -> Self {
        Self {
            uid: metadata.uid.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            spec: spec.unwrap_or_default(),
            status: status.unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
        }
    }
}

impl Subject {
    pub fn node(&self) -> Option<&str> {
        self.spec.node_name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn phase(&self) -> &str {
        self.status.phase.as_deref().unwrap_or("Pending")
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }

    pub fn scheduler(&self) -> &str {
        self.spec.scheduler_name.as_deref().unwrap_or("default-scheduler")
    }

    pub fn uses_volcano(&self) -> bool {
        self.scheduler().starts_with("volcano")
    }
}

impl Facts {
    pub fn new(name: PodName, now: Timestamp) -> Self {
        Self {
            now,
            name,
            pod: None,
            events: Vec::new(),
            node_events: Vec::new(),
            nodes: None,
            neighbours: BTreeMap::new(),
            device_info: BTreeMap::new(),
            claims: BTreeMap::new(),
            published: None,
            claimed: None,
            group_message: None,
            logs: Vec::new(),
            unread: Vec::new(),
        }
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().flatten().find(|node| node.metadata.name.as_deref() == Some(name))
    }

    pub fn device_info_of(&self, node: &str) -> Option<&Data> {
        self.device_info.get(node)?.as_ref()
    }

    /// The message of the pod's latest Event with this reason.
    pub fn latest_message(&self, reason: &str) -> Option<&str> {
        let latest = self.events.iter().rfind(|event| event.reason.as_deref() == Some(reason))?;
        latest.message.as_deref()
    }
}

pub fn time_of(event: &Event) -> Option<Timestamp> {
    let last = event.last_timestamp.as_ref().or(event.metadata.creation_timestamp.as_ref());
    last.map(|time| time.0)
}
