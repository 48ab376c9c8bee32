//! The agent's settings in one of the vendor's pods.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use npu_agent_api::runtime::usual_sockets;
use npu_agent_model::{EvictPods, Program, Rate, Rates, ResetWhenBusy};
use npu_agent_telemetry::HealthPort;

use super::table::Requested;
use crate::config::{Origin, Overrides, RuntimeSockets, Settings, SettingsFile, ShareCount};

const HEALTH_PORT: u16 = 11251;
const METRICS_PORT: u16 = 8082;

/// The `NPU_AGENT_*` variables, which clap reads when it parses an empty command line.
#[derive(Parser)]
struct Environment {
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten)]
    variables: Overrides,
}

/// The vendor's flags beat our variables, which beat our file, which beats the drop-in's defaults.
/// Eviction is always off. The second value says whether it was asked for.
pub fn resolve(program: Program, requested: Requested) -> Result<(Settings, bool)> {
    let Environment { file, variables } = Environment::try_parse_from(["npu-agent"])?;
    let mut flags = requested.settings.or(variables);
    let from_file = file.load()?;
    let given = flags.clone().or(from_file.clone());
    let given_listen = given.listen;
    let as_given = Settings::resolve(given, Overrides::default())?;
    let mut defaults = drop_in_defaults(&as_given);
    flags.evict_pods = Some(EvictPods::Off);
    flags.reset_when_busy = Some(ResetWhenBusy::Wait);
    if program == Program::Exporter {
        let ip = requested.ip.or(given_listen.map(|address| address.ip()));
        let port = requested.port.or(given_listen.map(|address| address.port()));
        let address = SocketAddr::new(ip.context("-ip is required")?, port.unwrap_or(METRICS_PORT));
        flags = forced_on_exporter(address).or(flags);
        // The vendor's pod has the runtime's sockets, and not kubelet's.
        let usual = RuntimeSockets(usual_sockets().collect());
        if requested.endpoint.is_some() || requested.containerd.is_some() {
            let sockets = [requested.endpoint, requested.containerd];
            let paths = sockets.into_iter().flat_map(|given| given.unwrap_or(usual.clone()).0);
            flags.runtime_sockets = Some(RuntimeSockets(paths.collect()));
        }
        defaults.runtime_sockets = Some(usual);
    }
    let origin = Origin { file, flags, from_file, defaults };
    let mut settings =
        Settings { program, vendor_flags: requested.vendor_flags, ..origin.resolve()? };
    if program == Program::Exporter {
        settings.node_name = None;
    } else if given_listen.is_none() {
        // Nobody can scrape the metrics, and the exporter's pod takes the same readings.
        settings.metric_groups = settings.metric_groups.or(Rates::from_fn(|_| Rate::Off));
    }
    ensure!(
        requested.health_cert.is_some() == requested.health_key.is_some(),
        "-tls-cert-file and -tls-private-key-file need each other"
    );
    settings.health_port = requested.health.then(|| HealthPort {
        address: requested.health_address.unwrap_or((Ipv6Addr::UNSPECIFIED, HEALTH_PORT).into()),
        cert_file: requested.health_cert,
        key_file: requested.health_key,
    });
    Ok((settings, as_given.recovery().needs_permit()))
}

fn drop_in_defaults(settings: &Settings) -> Overrides {
    Overrides {
        // The vendor's plugin leaves these mounts to the workload or the runtime, and its pod
        // cannot see the host's files.
        driver_mounts: Some(false),
        admin_socket: Some(settings.drop_in_socket()),
        state_dir: Some(settings.drop_in_dir()),
        policy_dir: Some("/usr/local".into()),
        // The vendor's plugin opens no port for metrics.
        listen: Some((Ipv4Addr::LOCALHOST, 0).into()),
        ..Overrides::default()
    }
}

/// The exporter only reads. Giving out chips and changing the driver's modes is the plugin's job.
fn forced_on_exporter(listen: SocketAddr) -> Overrides {
    Overrides {
        listen: Some(listen),
        hot_reset: Some(false),
        volcano: Some(false),
        dra: Some(false),
        dynamic_vnpu: Some(false),
        share_count: Some(ShareCount(1)),
        soft_share_dir: Some(None),
        single_die: Some(None),
        ..Overrides::default()
    }
}
