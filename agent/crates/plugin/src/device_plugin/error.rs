//! Why an Allocate call is refused. Kubelet shows the text in the pod's status.

use npu_agent_mindcluster::admission::refusal;
use npu_agent_model::{KubeletId, excerpt, printable};
use thiserror::Error;
use tonic::Status;

use super::units::UnitError;

#[derive(Debug, Error)]
pub enum AllocateError {
    #[error("this node has no {resource} {:?}", excerpt(&id.0))]
    UnknownId { resource: String, id: KubeletId },
    #[error(transparent)]
    Unit(UnitError),
    /// Under Volcano a reason gets the prefix by which ClusterD knows a failed admission.
    #[error("{}", refusal(.0))]
    NotAdmitted(String),
    /// The text is complete, in the vendor's form.
    #[error("{0}")]
    LeaseRefused(String),
}

impl From<AllocateError> for Status {
    fn from(error: AllocateError) -> Self {
        // Kubelet puts the message in the pod's status and Events.
        let message = printable(&error.to_string());
        match error {
            AllocateError::UnknownId { .. } => Self::not_found(message),
            _ => Self::failed_precondition(message),
        }
    }
}
