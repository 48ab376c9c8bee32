//! What npu-agent needs from an accelerator's driver: the [`Backend`] trait, the data it
//! returns, and the backends for Huawei [`ascend`] NPUs and for plain [`pci`] devices.

mod access;
pub mod ascend;
mod backend;
#[doc(hidden)]
pub mod bmc;
mod common_fault;
mod degradation;
mod device;
mod error;
mod fabric;
#[cfg(test)]
mod fuzz;
mod health;
mod host;
mod id;
mod partition;
pub mod pci;
mod reading;

pub use access::{Access, DeviceNode, RuntimeHook};
pub use backend::{Backend, EventSink, Listing, Slot};
pub use common_fault::CommonFault;
pub use degradation::{EccRecord, Light, OpticalModule, PcieLinkError, Throttle};
pub use device::{
    BackendKind, Device, Identity, Packing, Port, ResetChannel, ResetPlan, SuperPod, Wiring,
};
pub use error::{Error, ErrorKind};
pub use fabric::Fabric;
pub use health::{Assertion, FaultCode, FaultEvent, Health, ParseFaultCodeError, Severity};
pub use host::Host;
pub use id::{CardId, CardPosition, DeviceId, LogicalId, PhysicalId};
pub use partition::{Modes, Partition, PartitionUse, Template};
pub use reading::{Detail, EccCounter, Group, Memory, PcieError, Process, Quantity, Sample};
