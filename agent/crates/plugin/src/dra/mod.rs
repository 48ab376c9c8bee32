//! Serves chips through Dynamic Resource Allocation, in place of the device plugin.
//!
//! The scheduler chooses from our ResourceSlices, and kubelet asks us to prepare what it chose. A
//! prepared claim is a lease in the core, and its CDI spec follows from that lease.

mod api_read;
mod attributes;
mod claim;
mod device;
mod driver;
mod forgotten;
mod health;
mod pairs;
mod prepare;
mod registration;
mod serve;
mod slice_plan;
mod slices;
mod specs;
mod truncate;

pub(crate) use device::unleased_id;
pub use npu_agent_model::DRA_DRIVER as DRIVER;
pub use registration::{is_our_socket, registry_directory};
pub(crate) use serve::serve;
pub use slice_plan::is_our_slice;
pub use slices::selector;
