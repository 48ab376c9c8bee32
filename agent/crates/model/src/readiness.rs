//! The readiness gate, which takes a pod out of its Services while work must leave one of its chips.

use std::collections::BTreeMap;

use crate::pod::PodName;

/// The type of the pod condition, which a pod names in `spec.readinessGates`.
pub const CHIPS_HEALTHY: &str = "npu-agent.io/chips-healthy";

/// The present condition of a pod that declares the gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateCondition {
    /// The pod has no such condition, or its status is neither True nor False.
    Unset,
    True,
    False,
}

/// By UID. A pod that is left out must keep the condition that it has.
pub type WantedConditions = BTreeMap<String, WantedCondition>;

#[derive(Clone, Debug, PartialEq)]
pub struct WantedCondition {
    pub pod: PodName,
    /// `None` for True. For False, the chip that work must leave and why, as a sentence.
    pub fault: Option<String>,
}
