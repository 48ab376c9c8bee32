//! The stored forms of the model's small values.

use npu_agent_model as model;
use npu_agent_model::Moment;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timestamp {
    pub at: Moment,
    pub unix_ms: u64,
}

impl From<model::Timestamp> for Timestamp {
    fn from(model::Timestamp { at, unix_ms }: model::Timestamp) -> Self {
        Self { at, unix_ms }
    }
}

impl From<Timestamp> for model::Timestamp {
    fn from(Timestamp { at, unix_ms }: Timestamp) -> Self {
        Self { at, unix_ms }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pause {
    since: Timestamp,
    by_label: bool,
    by_command: bool,
}

impl From<model::Pause> for Pause {
    fn from(model::Pause { since, by_label, by_command }: model::Pause) -> Self {
        Self { since: since.into(), by_label, by_command }
    }
}

impl From<Pause> for model::Pause {
    fn from(Pause { since, by_label, by_command }: Pause) -> Self {
        Self { since: since.into(), by_label, by_command }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodName {
    namespace: String,
    name: String,
}

impl From<model::PodName> for PodName {
    fn from(model::PodName { namespace, name }: model::PodName) -> Self {
        Self { namespace, name }
    }
}

impl From<PodName> for model::PodName {
    fn from(PodName { namespace, name }: PodName) -> Self {
        Self { namespace, name }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContainerRef {
    namespace: String,
    pod: String,
    container: String,
}

impl From<model::ContainerRef> for ContainerRef {
    fn from(model::ContainerRef { namespace, pod, container }: model::ContainerRef) -> Self {
        Self { namespace, pod, container }
    }
}

impl From<ContainerRef> for model::ContainerRef {
    fn from(ContainerRef { namespace, pod, container }: ContainerRef) -> Self {
        Self { namespace, pod, container }
    }
}

/// Declares the stored form of one of the model's enums, from each variant and its text in the file.
macro_rules! stored_enum {
    ($name:ident { $($variant:ident = $text:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $(#[serde(rename = $text)] $variant),*
        }

        impl From<model::$name> for $name {
            fn from(value: model::$name) -> Self {
                match value { $(model::$name::$variant => Self::$variant),* }
            }
        }

        impl From<$name> for model::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }
    };
}

stored_enum!(Impact { Report = "report", Withhold = "withhold", Evict = "evict" });
stored_enum!(Source { Switch = "switch", Host = "host" });
stored_enum!(Degradation {
    Overheated = "overheated",
    PowerLimited = "power-limited",
    Slowed = "slowed",
    MemoryWorn = "memory-worn",
    MemoryWornOut = "memory-worn-out",
    FabricLink = "fabric-link",
    NetworkLink = "network-link",
    LinkFlapping = "link-flapping",
    Pcie = "pcie",
    Optics = "optics",
});
stored_enum!(Level {
    NotHandle = "NotHandle",
    SubHealth = "SubHealth",
    RestartRequest = "RestartRequest",
    RestartBusiness = "RestartBusiness",
    FreeRestart = "FreeRestart",
    Restart = "Restart",
    PreSeparate = "PreSeparate",
    Separate = "Separate",
    ManuallySeparate = "ManuallySeparate",
});
