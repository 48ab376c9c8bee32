//! Serves chips through Dynamic Resource Allocation, in place of the device plugin.
//!
//! The scheduler chooses from our ResourceSlices, and kubelet asks us to prepare what it chose. A
//! prepared claim is a lease in the core, and its CDI spec follows from that lease.

mod attributes;
mod claim;
mod health;
mod prepare;
mod registration;
mod slices;
mod specs;
mod unit;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
pub use registration::{folder, is_our_socket};
pub use slices::{is_our_slice, selector};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{info, warn};
pub use unit::unleased_id;

use npu_agent_api::{Api, describe};
use crate::config::Settings;
pub use npu_agent_model::DRA_DRIVER as DRIVER;
use npu_agent_model::PodName;
use npu_agent_engine::EngineHandle;
use npu_agent_engine::NodeReader;

/// Kubelet allows 45 s for a call, in which a vNPU may have to be made too.
const READ_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Driver {
    settings: Arc<Settings>,
    /// Also the name of its pool.
    node: String,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
    specs: specs::Specs,
    progress: watch::Sender<Progress>,
    /// The pods that got their chips from a device plugin, unknown to the scheduler.
    from_plugin: watch::Receiver<BTreeSet<PodName>>,
    /// Held from finding a static partition free until its lease is taken.
    static_turn: Arc<Mutex<()>>,
}

/// A claim can be served once both are done.
struct Progress {
    registered: Result<(), String>,
    published: Result<(), String>,
}

pub async fn serve(
    settings: Settings,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
    from_plugin: watch::Receiver<BTreeSet<PodName>>,
) -> Result<()> {
    let node = settings.node_name.clone().context("dra needs the node's name")?;
    let progress = watch::Sender::new(Progress {
        registered: Err(format!(
            "kubelet has not found our socket in {}",
            folder(&settings).display()
        )),
        published: Err("its ResourceSlices are not written yet".to_owned()),
    });
    let specs = specs::Specs::new(&settings, &reader);
    let (settings, static_turn) = (settings.into(), Arc::default());
    let driver =
        Driver { settings, node, api, engine, reader, specs, progress, from_plugin, static_turn };
    // After a reboot, kubelet may ask for the names that it remembers as soon as it has found us.
    driver.specs.sync().await;

    let mut tasks = JoinSet::<Result<Infallible>>::new();
    tasks.spawn(driver.specs.clone().keep());
    tasks.spawn(registration::maintain(driver.clone()));
    tasks.spawn(slices::keep(driver.clone()));
    tasks.spawn(prepare::end_forgotten(driver.clone()));
    tasks.spawn(report(driver));
    bail!("a DRA task ended: {:?}", tasks.join_next().await)
}

async fn report(driver: Driver) -> Result<Infallible> {
    let mut progress = driver.progress.subscribe();
    loop {
        let state = {
            let now = progress.borrow_and_update();
            now.registered.clone().and(now.published.clone())
        };
        if driver.reader.note_registration(DRIVER, &state) {
            match state {
                Ok(()) => info!(driver = DRIVER, "serving claims"),
                Err(why) => warn!(driver = DRIVER, why, "not serving claims yet"),
            }
        }
        progress.changed().await?;
    }
}

/// One read from the API server.
async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = timeout(READ_LIMIT, request).await.context("the API server gives no answer")?;
    answer.map_err(|error| anyhow!("the API server: {}", describe(&error)))
}
