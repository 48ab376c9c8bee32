//! Wires the agent's tasks together.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use npu_agent_api::Api;
use npu_agent_engine::clock::{self, Clock};
use crate::config::{Program, Settings, metric_groups};
use npu_agent_model::{PersistedState, Moment, Rates, Snapshot};
use npu_agent_engine::{Engine, EngineHandle, Links};
use npu_agent_engine::store::{Restored, Store, handover};
use npu_agent_engine::{ProblemKind, NodeReader};
use crate::{admin, cluster, http, kubelet, policy, probe};

const LOCK_RETRY: Duration = Duration::from_millis(100);
/// Together these two fit in the 10 s that the chart gives a pod to end.
const RESET_LIMIT: Duration = Duration::from_secs(6);
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub struct Agent {
    pub reader: NodeReader,
    engine: EngineHandle,
    tasks: JoinSet<Result<()>>,
    stores: bool,
    _drop_in_lock: Option<File>,
}

impl Agent {
    /// Waits for as long as another agent has the state folder.
    pub async fn start(mut settings: Settings) -> Result<Self> {
        let mut tasks = JoinSet::new();
        let phase = watch::Sender::new(Err(String::new()));
        let tls = http::Tls::load(&settings)?;
        if let Some(port) = &settings.health_port {
            tasks.spawn(http::health_port(port, &settings, phase.subscribe())?);
        }
        let mut listen = || {
            let listener = http::bind(settings.listen)?;
            let address = listener.local_addr()?;
            info!(version = env!("CARGO_PKG_VERSION"), http = %address, "starting");
            tasks.spawn(http::serve(listener, tls.clone(), phase.subscribe()));
            anyhow::Ok(address)
        };
        let mut listening = listen();
        let (store, restored, _drop_in_lock) = loop {
            match recall(&settings) {
                Ok(opened) => break opened,
                Err(why) if phase.borrow().as_ref().err() == Some(&why) => sleep(LOCK_RETRY).await,
                Err(why) => {
                    warn!(why, "another agent is running");
                    phase.send_modify(|phase| *phase = Err(why));
                }
            }
        };
        // The other agent may have had the port too.
        if listening.is_err() {
            listening = listen();
        }
        // From here on it has the real port, where the setting says 0.
        settings.listen =
            listening.with_context(|| format!("cannot listen on {}", settings.listen))?;
        // The exporter takes no commands, so nobody can make it reset a chip.
        let stores = store.is_some();
        let admin = stores.then(|| admin::Server::bind(&settings.admin_socket)).transpose()?;

        // A mistake in the choice of metrics must not cost the node its chips.
        let chosen = metric_groups::from_file(&settings);
        settings.metric_groups = settings.metric_groups.or(chosen.clone().unwrap_or(Rates::USUAL));
        let first_start = restored.memory.is_empty();
        let sources = policy::Sources::load(&settings, restored.policy);
        let (engine, links) =
            Engine::new(&settings, sources.policy(), restored.memory, restored.clock);
        let Links { engine, reader, memory, resets, partition_orders } = links;
        reader.notice(ProblemKind::MetricGroups, chosen.err());
        phase.send_modify(|phase| *phase = Ok((engine.clone(), reader.clone())));
        tasks.spawn(probe::supervise(
            settings.clone(),
            resets,
            partition_orders,
            engine.clone(),
            reader.clone(),
        ));
        tasks.spawn(probe::watch_fabric(settings.clone(), engine.clone(), reader.clone()));
        tasks.spawn(probe::watch_host(settings.clone(), engine.clone(), reader.clone()));
        tasks.spawn(engine.run());
        if let Some(store) = store {
            tasks.spawn(store.keep(memory, sources.good.subscribe(), engine.clone(), reader.clone()));
        }
        let (documents, from_cluster) = mpsc::channel(4);
        let api = Api::new(&reader);
        let link = cluster::Link {
            settings: settings.clone(),
            api: api.clone(),
            engine: engine.clone(),
            reader: reader.clone(),
        };
        tasks.spawn(link.run(documents, first_start));
        tasks.spawn(sources.follow(from_cluster, engine.clone(), reader.clone()));
        tasks.spawn(kubelet::serve(settings, api, engine.clone(), reader.clone()));
        if let Some(admin) = admin {
            tasks.spawn(admin.serve(engine.clone(), reader.clone()));
        }
        Ok(Self { reader, engine, tasks, stores, _drop_in_lock })
    }

    /// Runs until `stop` ends. No task ends of its own accord, so one that does is a failure.
    pub async fn run_until(mut self, stop: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::select! {
            stopped = stop => stopped,
            Some(ended) = self.tasks.join_next() => ended?.and(Err(anyhow!("a task ended"))),
        };
        info!("stopping");
        // Cut short, a reset can leave chips off the bus until the next agent rescans them.
        let idle = |it: &Arc<Snapshot>| it.drivers.values().all(|driver| !driver.reset_in_flight);
        let _ = timeout(RESET_LIMIT, self.reader.snapshot.wait_for(idle)).await;
        if self.stores {
            let _ = self.engine.stored(&self.reader, FLUSH_LIMIT).await;
        }
        // Dropping the tasks kills the probe and removes our sockets.
        self.tasks.shutdown().await;
        outcome
    }
}

/// The store, what it held, and the lock on the drop-in's folder. The error says what to wait for.
fn recall(settings: &Settings) -> Result<(Option<Store>, Restored, Option<File>), String> {
    if settings.program == Program::Exporter {
        let clock = Clock::new(Moment::default() - clock::uptime());
        let nothing = Restored { memory: PersistedState::default(), policy: Default::default(), clock };
        return Ok((None, nothing, None));
    }
    let lock = handover::inherit(settings)?;
    Store::open(settings).map(|(store, restored)| (Some(store), restored, lock))
}

/// Starts listening for SIGTERM and SIGINT at once; the future ends at the first.
pub fn termination() -> Result<impl Future<Output = Result<()>>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}
