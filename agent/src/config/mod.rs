//! Settings: a flag beats an `NPU_AGENT_*` variable, which beats the file.

mod value;

use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use value::{Value, from_yaml, one_of};

use crate::core::Timing;

const DEFAULT_FILE: &str = "/etc/npu-agent/config.yaml";
const MAX_FILE_BYTES: u64 = 1 << 20;

macro_rules! choices {
    ($($type:ident { $($variant:ident = $name:literal),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        pub enum $type { $($variant),* }

        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                one_of(text, &[$(($name, Self::$variant)),*])
            }
        }
    )*};
}

choices! {
    BackendChoice { Auto = "auto", Ascend = "ascend", Mock = "mock" }
    Inject { Auto = "auto", Devices = "devices", Runtime = "runtime" }
    LogFormat { Text = "text", Json = "json" }
}

/// Declares each setting once: as a flag, a variable, a key of the file and a resolved field.
macro_rules! settings {
    ($($name:ident: $type:ty = $default:literal, $env:literal, $help:literal;)*) => {
        /// The settings that one source gives.
        #[derive(Clone, Debug, Default, clap::Args, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        pub struct Overrides {$(
            #[arg(
                long,
                env = concat!("NPU_AGENT_", $env),
                hide_env_values = true,
                value_name = "VALUE",
                value_parser = <$type>::parse,
                num_args = usize::from(!<$type>::SWITCH)..=1,
                default_missing_value = "true",
                help = match $default { "" => $help, _ => concat!($help, " [default: ", $default, "]") },
            )]
            #[serde(deserialize_with = "from_yaml")]
            pub $name: Option<$type>,
        )*}

        #[derive(Clone, Debug)]
        pub struct Settings { $(pub $name: $type,)* }

        impl Settings {
            fn merge(first: Overrides, second: Overrides) -> Result<Self, String> {
                Ok(Self {$(
                    $name: first.$name.or(second.$name).map_or_else(|| <$type>::parse($default), Ok)?,
                )*})
            }
        }
    };
}

settings! {
    backend: BackendChoice = "auto", "BACKEND",
        "Where chips come from: auto, ascend or mock. The mock is never chosen automatically";
    inject: Inject = "auto", "INJECT",
        "How a container gets its chips: auto, devices, or runtime for Ascend Docker Runtime";
    driver_mounts: bool = "true", "DRIVER_MOUNTS",
        "Mount the host's driver files into containers that get chips";
    host_root: PathBuf = "/", "HOST_ROOT",
        "Where the host's file system is mounted";
    driver_library: Option<PathBuf> = "", "DRIVER_LIBRARY",
        "The libdcmi.so to load, in place of searching its usual paths";
    allow_unprivileged: bool = "false", "ALLOW_UNPRIVILEGED",
        "Open the driver without CAP_SYS_ADMIN. In a container that locks workloads out of the chips";
    mock_dir: PathBuf = "npu-mock", "MOCK_DIR",
        "The folder of the simulated machine";
    device_plugin_dir: PathBuf = "/var/lib/kubelet/device-plugins", "DEVICE_PLUGIN_DIR",
        "Kubelet's folder for device plugin sockets";
    pod_resources_socket: PathBuf = "/var/lib/kubelet/pod-resources/kubelet.sock", "POD_RESOURCES_SOCKET",
        "Kubelet's pod-resources socket";
    admin_socket: PathBuf = "/run/npu-agent/admin.sock", "ADMIN_SOCKET",
        "The socket through which commands such as `status` reach the agent";
    listen: SocketAddr = "0.0.0.0:8082", "LISTEN",
        "The address of /metrics, /healthz and /readyz";
    poll_interval: Duration = "1s", "POLL_INTERVAL",
        "How often each chip is asked for its health";
    answer_timeout: Duration = "10s", "ANSWER_TIMEOUT",
        "How long a chip may give no answer before it is withheld";
    recovery_delay: Duration = "5s", "RECOVERY_DELAY",
        "How long a chip must be well before it is offered again";
    log_format: LogFormat = "text", "LOG_FORMAT",
        "text or json";
    log_level: tracing::Level = "info", "LOG_LEVEL",
        "error, warn, info or debug";
}

/// The `--config` flag.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct SettingsFile {
    /// A YAML file whose keys are the flags of `run` [default: /etc/npu-agent/config.yaml]
    #[arg(long, env = "NPU_AGENT_CONFIG", hide_env_values = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl SettingsFile {
    /// The settings that result from laying `flags` over this file.
    pub fn beneath(&self, flags: Overrides) -> Result<Settings> {
        let path = self.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.config.is_none() => {
                Ok(Overrides::default())
            }
            opened => opened.map_err(Into::into).and_then(read),
        };
        Settings::resolve(flags, file.with_context(|| format!("settings in {}", path.display()))?)
    }
}

fn read(file: File) -> Result<Overrides> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "the file is over 1 MiB");
    let parsed: Result<Option<Overrides>, _> = serde_saphyr::from_reader(bytes.as_slice());
    Ok(parsed.map_err(|error| anyhow!("{}", error.without_snippet()))?.unwrap_or_default())
}

impl Settings {
    pub fn resolve(flags: Overrides, file: Overrides) -> Result<Self> {
        let settings = Self::merge(flags, file).map_err(anyhow::Error::msg)?;
        ensure!(
            settings.answer_timeout >= settings.poll_interval * 2,
            "answer-timeout must be at least twice poll-interval, or healthy chips would time out"
        );
        Ok(settings)
    }

    pub fn timing(&self) -> Timing {
        Timing {
            poll_interval: self.poll_interval,
            answer_timeout: self.answer_timeout,
            recovery_delay: self.recovery_delay,
        }
    }
}
