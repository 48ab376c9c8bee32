//! What a container is given along with its chips.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use npu_hal::{Device, DeviceId};
use npu_kubelet::device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cdi;
use crate::config::{Inject, Settings};
use crate::views::Views;

#[derive(Clone)]
pub struct Injector {
    /// The vendor's runtime mounts the driver itself.
    through_runtime: bool,
    mounts: bool,
    /// Present where containers get their chips through CDI.
    entries: Option<watch::Receiver<cdi::Entries>>,
}

impl Injector {
    /// With CDI, this adds the task that keeps the specs.
    pub fn start(settings: &Settings, views: &Views, tasks: &mut JoinSet<Infallible>) -> Self {
        let through_runtime = match settings.inject {
            Inject::Auto => npu_hal::ascend::runtime_detected(),
            Inject::Devices | Inject::Cdi => false,
            Inject::Runtime => true,
        };
        let mounts = settings.driver_mounts && !through_runtime;
        let entries = (settings.inject == Inject::Cdi).then(|| {
            let (sender, entries) = watch::channel(cdi::Entries::new());
            tasks.spawn(cdi::keep(settings.cdi_dir.clone(), mounts, views.clone(), sender));
            entries
        });
        Self { through_runtime, mounts, entries }
    }

    /// Whether a container could be given this chip, or else why not. `None` until that is known.
    pub fn can_give(&self, id: &DeviceId) -> Option<Result<(), String>> {
        self.entries.as_ref().map_or(Some(Ok(())), |entries| entries.borrow().get(id).cloned())
    }

    /// Returns when [`Self::can_give`] may have a new answer.
    pub async fn changed(&mut self) {
        if let Some(entries) = &mut self.entries
            && entries.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    /// Device nodes are declared in every mode. If only a hook added them, the container would
    /// lose them when the CPU manager next updates its cgroup.
    pub fn response(&self, chips: &[&Device]) -> ContainerAllocateResponse {
        if self.entries.is_some() {
            return by_cdi_name(chips);
        }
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

/// Kubelets before 1.29 drop `cdi_devices` by default, so the names go in an annotation too.
fn by_cdi_name(chips: &[&Device]) -> ContainerAllocateResponse {
    let names: Vec<_> =
        chips.iter().map(|it| cdi::qualified_name(&it.resource, &it.id.0)).collect();
    // Kubelet merges the annotations of a container's resources, so each needs its own key.
    let key = |chip: &&Device| format!("cdi.k8s.io/{}", chip.resource.replace('/', "_"));
    ContainerAllocateResponse {
        annotations: chips.first().map(|it| (key(it), names.join(","))).into_iter().collect(),
        cdi_devices: names.into_iter().map(|name| CdiDevice { name }).collect(),
        ..ContainerAllocateResponse::default()
    }
}
