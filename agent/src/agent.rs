//! Wires the agent's tasks together.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_agent_api::Api;
use npu_agent_api::containers::recover_containers;
use npu_agent_engine::clock::{self, Clock};
use npu_agent_engine::policy::Sources;
use npu_agent_engine::store::{Restored, Store, StoreBusy, handover};
use npu_agent_engine::watched_files::WatchedFiles;
use npu_agent_engine::{Engine, EngineHandle, Links, NodeReader};
use npu_agent_history::History;
use npu_agent_model::{ContainerRecovery, Moment, Program, Snapshot};
use npu_agent_telemetry::{AgentPhase, Tls};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::acceptance::{self, Target};
use crate::admin;
use crate::bundle::AgentFacts;
use crate::config::{BackendChoice, Edits, MetricChoice, Settings};
use crate::logging::LogTail;

const LOCK_RETRY: Duration = Duration::from_millis(100);
/// When it stops, the agent waits this long for a reset, and then for the disk. Together they fit
/// in the 10 s that the chart gives a pod to end.
const RESET_LIMIT: Duration = Duration::from_secs(6);
const FLUSH_LIMIT: Duration = Duration::from_secs(2);
const QUEUED_POLICY_DOCUMENTS: usize = 4;

type Tasks = JoinSet<Result<()>>;

pub struct Agent {
    pub reader: NodeReader,
    pub engine: EngineHandle,
    pub api: Api,
    tasks: Tasks,
    has_store: bool,
    _drop_in_lock: Option<File>,
}

impl Agent {
    /// Waits for as long as another agent holds the state directory.
    pub async fn start(mut settings: Settings, log: LogTail) -> Result<Self> {
        let mut tasks = Tasks::new();

        // The HTTP servers come first, so that they answer kubelet's probes during the wait.
        let phase = watch::Sender::new(AgentPhase::Waiting(String::new()));
        let tls_config = settings.tls_config();
        let tls = Tls::load(&tls_config)?;
        if let Some(port) = &settings.health_port {
            tasks.spawn(npu_agent_telemetry::health_port(
                port,
                tls_config.reload_interval,
                phase.subscribe(),
            )?);
        }
        let first_attempt = serve_http(settings.listen, &tls, &phase, &mut tasks);
        let Storage { store, restored, drop_in_lock } = Storage::wait_for(&settings, &phase).await;
        // The agent that we waited for may have held the port too.
        let address =
            first_attempt.or_else(|_| serve_http(settings.listen, &tls, &phase, &mut tasks));
        // If the setting has port 0, this replaces it with the real port.
        settings.listen =
            address.with_context(|| format!("cannot listen on {}", settings.listen))?;

        // The exporter has no store and no admin socket, so nobody can make it reset a chip.
        let has_store = store.is_some();
        let admin = has_store
            .then(|| admin::Server::bind(&settings.admin_socket, settings.node_name.clone()))
            .transpose()?;

        let (policy_config, mut metrics) = (settings.policy_config(), MetricChoice::of(&settings));
        let locations = [&policy_config.locations()[..], &metrics.locations].concat();
        let (watched_files, mut files) = WatchedFiles::new(locations, settings.timing());
        tasks.spawn(watched_files.run());
        files.changed().await?;
        let files_at_start = files.borrow().clone();
        metrics.read(&files_at_start);
        settings.metric_groups = metrics.rates();

        // Containers that an earlier agent stopped are started again even with the setting off.
        let recovers_containers = has_store
            && (settings.container_recovery != ContainerRecovery::Never
                || !restored.state.containers.is_empty());
        let sources = Sources::new(policy_config, restored.policy, files_at_start);
        let (engine_task, links) =
            Engine::new(settings.engine_config(), sources.policy(), restored.state, restored.clock);
        let Links { handle: engine, reader, state, resets, partition_commands, rates } = links;
        let edits = Edits { origin: settings.origin.clone() };
        tasks.spawn(edits.watch(files.clone(), engine.problems.clone()));
        tasks.spawn(metrics.watch(files.clone(), rates, engine.problems.clone()));
        let history = History::new(has_store.then(|| settings.state_dir.clone()), reader.clone());
        tasks.spawn(history.keep(engine.clone()));
        phase.send_replace(AgentPhase::Running(engine.clone(), reader.clone(), history.clone()));

        tasks.spawn(npu_agent_probe::supervise(
            settings.driver_config(),
            resets,
            partition_commands,
            engine.clone(),
            reader.clone(),
        ));
        tasks.spawn(npu_agent_probe::watch_fabric(
            settings.driver_config(),
            engine.clone(),
            reader.clone(),
        ));
        tasks.spawn(npu_agent_probe::watch_host(
            settings.driver_config(),
            engine.clone(),
            reader.clone(),
        ));
        if let Some(program) = settings.acceptance_test.clone() {
            let target = Target { host_root: settings.host_root.clone(), program };
            tasks.spawn(acceptance::run_tests(target, engine.clone(), reader.clone()));
        }
        if recovers_containers {
            tasks.spawn(recover_containers(
                settings.containers_config(),
                engine.clone(),
                reader.clone(),
            ));
        }
        tasks.spawn(engine_task.run());
        if let Some(store) = store {
            tasks.spawn(store.run(state, sources.good.subscribe(), engine.clone(), reader.clone()));
        }
        let (policy_documents, from_cluster) = mpsc::channel(QUEUED_POLICY_DOCUMENTS);
        let api = Api::new(&engine, &reader);
        tasks.spawn(npu_agent_cluster::run(
            settings.cluster_config(),
            api.clone(),
            engine.clone(),
            reader.clone(),
            policy_documents,
        ));
        tasks.spawn(sources.watch(files, from_cluster, engine.clone()));
        tasks.spawn(npu_agent_plugin::serve(
            settings.plugin_config(),
            api.clone(),
            engine.clone(),
            reader.clone(),
        ));
        if let Some(admin) = admin {
            let facts = AgentFacts::new(&settings, log);
            tasks.spawn(admin.serve(engine.clone(), reader.clone(), history, facts));
        }
        Ok(Self { reader, engine, api, tasks, has_store, _drop_in_lock: drop_in_lock })
    }

    /// Runs until `stop` ends. No task ends of its own accord, so one that does is a failure.
    pub async fn run_until(mut self, stop: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::select! {
            stopped = stop => stopped,
            Some(joined) = self.tasks.join_next() => match joined? {
                Ok(()) => Err(anyhow!("a task ended")),
                Err(error) => Err(error),
            },
        };
        info!("stopping");
        // A reset that is cut short can leave chips off the bus until the next agent rescans them.
        let no_reset = |snapshot: &Arc<Snapshot>| {
            snapshot.drivers.values().all(|driver| !driver.reset_in_flight)
        };
        let _ = timeout(RESET_LIMIT, self.reader.snapshot.wait_for(no_reset)).await;
        if self.has_store {
            let state = self.engine.stored_twice(FLUSH_LIMIT);
            let _ = tokio::join!(state, self.engine.announce_stop(FLUSH_LIMIT));
        }
        // Dropping the tasks kills the probe and removes our sockets.
        self.tasks.shutdown().await;
        outcome
    }
}

/// Starts the HTTP server, and returns the address that it got.
fn serve_http(
    mut address: SocketAddr,
    tls: &Option<Tls>,
    phase: &watch::Sender<AgentPhase>,
    tasks: &mut Tasks,
) -> io::Result<SocketAddr> {
    let listener = npu_agent_telemetry::bind(address)?;
    // The socket's own address would be `[::]` for `0.0.0.0`.
    address.set_port(listener.local_addr()?.port());
    info!(version = env!("CARGO_PKG_VERSION"), http = %address, "starting");
    tasks.spawn(npu_agent_telemetry::serve(listener, tls.clone(), phase.subscribe()));
    Ok(address)
}

struct Storage {
    /// `None` for the exporter, which keeps no state.
    store: Option<Store>,
    restored: Restored,
    /// Keeps an agent in drop-in mode from running beside this one.
    drop_in_lock: Option<File>,
}

impl Storage {
    /// Retries until no other agent holds the state. Meanwhile `phase` has the reason for the wait.
    async fn wait_for(settings: &Settings, phase: &watch::Sender<AgentPhase>) -> Self {
        let mut reported = String::new();
        loop {
            let why = match Self::open(settings) {
                Ok(storage) => return storage,
                Err(busy) => busy.to_string(),
            };
            if why == reported {
                sleep(LOCK_RETRY).await;
            } else {
                warn!(why, "another agent is running");
                phase.send_replace(AgentPhase::Waiting(why.clone()));
                reported = why;
            }
        }
    }

    fn open(settings: &Settings) -> Result<Self, StoreBusy> {
        if settings.program == Program::Exporter {
            let clock = Clock::new(Moment::default() - clock::uptime());
            let restored =
                Restored { state: Default::default(), policy: Default::default(), clock };
            return Ok(Self { store: None, restored, drop_in_lock: None });
        }
        // Only an agent that takes over the real chips from a drop-in may take its state.
        let drop_in_lock = if settings.registers() && settings.backend != BackendChoice::Mock {
            handover::inherit(&settings.drop_in_dir(), &settings.state_dir)?
        } else {
            None
        };
        let (store, restored) = Store::open(&settings.state_dir, &settings.host_root)?;
        if drop_in_lock.is_some() {
            npu_agent_history::inherit(&settings.drop_in_dir(), &settings.state_dir);
        }
        Ok(Self { store: Some(store), restored, drop_in_lock })
    }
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
