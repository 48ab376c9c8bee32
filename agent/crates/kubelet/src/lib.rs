//! The gRPC protocols of kubelet and the container runtimes, over Unix sockets, and a simulated
//! kubelet.
//!
//! These items serve npu-agent and its tests, and are not a stable interface.
#![doc(hidden)]

mod authority;
mod listener;
pub mod simulator;
mod socket;

pub use listener::{BoundedListener, Call, Connection};
pub use socket::{Server, SocketIdentity, connect};

pub mod device_plugin {
    tonic::include_proto!("v1beta1");

    pub const VERSION: &str = "v1beta1";
    pub const KUBELET_SOCKET: &str = "kubelet.sock";
    pub const HEALTHY: &str = "Healthy";
    pub const UNHEALTHY: &str = "Unhealthy";
}

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");

    /// The service's name in a plugin's registration.
    pub const SERVICE: &str = "v1.DRAPlugin";
}

pub mod dra_health {
    tonic::include_proto!("v1alpha1");

    pub const SERVICE: &str = "v1alpha1.DRAResourceHealth";
}

pub mod plugin_registration {
    tonic::include_proto!("pluginregistration");

    /// The directory of registration sockets, relative to kubelet's root directory.
    pub const FOLDER: &str = "plugins_registry";
    pub const DRA_PLUGIN: &str = "DRAPlugin";
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// The Container Runtime Interface.
pub mod runtime {
    pub mod v1 {
        tonic::include_proto!("runtime.v1");
    }

    pub mod v1alpha2 {
        tonic::include_proto!("runtime.v1alpha2");
    }
}

pub mod containerd {
    tonic::include_proto!("containerd.services.containers.v1");

    pub mod namespaces {
        tonic::include_proto!("containerd.services.namespaces.v1");
    }

    pub mod snapshots {
        tonic::include_proto!("containerd.services.snapshots.v1");
    }

    pub mod tasks {
        tonic::include_proto!("containerd.services.tasks.v1");
    }
}

pub mod isula {
    tonic::include_proto!("containers");
}
