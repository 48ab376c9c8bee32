//! Stands in for the vendor's `device-plugin` or `npu-exporter`, when started under that name.

#[cfg(test)]
mod fuzz;
mod go_flags;
mod renamed_devices;
mod role;
mod settings;
mod share_count;
mod table;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use go_flags::Kind;
use npu_agent_model::Program;
use table::{Flag, Meaning, Requested};

use crate::config::Settings;

/// The vendor's roles allow neither evictions nor the Leases that limit them.
pub const NO_EVICTION: &str =
    "evict-pods and reset-when-busy have no effect under the vendor's role: no pod is evicted";

/// What one of the vendor's command lines asks for.
pub enum Plan {
    Print(String),
    /// The caller logs the warnings, once it has set up the log from the settings.
    Run {
        settings: Box<Settings>,
        warnings: Vec<String>,
    },
}

/// The vendor's program that has this name, if any.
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
        _ => table::flags(program).find(|flag| flag.name == name).map(|flag| flag.kind),
    });
    let go_flags::Parsed { values, unread } = parsed?;
    if values.contains_key("h") || values.contains_key("help") {
        return Ok(Plan::Print(help(program)));
    }
    if values.get("version").is_some_and(|on| on == "true") {
        let name = if program == Program::Exporter { "NPU-exporter" } else { "device-plugin" };
        let version = env!("CARGO_PKG_VERSION");
        return Ok(Plan::Print(format!("{name} version: npu-agent {version}\n")));
    }
    let mut requested = Requested::default();
    let mut warnings = Vec::new();
    if !unread.is_empty() {
        ensure!(unread != words, "this name takes only flags; commands follow `npu-agent`");
        warnings.push(format!("{unread:?} is not read: flags end at the first word that is none"));
    }
    for Flag { name, meaning, .. } in table::flags(program) {
        let Some(value) = values.get(*name) else { continue };
        match meaning {
            Meaning::Sets(set) => {
                set(&mut requested, value).map_err(|why| anyhow!("-{name}={value:?}: {why}"))?;
            }
            Meaning::NoEffect(why) => warnings.push(format!("-{name} has no effect: {why}")),
            Meaning::Unsupported { off, .. } if value == off => {}
            Meaning::Unsupported { feature, .. } => {
                bail!("-{name}={value:?} asks for {feature}, which npu-agent does not support")
            }
        }
    }
    let ascend_docker = requested.ascend_docker;
    let (settings, asks_to_evict) = settings::resolve(program, requested)?;
    if asks_to_evict && program == Program::DevicePlugin {
        warnings.push(NO_EVICTION.to_owned());
    }
    if ascend_docker.is_some_and(|asked| asked != settings.injects_through_runtime()) {
        warnings.push(
            "-useAscendDocker has no effect, as in the vendor's plugin: the setting \
             `inject` decides, which by default follows ASCEND_DOCKER_RUNTIME"
                .to_owned(),
        );
    }
    if program == Program::DevicePlugin {
        renamed_devices::refuse(&settings.policy_dir)?;
    }
    if program == Program::DevicePlugin && settings.node_name.is_none() {
        warnings.push("NODE_NAME is not set, so the API server is not used".to_owned());
    }
    Ok(Plan::Run { settings: Box::new(settings), warnings })
}

/// The part of the start of `device-plugin` that depends on the cluster and on the node's chips.
pub async fn prepare(mut settings: Settings) -> Result<Settings> {
    if settings.program == Program::DevicePlugin {
        role::check(&settings).await?;
        share_count::fit_to_chips(&mut settings).await;
    }
    Ok(settings)
}

fn help(program: Program) -> String {
    let rows = table::flags(program).map(|Flag { name, meaning, .. }| match meaning {
        Meaning::Sets(_) => format!("  -{name}\n"),
        Meaning::NoEffect(why) => format!("  -{name:22} no effect: {why}\n"),
        Meaning::Unsupported { off, feature } => {
            format!("  -{name:22} only {off:?}: no support for {feature}\n")
        }
    });
    let heading = "npu-agent, in place of the vendor's program. NPU_AGENT_* variables apply too.\n";
    [heading.to_owned(), "  -version\n".to_owned()].into_iter().chain(rows).collect()
}
