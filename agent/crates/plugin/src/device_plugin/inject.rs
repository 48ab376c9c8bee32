//! What a container is given along with its chips: device nodes, mounts and variables, or CDI names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::Unit;
use npu_hal::ascend::host_files::is_mounted_by_runtime;
use npu_hal::{Access, Device, DeviceId, Partition};
use npu_kubelet::device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::cdi::{Availability, SpecError, qualified_name};
use crate::config::PluginConfig;

/// Kubernetes' limit for the part of an annotation's key after the slash.
const MAX_KEY_NAME_BYTES: usize = 63;

/// A chip or a vNPU that a container is to get.
pub struct InjectedDevice<'a> {
    pub id: &'a DeviceId,
    /// The chip's resource, even for a vNPU. The resource of a vNPU can have dots in its name,
    /// which CDI 0.5 does not allow in a kind.
    cdi_kind: &'a str,
    access: &'a Access,
}

impl<'a> InjectedDevice<'a> {
    pub fn new(chip: &'a Device, vnpu: Option<&'a Partition>) -> Self {
        let cdi_kind = &chip.resource;
        match vnpu {
            Some(vnpu) => Self { id: &vnpu.id, cdi_kind, access: &vnpu.access },
            None => Self { id: &chip.id, cdi_kind, access: &chip.access },
        }
    }

    pub fn of_unit(unit: &Unit<'a>) -> Self {
        Self::new(&unit.chip.device, unit.partition.map(|vnpu| &*vnpu.partition))
    }
}

#[derive(Clone)]
pub struct Injector {
    /// The vendor's runtime mounts most of the driver itself, for the devices that it knows.
    pub through_runtime: bool,
    driver_mounts: bool,
    /// Present if containers get their chips through CDI.
    cdi: Option<watch::Receiver<Availability>>,
}

impl Injector {
    pub fn new(config: &PluginConfig, cdi: Option<watch::Receiver<Availability>>) -> Self {
        let through_runtime = config.inject_through_runtime;
        Self { through_runtime, driver_mounts: config.driver_mounts, cdi }
    }

    /// Whether a container could be given this chip or vNPU. `None` until its spec has been tried.
    pub fn injectable(&self, id: &DeviceId) -> Option<Result<(), SpecError>> {
        match &self.cdi {
            Some(availability) => availability.borrow().get(&id.0).cloned(),
            None => Some(Ok(())),
        }
    }

    /// As [`Self::injectable`], and a device whose spec has not been tried is an error.
    pub fn check(&self, id: &DeviceId) -> Result<(), SpecError> {
        self.injectable(id).unwrap_or_else(|| Err(SpecError::NotListed(id.to_string())))
    }

    /// Waits up to `limit`, since a vNPU that has just been created takes a moment to reach the spec.
    pub async fn wait_until_injectable(
        &self,
        devices: &[InjectedDevice<'_>],
        limit: Duration,
    ) -> Result<(), SpecError> {
        if let Some(mut availability) = self.cdi.clone() {
            let all_tried = |tried: &Availability| {
                devices.iter().all(|device| tried.contains_key(&device.id.0))
            };
            // After a time-out, the check below names the device that is missing.
            let _ = timeout(limit, availability.wait_for(all_tried)).await;
        }
        devices.iter().try_for_each(|device| self.check(device.id))
    }

    /// Returns when [`Self::injectable`] may have a new answer.
    pub async fn changed(&mut self) {
        if let Some(availability) = &mut self.cdi
            && availability.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    pub fn response(
        &self,
        resource: &str,
        devices: &[InjectedDevice],
    ) -> ContainerAllocateResponse {
        if self.cdi.is_some() {
            cdi_response(resource, devices)
        } else {
            self.direct_response(devices)
        }
    }

    /// Device nodes are declared even under the vendor's runtime. If only its hook added them, the
    /// container would lose them when the CPU manager next updates its cgroup.
    fn direct_response(&self, devices: &[InjectedDevice]) -> ContainerAllocateResponse {
        let mut response = ContainerAllocateResponse::default();
        let mut numbers_by_variable = BTreeMap::<_, BTreeSet<u32>>::new();
        let mut declared_nodes = BTreeSet::new();
        let mut files = BTreeSet::new();
        for InjectedDevice { access, .. } in devices {
            for node in &access.nodes {
                if declared_nodes.insert(&node.container) {
                    response.devices.push(DeviceSpec {
                        container_path: node.container.display().to_string(),
                        host_path: node.host.display().to_string(),
                        permissions: "rw".to_owned(),
                    });
                }
            }
            response.envs.extend(access.env.clone());
            let hook = if self.through_runtime { access.runtime.as_ref() } else { None };
            if self.driver_mounts {
                let all = access.files.iter();
                files.extend(all.filter(|file| hook.is_none() || !is_mounted_by_runtime(file)));
            }
            if let Some(hook) = hook {
                response.envs.extend(hook.env.clone());
                numbers_by_variable.entry(&hook.list_variable).or_default().insert(hook.number);
            }
        }
        for (variable, numbers) in numbers_by_variable {
            let numbers: Vec<_> = numbers.iter().map(u32::to_string).collect();
            response.envs.insert(variable.clone(), numbers.join(","));
        }
        for file in files {
            let path = file.display().to_string();
            let mount = Mount { container_path: path.clone(), host_path: path, read_only: true };
            response.mounts.push(mount);
        }
        response
    }
}

/// Kubelets before 1.29 drop `cdi_devices` by default, so the names go in an annotation too.
fn cdi_response(resource: &str, devices: &[InjectedDevice]) -> ContainerAllocateResponse {
    let names: Vec<_> =
        devices.iter().map(|device| qualified_name(device.cdi_kind, &device.id.0)).collect();
    let mut response = ContainerAllocateResponse::default();
    if !names.is_empty() {
        response.annotations.insert(cdi_annotation_key(resource), names.join(","));
    }
    response.cdi_devices = names.into_iter().map(|name| CdiDevice { name }).collect();
    response
}

/// Kubelet merges the annotations of all of a container's resources, so each needs its own key.
fn cdi_annotation_key(resource: &str) -> String {
    let name = resource.replace('/', "_");
    let tail = name.get(name.len().saturating_sub(MAX_KEY_NAME_BYTES)..).unwrap_or(&name);
    format!("cdi.k8s.io/{}", tail.trim_start_matches(['-', '_', '.']))
}
