//! What a container is given along with its chips.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use npu_hal::ascend::host_files::is_mounted_by_runtime;
use npu_hal::{Access, Device, DeviceId, Partition};
use npu_kubelet::device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::cdi;
use crate::config::{Inject, Settings};
use npu_agent_engine::NodeReader;

/// Kubernetes' limit, in an annotation's key.
const MAX_KEY_NAME_BYTES: usize = 63;

/// A chip, or a partition in its place.
pub struct Item<'a> {
    pub id: &'a DeviceId,
    /// The chip's resource. A partition's can have dots, which CDI 0.5 allows in no kind.
    kind: &'a str,
    access: &'a Access,
}

impl<'a> Item<'a> {
    pub fn new(chip: &'a Device, partition: Option<&'a Partition>) -> Self {
        let (id, access) = partition.map_or((&chip.id, &chip.access), |it| (&it.id, &it.access));
        Self { id, kind: &chip.resource, access }
    }
}

#[derive(Clone)]
pub struct Injector {
    /// The vendor's runtime mounts most of the driver itself, for the devices that it knows.
    pub through_runtime: bool,
    mounts: bool,
    /// Present where containers get their chips through CDI.
    entries: Option<watch::Receiver<cdi::Entries>>,
}

impl Injector {
    /// With CDI, this adds the task that keeps the specs.
    pub fn start(settings: &Settings, reader: &NodeReader, tasks: &mut JoinSet<Infallible>) -> Self {
        let through_runtime = settings.injects_through_runtime();
        let mounts = settings.driver_mounts;
        let entries = (settings.inject == Inject::Cdi).then(|| {
            let (sender, entries) = watch::channel(cdi::Entries::new());
            tasks.spawn(cdi::keep(settings.cdi_dir.clone(), mounts, reader.clone(), sender));
            entries
        });
        Self { through_runtime, mounts, entries }
    }

    /// Whether a container could be given this chip or partition, or else why not. `None` until that is known.
    pub fn can_give(&self, id: &DeviceId) -> Option<Result<(), String>> {
        self.entries.as_ref().map_or(Some(Ok(())), |entries| entries.borrow().get(id).cloned())
    }

    /// Why a container cannot be given this now, if so.
    pub fn obstacle(&self, item: &Item) -> Option<String> {
        let absent = || Err(format!("{} is not in the CDI spec yet", item.id));
        self.can_give(item.id).unwrap_or_else(absent).err()
    }

    /// A partition that has just been made takes a moment to reach the spec.
    pub async fn until_givable(&self, items: &[Item<'_>], limit: Duration) -> Result<(), String> {
        if let Some(mut entries) = self.entries.clone() {
            let all_in =
                |entries: &cdi::Entries| items.iter().all(|it| entries.contains_key(it.id));
            let _ = timeout(limit, entries.wait_for(all_in)).await;
        }
        items.iter().find_map(|item| self.obstacle(item)).map_or(Ok(()), Err)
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
    pub fn response(&self, resource: &str, items: &[Item]) -> ContainerAllocateResponse {
        if self.entries.is_some() {
            return by_cdi_name(resource, items);
        }
        let mut response = ContainerAllocateResponse::default();
        let mut lists = BTreeMap::<_, BTreeSet<u32>>::new();
        let (mut seen_nodes, mut files) = (BTreeSet::new(), BTreeSet::new());
        for access in items.iter().map(|item| item.access) {
            let nodes = access.nodes.iter().filter(|node| seen_nodes.insert(&node.container));
            response.devices.extend(nodes.map(|node| DeviceSpec {
                container_path: node.container.display().to_string(),
                host_path: node.host.display().to_string(),
                permissions: "rw".to_owned(),
            }));
            response.envs.extend(access.env.clone());
            let hook = access.runtime.as_ref().filter(|_| self.through_runtime);
            let wanted = access.files.iter().filter(|_| self.mounts);
            files.extend(wanted.filter(|file| hook.is_none() || !is_mounted_by_runtime(file)));
            if let Some(hook) = hook {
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
fn by_cdi_name(resource: &str, items: &[Item]) -> ContainerAllocateResponse {
    let names: Vec<_> = items.iter().map(|it| cdi::qualified_name(it.kind, &it.id.0)).collect();
    // Kubelet merges the annotations of a container's resources, so each needs its own key.
    let name = resource.replace('/', "_");
    let end = name.get(name.len().saturating_sub(MAX_KEY_NAME_BYTES)..).unwrap_or(&name);
    let key = format!("cdi.k8s.io/{}", end.trim_start_matches(['-', '_', '.']));
    ContainerAllocateResponse {
        annotations: items.first().map(|_| (key, names.join(","))).into_iter().collect(),
        cdi_devices: names.into_iter().map(|name| CdiDevice { name }).collect(),
        ..ContainerAllocateResponse::default()
    }
}
