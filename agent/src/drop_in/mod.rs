//! Stands in for the vendor's `device-plugin` or `npu-exporter`, when started under that name.

#[cfg(test)]
mod fuzz;
mod go_flags;
mod table;

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Parser;
use go_flags::Kind;
use table::{Asked, Meaning};

use crate::config::{
    HealthPort, Overrides, Program, Settings, SettingsFile, ShareCount, metric_groups,
};
use npu_agent_model::{MetricGroup, Rate, Rates};

const HEALTH_PORT: u16 = 11251;
const METRICS_PORT: u16 = 8082;

pub enum Plan {
    Print(String),
    /// The warnings wait for the log, which needs the settings.
    Run {
        settings: Box<Settings>,
        warnings: Vec<String>,
    },
}

/// Our own variables, which lie beneath the vendor's flags.
#[derive(Parser)]
struct Environment {
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten)]
    variables: Overrides,
}

pub fn program(started_as: &OsStr) -> Option<Program> {
    match Path::new(started_as).file_name()?.to_str()? {
        "device-plugin" => Some(Program::DevicePlugin),
        "npu-exporter" => Some(Program::Exporter),
        _ => None,
    }
}

pub fn plan(program: Program, words: &[String]) -> Result<Plan> {
    let parsed = go_flags::parse(words, |name| match name {
        "h" | "help" | "version" => Some(Kind::Switch),
        _ => table::flags(program).find(|flag| flag.0 == name).map(|flag| flag.1),
    });
    let go_flags::Parsed { values, unread } = parsed.map_err(anyhow::Error::msg)?;
    if values.contains_key("h") || values.contains_key("help") {
        return Ok(Plan::Print(help(program)));
    }
    if values.get("version").is_some_and(|on| on == "true") {
        let name = if program == Program::Exporter { "NPU-exporter" } else { "device-plugin" };
        let version = env!("CARGO_PKG_VERSION");
        return Ok(Plan::Print(format!("{name} version: npu-agent {version}\n")));
    }
    let (mut asked, mut warnings) = (Asked::default(), Vec::new());
    if !unread.is_empty() {
        ensure!(unread != words, "this name takes only flags; commands follow `npu-agent`");
        warnings.push(format!("{unread:?} is not read: flags end at the first word that is none"));
    }
    for (name, _, meaning) in table::flags(program) {
        let Some(value) = values.get(*name) else { continue };
        match meaning {
            Meaning::Sets(set) => {
                set(&mut asked, value).map_err(|why| anyhow!("-{name}={value:?}: {why}"))?;
            }
            Meaning::Nothing(why) => warnings.push(format!("-{name} has no effect: {why}")),
            Meaning::Lacking { off, .. } if value == off => {}
            Meaning::Lacking { feature, .. } => {
                bail!("-{name}={value:?} asks for {feature}, which npu-agent does not support")
            }
        }
    }
    let settings = settings(program, asked)?;
    if program == Program::DevicePlugin && settings.node_name.is_none() {
        warnings.push("NODE_NAME is not set, so the API server is not used".to_owned());
    }
    Ok(Plan::Run { settings: Box::new(settings), warnings })
}

fn settings(program: Program, asked: Asked) -> Result<Settings> {
    let Environment { file, variables } = Environment::try_parse_from(["npu-agent"])?;
    let mut given = asked.settings.or(variables).or(file.load()?);
    let resolved = Settings::resolve(given.clone(), Overrides::default())?;
    let listen = given.listen;
    given = given.or(Overrides {
        // The vendor's plugin leaves these to the workload or the runtime, and cannot see the host.
        driver_mounts: Some(false),
        admin_socket: Some(resolved.drop_in_socket()),
        state_dir: Some(resolved.drop_in_dir()),
        policy_dir: Some("/usr/local".into()),
        // Nor does it open a port for metrics.
        listen: Some((Ipv4Addr::LOCALHOST, 0).into()),
        ..Overrides::default()
    });
    if program == Program::Exporter {
        let Some(ip) = asked.ip.or(listen.map(|it| it.ip())) else { bail!("-ip is required") };
        let port = asked.port.or(listen.map(|it| it.port())).unwrap_or(METRICS_PORT);
        given.listen = Some(SocketAddr::new(ip, port));
        (given.hot_reset, given.volcano) = (Some(false), Some(false));
        // These would change the driver, which is the plugin's to do.
        (given.dra, given.dynamic_vnpu) = (Some(false), Some(false));
        (given.share_count, given.soft_share_dir) = (Some(ShareCount(1)), Some(None));
        given.single_die = Some(None);
    }
    let mut settings = Settings { program, ..file.beneath(given)? };
    if program == Program::Exporter {
        settings.node_name = None;
    } else if listen.is_none() {
        // Nobody can scrape them, and the exporter beside us reads the same links.
        settings.metric_groups = settings.metric_groups.or(every_group(|_| Rate::Off));
    }
    if let Some(interval) = asked.update_time {
        let file = metric_groups::from_file(&settings).unwrap_or(Rates::USUAL);
        let chosen = settings.metric_groups.or(file);
        settings.metric_groups = every_group(|group| match chosen.of(group) {
            Rate::Off => Rate::Off,
            _ => Rate::Every(interval),
        });
    }
    ensure!(
        asked.health_cert.is_some() == asked.health_key.is_some(),
        "-tls-cert-file and -tls-private-key-file need each other"
    );
    settings.health_port = asked.health.then(|| HealthPort {
        address: asked.health_address.unwrap_or((Ipv6Addr::UNSPECIFIED, HEALTH_PORT).into()),
        cert_file: asked.health_cert,
        key_file: asked.health_key,
    });
    Ok(settings)
}

fn every_group(rate: impl Fn(MetricGroup) -> Rate) -> Rates {
    let mut rates = Rates::USUAL;
    for (_, group) in MetricGroup::named() {
        rates.set(group, rate(group));
    }
    rates
}

fn help(program: Program) -> String {
    let rows = table::flags(program).map(|(name, _, meaning)| match meaning {
        Meaning::Sets(_) => format!("  -{name}\n"),
        Meaning::Nothing(why) => format!("  -{name:22} no effect: {why}\n"),
        Meaning::Lacking { off, feature } => {
            format!("  -{name:22} only {off:?}: no support for {feature}\n")
        }
    });
    let heading = "npu-agent, in place of the vendor's program. NPU_AGENT_* variables apply too.\n";
    [heading.to_owned(), "  -version\n".to_owned()].into_iter().chain(rows).collect()
}
