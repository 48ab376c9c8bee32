//! What npu-agent needs from an accelerator's driver: the [`Backend`] trait, the data it
//! returns, and the backend for Huawei [`ascend`] NPUs.

pub mod ascend;
mod backend;
mod device;
mod error;
mod health;
mod host;
mod partition;
mod reading;

pub use backend::{Backend, EventSink, Listing, Slot};
pub use device::{
    Access, CardId, CardPosition, Device, DeviceId, DeviceNode, Identity, LogicalId, Packing,
    PhysicalId, Port, ResetChannel, ResetPlan, RuntimeHook, SuperPod, Wiring,
};
pub use error::{Error, ErrorKind};
pub use health::{Assertion, FaultCode, FaultEvent, Health, ParseFaultCodeError, Severity};
pub use host::Host;
pub use partition::{Modes, Partition, PartitionUse, Template};
pub use reading::{Detail, EccCounter, Group, Memory, Process, Quantity, Sample};
