//! Kubelet's gRPC protocols over Unix sockets, and a simulated kubelet.
//!
//! These items serve npu-agent and its tests, and are not a stable interface.
#![doc(hidden)]

mod authority;
pub mod simulator;
mod socket;

pub use socket::{Server, SocketIdentity, connect};

pub mod device_plugin {
    tonic::include_proto!("v1beta1");

    pub const VERSION: &str = "v1beta1";
    pub const KUBELET_SOCKET: &str = "kubelet.sock";
    pub const HEALTHY: &str = "Healthy";
    pub const UNHEALTHY: &str = "Unhealthy";
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}
