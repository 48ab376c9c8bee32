//! What a container is given along with its chips.

use std::collections::{BTreeMap, BTreeSet};

use npu_hal::Device;
use npu_kubelet::device_plugin::{ContainerAllocateResponse, DeviceSpec, Mount};

use crate::config::{Inject, Settings};

#[derive(Clone, Copy)]
pub struct Injector {
    /// The vendor's runtime mounts the driver itself.
    through_runtime: bool,
    mounts: bool,
}

impl Injector {
    pub fn new(settings: &Settings) -> Self {
        let through_runtime = match settings.inject {
            Inject::Auto => npu_hal::ascend::runtime_detected(),
            Inject::Devices | Inject::Cdi => false,
            Inject::Runtime => true,
        };
        Self { through_runtime, mounts: settings.driver_mounts && !through_runtime }
    }

    /// Device nodes are declared in every mode. If only a hook added them, the container would
    /// lose them when the CPU manager next updates its cgroup.
    pub fn response(self, chips: &[&Device]) -> ContainerAllocateResponse {
        let mut response = ContainerAllocateResponse::default();
        let mut lists = BTreeMap::<_, BTreeSet<u32>>::new();
        let (mut seen_nodes, mut files) = (BTreeSet::new(), BTreeSet::new());
        for access in chips.iter().map(|chip| &chip.access) {
            let nodes = access.nodes.iter().filter(|node| seen_nodes.insert(&node.container));
            response.devices.extend(nodes.map(|node| DeviceSpec {
                container_path: node.container.display().to_string(),
                host_path: node.host.display().to_string(),
                permissions: "rw".to_owned(),
            }));
            response.envs.extend(access.env.clone());
            files.extend(access.files.iter().filter(|_| self.mounts));
            if let Some(hook) = access.runtime.as_ref().filter(|_| self.through_runtime) {
                response.envs.extend(hook.env.clone());
                lists.entry(&hook.list_variable).or_default().insert(hook.number);
            }
        }
        for (variable, numbers) in lists {
            let numbers: Vec<_> = numbers.iter().map(u32::to_string).collect();
            response.envs.insert(variable.clone(), numbers.join(","));
        }
        response.mounts.extend(files.iter().map(|file| {
            let path = file.display().to_string();
            Mount { container_path: path.clone(), host_path: path, read_only: true }
        }));
        response
    }
}
