//! What each of the vendor's flags means here.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use Meaning::{NoEffect, Sets, Unsupported};
use npu_agent_model::{Program, Value};

use super::go_flags::Kind::{self, Number, Switch, Text};
use crate::config::{LogLevel, Overrides, RuntimeSockets, VendorFlags};

/// What the flags ask for.
#[derive(Default)]
pub struct Requested {
    pub settings: Overrides,
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
    pub vendor_flags: VendorFlags,
    /// The vendor's plugin overwrites this flag with what it detects, so it decides nothing.
    pub ascend_docker: Option<bool>,
    pub endpoint: Option<RuntimeSockets>,
    pub containerd: Option<RuntimeSockets>,
    pub health: bool,
    pub health_address: Option<SocketAddr>,
    pub health_cert: Option<PathBuf>,
    pub health_key: Option<PathBuf>,
}

pub enum Meaning {
    /// The function's error is a message for the user, as that of [`Value::parse`] is.
    Sets(fn(&mut Requested, &str) -> Result<(), String>),
    /// Accepted with a warning that gives this reason.
    NoEffect(&'static str),
    /// Any value but `off` asks for a feature that we lack.
    Unsupported { off: &'static str, feature: &'static str },
}

pub struct Flag {
    pub name: &'static str,
    pub kind: Kind,
    pub meaning: Meaning,
}

const fn flag(name: &'static str, kind: Kind, meaning: Meaning) -> Flag {
    Flag { name, kind, meaning }
}

const LOGS: Meaning = NoEffect("logs go to standard error");
const PODS: Meaning = NoEffect("pods are watched through the API server");
const LIMITS: Meaning = NoEffect("the server has limits of its own");
const PROFILING: Meaning = NoEffect("bandwidth is measured over a fixed time");

const BOTH: &[Flag] = &[
    flag("logLevel", Number, Sets(log_level)),
    flag("enable-healthz", Switch, Sets(|requested, text| parse_into(&mut requested.health, text))),
    flag("healthz-address", Text, Sets(health_address)),
    flag(
        "tls-cert-file",
        Text,
        Sets(|requested, text| parse_into(&mut requested.health_cert, text)),
    ),
    flag(
        "tls-private-key-file",
        Text,
        Sets(|requested, text| parse_into(&mut requested.health_key, text)),
    ),
    flag("logFile", Text, LOGS),
    flag("maxAge", Number, LOGS),
    flag("maxBackups", Number, LOGS),
    flag("deviceResetTimeout", Number, NoEffect("a late chip is served whenever it appears")),
];

const DEVICE_PLUGIN: &[Flag] = &[
    flag("volcanoType", Switch, Sets(|requested, text| set(&mut requested.settings.volcano, text))),
    flag(
        "autoStowing",
        Switch,
        Sets(|requested, text| set(&mut requested.settings.auto_stowing, text)),
    ),
    flag("hotReset", Number, Sets(hot_reset)),
    flag(
        "useAscendDocker",
        Switch,
        Sets(|requested, text| set(&mut requested.ascend_docker, text)),
    ),
    flag("presetVirtualDevice", Switch, Sets(preset_virtual_device)),
    flag(
        "shareDevCount",
        Number,
        Sets(|requested, text| set(&mut requested.settings.share_count, text)),
    ),
    flag(
        "softShareDevConfigDir",
        Text,
        Sets(|requested, text| set(&mut requested.settings.soft_share_dir, text)),
    ),
    flag(
        "use310PMixedInsert",
        Switch,
        Sets(|requested, text| set(&mut requested.settings.mixed_insert, text)),
    ),
    flag(
        "useSingleDieMode",
        Switch,
        Sets(|requested, text| set(&mut requested.settings.single_die, text)),
    ),
    flag("enableSlowNode", Switch, Unsupported { off: "false", feature: "slow-node detection" }),
    flag("fdFlag", Switch, Unsupported { off: "false", feature: "FusionDirector" }),
    flag("edgeLogFile", Text, LOGS),
    flag("listWatchPeriod", Number, NoEffect("chips are checked at every poll-interval")),
    flag("linkdownTimeout", Number, Sets(link_down_timeout)),
    flag("thirdPartyScanDelay", Number, NoEffect("a chip is noticed whenever it comes back")),
    flag("getPodFromKubelet", Switch, PODS),
    flag("dealWatchHandler", Switch, PODS),
    flag("checkCachedPods", Switch, PODS),
    flag("cacheExpirePeriod", Number, PODS),
    flag("mode", Text, NoEffect("the kind of chip is detected")),
    flag(
        "useLargeModel",
        Switch,
        Unsupported { off: "false", feature: "the LargeModel fault levels" },
    ),
];

const EXPORTER: &[Flag] = &[
    flag("ip", Text, Sets(ip)),
    flag("port", Number, Sets(port)),
    flag("updateTime", Number, Sets(update_time)),
    flag(
        "platform",
        Text,
        Unsupported { off: "Prometheus", feature: "Telegraf or any other platform" },
    ),
    flag("textMetricsFilePath", Text, Unsupported { off: "", feature: "metrics from text files" }),
    flag(
        "enableLegacyMetrics",
        Switch,
        Unsupported { off: "false", feature: "legacy Atlas 350 names" },
    ),
    flag("containerMode", Text, NoEffect("each mounted socket is tried, whatever the runtime")),
    flag("containerd", Text, Sets(|requested, text| parse_into(&mut requested.containerd, text))),
    flag("endpoint", Text, Sets(|requested, text| parse_into(&mut requested.endpoint, text))),
    flag("concurrency", Number, LIMITS),
    flag("limitIPReq", Text, LIMITS),
    flag("limitIPConn", Number, LIMITS),
    flag("limitTotalConn", Number, LIMITS),
    flag("cacheSize", Number, LIMITS),
    flag("profilingTime", Number, PROFILING),
    flag("hccsBWProfilingTime", Number, PROFILING),
    flag("poll_interval", Text, NoEffect("it is for Telegraf")),
];

/// The flags of one of the vendor's programs, in the order in which they are applied.
pub fn flags(program: Program) -> impl Iterator<Item = &'static Flag> {
    let own = if program == Program::Exporter { EXPORTER } else { DEVICE_PLUGIN };
    own.iter().chain(BOTH)
}

fn set<T: Value>(setting: &mut Option<T>, text: &str) -> Result<(), String> {
    *setting = Some(T::parse(text)?);
    Ok(())
}

fn parse_into<T: Value>(field: &mut T, text: &str) -> Result<(), String> {
    *field = T::parse(text)?;
    Ok(())
}

fn log_level(requested: &mut Requested, text: &str) -> Result<(), String> {
    requested.settings.log_level = Some(match text {
        "-1" => LogLevel::Debug,
        "0" => LogLevel::Info,
        "1" => LogLevel::Warn,
        "2" | "3" => LogLevel::Error,
        _ => return Err("the level is not from -1 to 3".to_owned()),
    });
    Ok(())
}

fn hot_reset(requested: &mut Requested, text: &str) -> Result<(), String> {
    requested.settings.hot_reset = Some(match text {
        "-1" => false,
        "0" | "2" => true,
        "1" => return Err("npu-agent lacks resets under a running job; 2 waits for it".to_owned()),
        _ => return Err("the mode is not -1, 0 or 2".to_owned()),
    });
    Ok(())
}

fn preset_virtual_device(requested: &mut Requested, text: &str) -> Result<(), String> {
    requested.settings.dynamic_vnpu = Some(!bool::parse(text)?);
    Ok(())
}

fn link_down_timeout(requested: &mut Requested, text: &str) -> Result<(), String> {
    let seconds = text.parse().ok().filter(|seconds| (1..=30).contains(seconds));
    let seconds = seconds.ok_or("that is not 1 to 30 seconds")?;
    requested.vendor_flags.link_down_timeout = Some(Duration::from_secs(seconds));
    Ok(())
}

fn ip(requested: &mut Requested, text: &str) -> Result<(), String> {
    requested.ip = Some(text.parse().map_err(|_| "that is not an IP address")?);
    Ok(())
}

fn port(requested: &mut Requested, text: &str) -> Result<(), String> {
    requested.port = Some(parse_port(text)?);
    Ok(())
}

fn parse_port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| "that is not a port".to_owned())
}

/// A bare port means every address.
fn health_address(requested: &mut Requested, text: &str) -> Result<(), String> {
    requested.health_address = Some(match text.parse() {
        Ok(address) => address,
        Err(_) => (Ipv6Addr::UNSPECIFIED, parse_port(text)?).into(),
    });
    Ok(())
}

fn update_time(requested: &mut Requested, text: &str) -> Result<(), String> {
    let seconds =
        text.parse().ok().filter(|seconds| *seconds <= 60).ok_or("that is not 0 to 60 seconds")?;
    requested.vendor_flags.update_time = (seconds > 0).then(|| Duration::from_secs(seconds));
    Ok(())
}
