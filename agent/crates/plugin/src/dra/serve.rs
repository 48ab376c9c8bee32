//! Starts the DRA driver's tasks.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use npu_agent_api::Api;
use npu_agent_engine::{EngineHandle, NodeReader, Registration};
use npu_agent_model::{DRA_DRIVER, PodName};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::driver::{Driver, Readiness};
use super::{forgotten, registration, slices, specs};
use crate::cdi::SpecKeeper;
use crate::channel::send_if_changed;
use crate::config::PluginConfig;
use crate::holders::watch_holders;

pub async fn serve(
    config: PluginConfig,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    // A node without chips has no use for a driver.
    reader.snapshot.clone().wait_for(|snapshot| !snapshot.chips.is_empty()).await?;
    let (pods_sender, device_plugin_pods) = watch::channel(BTreeSet::new());
    let config = Arc::new(config);
    let holders =
        watch_holders(config.clone(), api.clone(), engine.clone(), reader.clone(), |listed| {
            if let Some(listed) = listed {
                send_if_changed(&pods_sender, listed.device_plugin_pods.clone());
            }
        });
    tokio::select! {
        ended = run_driver(config, api, engine, reader, device_plugin_pods) => ended,
        never = holders => match never {},
    }
}

async fn run_driver(
    config: Arc<PluginConfig>,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
    device_plugin_pods: watch::Receiver<BTreeSet<PodName>>,
) -> Result<()> {
    let directory = registration::registry_directory(&config.kubelet_root);
    let readiness = Readiness {
        why_unregistered: Some(format!(
            "kubelet has not found our socket in {}",
            directory.display()
        )),
        why_unpublished: Some("its ResourceSlices are not written yet".to_owned()),
    };
    let driver = Driver {
        node: config.node_name.clone().context("dra needs the node's name")?,
        specs: SpecKeeper::new(specs::claim_files, config.clone(), &engine, &reader),
        readiness: watch::Sender::new(readiness),
        static_vnpu_lock: Arc::default(),
        config,
        api,
        engine,
        reader,
        device_plugin_pods,
    };
    // After a reboot, kubelet may use the CDI names that it has stored as soon as it finds us.
    driver.specs.sync().await;

    let mut tasks = JoinSet::<Result<Infallible>>::new();
    let keeper = driver.specs.clone();
    tasks.spawn(async { Ok(keeper.reconcile_specs().await) });
    tasks.spawn(registration::stay_registered(driver.clone()));
    tasks.spawn(slices::reconcile_slices(driver.clone()));
    tasks.spawn(forgotten::end_forgotten_claims(driver.clone()));
    tasks.spawn(report_readiness(driver));
    bail!("a DRA task ended: {:?}", tasks.join_next().await)
}

async fn report_readiness(driver: Driver) -> Result<Infallible> {
    let mut readiness = driver.readiness.subscribe();
    loop {
        let state = readiness.borrow_and_update().registration();
        if driver.engine.activity.set_registration(DRA_DRIVER, state.clone()) {
            match state {
                Registration::Registered => info!(driver = DRA_DRIVER, "serving claims"),
                Registration::Unregistered(why) => {
                    warn!(driver = DRA_DRIVER, why, "not serving claims yet");
                }
            }
        }
        readiness.changed().await?;
    }
}
