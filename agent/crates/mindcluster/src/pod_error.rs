//! Why a pod cannot be given what it asks for.

use npu_agent_model::{CORE_RESOURCE, KubeletId, PodName, excerpt};
use npu_hal::DeviceId;
use thiserror::Error;

/// Each message follows the pod's name, so "it" is the pod. An annotation can be of any length, so
/// only its start is quoted.
#[derive(Clone, Debug, PartialEq, Error)]
pub enum PodError {
    #[error("its annotation names {:?}, which this node does not have", excerpt(.0))]
    UnknownChip(String),
    #[error("its annotation names {0} twice")]
    RepeatedChip(DeviceId),
    #[error("its annotation names {named} chips, and it asks for {requested}")]
    TooManyChips { named: usize, requested: usize },
    #[error("there are {missing} too few chips that it may have")]
    TooFewChips { missing: usize },
    #[error("{chip} is held by pod {holder}")]
    ChipHeld { chip: DeviceId, holder: PodName },
    /// Holds the text of `ChipView::unfit`.
    #[error("{0}")]
    ChipUnfit(String),
    #[error("{0} has vNPUs")]
    ChipSplit(DeviceId),
    #[error("kubelet gave it the id {id}, which pod {holder} has")]
    IdHeld { id: KubeletId, holder: PodName },
    #[error("only one container may ask for {resource}")]
    SeveralContainers { resource: String },
    #[error("Volcano has not annotated it with {CORE_RESOURCE}")]
    NoCoreAnnotation,
    #[error("its annotation {:?} is neither like 0-vir02 nor 0,1", excerpt(.0))]
    MalformedCoreAnnotation(String),
    #[error("its annotation is for {annotated} cores, and it asks for {requested}")]
    CoreMismatch { annotated: usize, requested: usize },
    #[error("its annotation {resource} must name one chip")]
    NotOneChip { resource: String },
    #[error("it has no annotation {0}")]
    MissingAnnotation(String),
    #[error("its {name} {:?} is not a whole number above 0", excerpt(.text))]
    InvalidQuota { name: &'static str, text: String },
    #[error("its aicoreQuota is {quota}, and it asks for {requested}")]
    QuotaMismatch { quota: u32, requested: usize },
    #[error("its policy {:?} is not one of {}", excerpt(.text), .known.join(", "))]
    UnknownPolicy { text: String, known: &'static [&'static str] },
}
