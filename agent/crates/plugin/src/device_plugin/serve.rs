//! Starts the device plugin's tasks.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use npu_agent_api::Api;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_mindcluster::covers;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use super::allocatable::AllocatableWriter;
use super::busy_ids::watch_busy_ids;
use super::chip_specs::chip_files;
use super::inject::Injector;
use super::plugin::ResourcePlugin;
use super::registration::stay_registered;
use super::resource::Resource;
use super::volcano::VolcanoAllocator;
use super::withdrawn::WithdrawnChips;
use crate::cdi::SpecKeeper;
use crate::config::PluginConfig;
use crate::holders::watch_holders;
use crate::no_kubelet::report_no_pods;
use crate::quota_files;

/// Runs one plugin for each resource that appears. If a resource disappears, its plugin stays
/// registered with an empty list.
pub async fn serve(
    config: PluginConfig,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    let config = Arc::new(config);
    let mut tasks = JoinSet::new();
    // The specs are kept on a host without kubelet too, for podman or Docker.
    let mut cdi = None;
    if config.inject_through_cdi {
        let keeper = SpecKeeper::new(chip_files, config.clone(), &engine, &reader);
        cdi = Some(keeper.subscribe());
        tasks.spawn(keeper.reconcile_specs());
    }
    if !config.kubelet {
        let interval = reader.timing.poll_interval;
        match report_no_pods(&config.device_plugin_dir, interval, engine).await {}
    }

    let mut snapshots = reader.snapshot.clone();
    snapshots.wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
    let (listing_sender, listings) = watch::channel(None);
    let (busy_sender, busy_ids) = watch::channel(None);
    tasks.spawn(watch_holders(
        config.clone(),
        api.clone(),
        engine.clone(),
        reader.clone(),
        move |listed| {
            listing_sender.send_replace(listed.cloned());
        },
    ));
    tasks.spawn(watch_busy_ids(api.clone(), reader.clone(), listings, busy_sender));
    if let Some(root) = config.soft_share_dir.clone() {
        tasks.spawn(quota_files::sweep(root, api.clone(), reader.clone()));
    }

    let injector = Injector::new(&config, cdi);
    if reader.recovery.may_evict() {
        let withdrawn = WithdrawnChips {
            api: api.clone(),
            engine: engine.clone(),
            reader: reader.clone(),
            injector: injector.clone(),
            busy_ids: busy_ids.clone(),
            volcano: config.volcano,
        };
        tasks.spawn(withdrawn.report());
    }
    let allocatable = AllocatableWriter { api: api.clone(), node_name: config.node_name.clone() };
    let volcano = config.volcano.then(|| Arc::new(Mutex::new(VolcanoAllocator::new(&config, api))));
    let mut served = BTreeSet::new();
    loop {
        let snapshot = reader.current();
        for name in snapshot.resources() {
            if !config.registers || !served.insert(name.to_owned()) {
                continue;
            }
            let known_to_volcano = snapshot.chips_of(name).all(|chip| covers(&chip.device));
            let plugin = ResourcePlugin {
                resource: Resource {
                    name: name.to_owned(),
                    engine: engine.clone(),
                    reader: reader.clone(),
                    injector: injector.clone(),
                },
                busy_ids: busy_ids.clone(),
                allocatable: allocatable.clone(),
                volcano: if known_to_volcano { volcano.clone() } else { None },
            };
            tasks.spawn(stay_registered(config.device_plugin_dir.clone(), plugin));
        }
        tokio::select! {
            changed = snapshots.changed() => changed?,
            Some(ended) = tasks.join_next() => bail!("a kubelet task ended: {ended:?}"),
        }
    }
}
