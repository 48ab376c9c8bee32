//! What each of the vendor's flags means here.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use tracing::Level;

use super::go_flags::Kind::{self, Number, Switch, Text};
use crate::config::{Inject, Overrides, Program, Value};
use Meaning::{Lacking, Nothing, Sets};

/// What the flags ask for.
#[derive(Default)]
pub struct Asked {
    pub settings: Overrides,
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
    pub update_time: Option<Duration>,
    pub health: bool,
    pub health_address: Option<SocketAddr>,
    pub health_cert: Option<PathBuf>,
    pub health_key: Option<PathBuf>,
}

pub enum Meaning {
    Sets(fn(&mut Asked, &str) -> Result<(), String>),
    /// Accepted with a warning that gives this reason.
    Nothing(&'static str),
    /// Any value but `off` asks for a feature that we lack.
    Lacking {
        off: &'static str,
        feature: &'static str,
    },
}

pub type Flag = (&'static str, Kind, Meaning);

const LOGS: Meaning = Nothing("logs go to standard error");
const PODS: Meaning = Nothing("pods are watched through the API server");
const RUNTIME: Meaning = Nothing("pods come from kubelet's pod-resources socket, if it is mounted");
const LIMITS: Meaning = Nothing("the server has limits of its own");
const PROFILING: Meaning = Nothing("bandwidth is measured over a fixed time");

const BOTH: &[Flag] = &[
    ("logLevel", Number, Sets(log_level)),
    ("enable-healthz", Switch, Sets(|to, text| bool::parse(text).map(|on| to.health = on))),
    ("healthz-address", Text, Sets(health_address)),
    ("tls-cert-file", Text, Sets(|to, text| Value::parse(text).map(|it| to.health_cert = it))),
    (
        "tls-private-key-file",
        Text,
        Sets(|to, text| Value::parse(text).map(|it| to.health_key = it)),
    ),
    ("logFile", Text, LOGS),
    ("maxAge", Number, LOGS),
    ("maxBackups", Number, LOGS),
    ("deviceResetTimeout", Number, Nothing("a late chip is served whenever it appears")),
];

const DEVICE_PLUGIN: &[Flag] = &[
    ("volcanoType", Switch, Sets(|to, text| set(&mut to.settings.volcano, text))),
    ("autoStowing", Switch, Sets(|to, text| set(&mut to.settings.auto_stowing, text))),
    ("hotReset", Number, Sets(hot_reset)),
    ("useAscendDocker", Switch, Sets(ascend_docker)),
    ("presetVirtualDevice", Switch, Sets(preset_virtual_device)),
    ("shareDevCount", Number, Sets(|to, text| set(&mut to.settings.share_count, text))),
    ("softShareDevConfigDir", Text, Sets(|to, text| set(&mut to.settings.soft_share_dir, text))),
    ("use310PMixedInsert", Switch, Sets(mixed_insert)),
    ("useSingleDieMode", Switch, Sets(|to, text| set(&mut to.settings.single_die, text))),
    ("enableSlowNode", Switch, Lacking { off: "false", feature: "slow-node detection" }),
    ("fdFlag", Switch, Lacking { off: "false", feature: "FusionDirector" }),
    ("edgeLogFile", Text, LOGS),
    ("listWatchPeriod", Number, Nothing("chips are checked at every poll-interval")),
    ("linkdownTimeout", Number, Nothing("the fault policy times a link that is down")),
    ("thirdPartyScanDelay", Number, Nothing("a chip is noticed whenever it comes back")),
    ("getPodFromKubelet", Switch, PODS),
    ("dealWatchHandler", Switch, PODS),
    ("checkCachedPods", Switch, PODS),
];

const EXPORTER: &[Flag] = &[
    ("ip", Text, Sets(ip)),
    ("port", Number, Sets(|to, text| port(text).map(|it| to.port = Some(it)))),
    ("updateTime", Number, Sets(update_time)),
    ("platform", Text, Lacking { off: "Prometheus", feature: "Telegraf or any other platform" }),
    ("textMetricsFilePath", Text, Lacking { off: "", feature: "metrics from text files" }),
    ("enableLegacyMetrics", Switch, Lacking { off: "false", feature: "legacy Atlas 350 names" }),
    ("containerMode", Text, RUNTIME),
    ("containerd", Text, RUNTIME),
    ("endpoint", Text, RUNTIME),
    ("concurrency", Number, LIMITS),
    ("limitIPReq", Text, LIMITS),
    ("limitIPConn", Number, LIMITS),
    ("limitTotalConn", Number, LIMITS),
    ("cacheSize", Number, LIMITS),
    ("profilingTime", Number, PROFILING),
    ("hccsBWProfilingTime", Number, PROFILING),
    ("poll_interval", Text, Nothing("it is for Telegraf")),
];

pub fn flags(program: Program) -> impl Iterator<Item = &'static Flag> {
    (if program == Program::Exporter { EXPORTER } else { DEVICE_PLUGIN }).iter().chain(BOTH)
}

fn set<T: Value>(setting: &mut Option<T>, text: &str) -> Result<(), String> {
    T::parse(text).map(|value| *setting = Some(value))
}

fn log_level(to: &mut Asked, text: &str) -> Result<(), String> {
    to.settings.log_level = Some(match text {
        "-1" => Level::DEBUG,
        "0" => Level::INFO,
        "1" => Level::WARN,
        "2" | "3" => Level::ERROR,
        _ => return Err("the level is not from -1 to 3".to_owned()),
    });
    Ok(())
}

fn hot_reset(to: &mut Asked, text: &str) -> Result<(), String> {
    to.settings.hot_reset = Some(match text {
        "-1" => false,
        "0" | "2" => true,
        "1" => return Err("npu-agent lacks resets under a running job; 2 waits for it".to_owned()),
        _ => return Err("the mode is not -1, 0 or 2".to_owned()),
    });
    Ok(())
}

fn ascend_docker(to: &mut Asked, text: &str) -> Result<(), String> {
    to.settings.inject = Some(if bool::parse(text)? { Inject::Runtime } else { Inject::Devices });
    Ok(())
}

fn preset_virtual_device(to: &mut Asked, text: &str) -> Result<(), String> {
    bool::parse(text).map(|preset| to.settings.dynamic_vnpu = Some(!preset))
}

/// As in the vendor's plugin, it overrides `-useAscendDocker`, whose row comes before it.
fn mixed_insert(to: &mut Asked, text: &str) -> Result<(), String> {
    let mixed = bool::parse(text)?;
    to.settings.inject.take_if(|_| mixed);
    to.settings.mixed_insert = Some(mixed);
    Ok(())
}

fn ip(to: &mut Asked, text: &str) -> Result<(), String> {
    to.ip = Some(text.parse().map_err(|_| "that is not an IP address")?);
    Ok(())
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| "that is not a port".to_owned())
}

fn health_address(to: &mut Asked, text: &str) -> Result<(), String> {
    let everywhere = |_| port(text).map(|port| (Ipv6Addr::UNSPECIFIED, port).into());
    to.health_address = Some(text.parse().or_else(everywhere)?);
    Ok(())
}

fn update_time(to: &mut Asked, text: &str) -> Result<(), String> {
    let seconds = text.parse().ok().filter(|it| *it <= 60).ok_or("that is not 0 to 60 seconds")?;
    to.update_time = (seconds > 0).then(|| Duration::from_secs(seconds));
    Ok(())
}
