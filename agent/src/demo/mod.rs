//! The real agent between a simulated server and a simulated cluster.

mod cluster;
mod screen;
mod story;

use std::fs::File;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use npu_agent_model::{EvictPods, parse_duration};
use npu_hal_mock::{CATALOGUE, Machine};
use npu_kubelet::simulator::Kubelet;
use tokio::sync::mpsc;

use crate::agent::{self, Agent};
use crate::config::{BackendChoice, Inject, Overrides, Settings};
use crate::logging;

const MACHINE: &str = "atlas-800t-a2";
/// Stands in for the waits that take up to a minute by default.
const SHORT_WAIT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// Stop after this long, such as 20s, rather than at Ctrl-C.
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// The address of the page and /metrics; port 0 takes any free one.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
}

pub async fn run(options: Options) -> Result<()> {
    let interrupted = agent::termination()?;
    let dir = tempfile::Builder::new().prefix("npu-demo-").tempdir()?;
    let path = |name: &str| dir.path().join(name);
    let (_, yaml) = CATALOGUE.iter().find(|(name, _)| *name == MACHINE).context(MACHINE)?;
    let machine = Machine::create(&path("machine"), yaml)?;
    machine.update(|state| state.boot_time = SHORT_WAIT)?;
    let flags = Overrides {
        evict_pods: Some(EvictPods::On),
        evict_delay: Some(SHORT_WAIT * 2),
        hot_reset: Some(true),
        reset_idle: Some(SHORT_WAIT),
        recovery_delay: Some(SHORT_WAIT),
        boot_grace: Some(SHORT_WAIT),
        poll_interval: Some(SHORT_WAIT / 10),
        acceptance_test: Some(Some("/bin/true".into())),
        backend: Some(BackendChoice::Mock),
        inject: Some(Inject::Devices),
        mock_dir: Some(machine.dir().into()),
        device_plugin_dir: Some(path("plugins")),
        pod_resources_socket: Some(path("pods.sock")),
        admin_socket: Some(path("admin.sock")),
        state_dir: Some(path("state")),
        policy_dir: Some(path("policy")),
        listen: Some(options.listen),
        ..Overrides::default()
    };
    let settings = Settings::resolve(flags, Overrides::default())?;
    let log = logging::start(&settings, File::create(path("agent.log"))?);
    let mut kubelet = Kubelet::new(&settings.device_plugin_dir, &settings.pod_resources_socket);
    kubelet.start()?;
    let agent = Agent::start(settings, log).await?;

    let program = std::env::args().next().unwrap_or_else(|| "npu-agent".to_owned());
    let footer = format!(
        "Page:     http://{http}/\n\
         Metrics:  curl http://{http}/metrics\n\
         Try:      {program} mock --dir {machine} raise 0 80E18402\n\
         Then:     {program} mock --dir {machine} mend\n\
         Status:   {program} status --admin-socket {}\n\
         Log:      {}\n",
        path("admin.sock").display(),
        path("agent.log").display(),
        http = agent.reader.http_address,
        machine = machine.dir().display(),
    );
    let (line_sender, lines) = mpsc::unbounded_channel();
    let cluster = cluster::Cluster {
        machine: &machine,
        kubelet: &kubelet,
        narrator: &screen::Narrator(line_sender),
        engine: agent.engine.clone(),
        reader: agent.reader.clone(),
        api: agent.api.clone(),
        running: Default::default(),
        pods_created: Default::default(),
    };
    let screen = screen::Screen::new(&machine.spec().description, footer);
    let show = screen.show(agent.reader.clone(), lines);
    let stop = async {
        tokio::select! {
            outcome = story::play(&cluster) => outcome,
            outcome = show => outcome,
            outcome = interrupted => outcome,
            () = tokio::time::sleep(options.duration.unwrap_or(Duration::MAX)) => Ok(()),
        }
    };
    agent.run_until(stop).await
}
