//! Whether the container runtime takes CDI devices. Any kubelet passes them on, by annotation if old.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use npu_hal::Host;
use tokio::process::Command;
use tokio::time::timeout;

use super::report::Status;
use super::{Evidence, Finding, block_on};
use crate::config::Inject;
use npu_agent_engine::text_file;

const PROGRAM_FOLDERS: [&str; 4] = ["/usr/local/bin", "/usr/bin", "/usr/local/sbin", "/usr/sbin"];
/// Each runtime's name in a node's status, and its program.
const RUNTIMES: [(&str, &str); 4] =
    [("containerd", "containerd"), ("cri-o", "crio"), ("docker", "dockerd"), ("podman", "podman")];

pub fn check(evidence: &Evidence) -> Finding {
    let mut finding = support(evidence);
    let needed = evidence.settings.inject == Inject::Cdi || evidence.settings.dra;
    if !needed && finding.status > Status::Pass {
        finding.status = Status::Skipped;
        finding
            .seen
            .insert(0, "needed only with inject=cdi or dra, or for `npu-agent cdi`".to_owned());
    }
    finding
}

fn support(evidence: &Evidence) -> Finding {
    let node = evidence.api.answered().and_then(|answers| answers.node.as_ref().ok()?.as_ref());
    if let Some(info) = node.and_then(|node| node.status.as_ref()?.node_info.as_ref()) {
        let named = &info.container_runtime_version;
        let (name, version) = named.split_once("://").unwrap_or((named, ""));
        return runtime(&evidence.host, name, version);
    }
    let kubernetes = evidence.expects_kubelet();
    let mut installed = (RUNTIMES.iter().filter(|(name, _)| !kubernetes || *name != "podman"))
        .filter_map(|(name, program)| {
            Some(runtime(&evidence.host, name, &version(evidence, program)?))
        });
    // Kubelet has one runtime. Elsewhere any will do.
    let best = if kubernetes { installed.next() } else { installed.min_by_key(|it| it.status) };
    best.unwrap_or_else(|| {
        let cure = "Run doctor with a node name and cluster access, or install a runtime with CDI.";
        Finding::warn("no container runtime was found on the host", cure)
    })
}

/// What one of the host's programs calls its version.
fn version(Evidence { host, settings, .. }: &Evidence, program: &str) -> Option<String> {
    let path = PROGRAM_FOLDERS.iter().find_map(|it| host.locate(Path::new(it).join(program)))?;
    let mut command = Command::new(path);
    command.arg("--version").stdin(Stdio::null()).kill_on_drop(true);
    let output = block_on(async { timeout(settings.answer_timeout / 2, command.output()).await });
    let text = String::from_utf8(output.ok()?.ok()?.ok()?.stdout).ok()?;
    let word = text.split([' ', ',', '\n']).find(|word| release(word).is_some());
    word.map(str::to_owned)
}

/// Major and minor, from text such as `v1.7.24-k3s1`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn runtime(host: &Host, name: &str, version: &str) -> Finding {
    // The first release with CDI, the first with it on by default, and the switch.
    let (first, by_default, switched, switch) = match name {
        "containerd" => {
            let file = containerd_config(host);
            let switch = format!(
                "Set `enable_cdi = true` in the CRI plugin's section of {}, and restart containerd.",
                file.display()
            );
            ((1, 7), (2, 0), containerd_switch(host, &file), switch)
        }
        "docker" => {
            let file = read(host, Path::new("/etc/docker/daemon.json"));
            let settings: serde_json::Value = serde_json::from_str(&file).unwrap_or_default();
            let switch =
                r#"Set "features": {"cdi": true} in /etc/docker/daemon.json, and restart Docker."#;
            ((25, 0), (28, 2), settings["features"]["cdi"].as_bool(), switch.to_owned())
        }
        "cri-o" => ((1, 23), (1, 23), None, String::new()),
        "podman" => ((4, 1), (4, 1), None, String::new()),
        _ => return unknown(name, version),
    };
    match release(version) {
        None => unknown(name, version),
        Some(release) if release < first => Finding::fail(
            format!("{name} {version} has no CDI"),
            format!("Upgrade {name} to {}.{} or later, or set inject=devices.", first.0, first.1),
        ),
        Some(release) if switched.unwrap_or(release >= by_default) => {
            Finding::pass(format!("{name} {version} has CDI on"))
        }
        Some(_) => Finding::fail(format!("{name} {version} has CDI off"), switch),
    }
}

fn unknown(name: &str, version: &str) -> Finding {
    let cure = "Check that it supports CDI, or set inject=devices.";
    Finding::warn(format!("the runtime {name} {version} is not known"), cure)
}

fn read(host: &Host, path: &Path) -> String {
    host.locate(path).and_then(|path| text_file::read(&path).ok()?).unwrap_or_default()
}

/// The file that the running containerd was given, since k3s and others move it.
fn containerd_config(host: &Host) -> PathBuf {
    let given = host.entries("/proc").into_iter().find_map(|process| {
        host.read(process.join("comm")).filter(|name| name.trim() == "containerd")?;
        let line = host.read(process.join("cmdline"))?;
        let mut words = line.split(['\0', '=']);
        words.find(|word| ["--config", "-config", "-c"].contains(word))?;
        let folder = host.locate(&process)?.join("cwd").read_link().unwrap_or_default();
        // Docker's own containerd serves no kubelet.
        words.next().filter(|file| !file.contains("/run/docker/")).map(|file| folder.join(file))
    });
    given.unwrap_or_else(|| "/etc/containerd/config.toml".into())
}

/// The last `enable_cdi` in a file and those that it imports.
fn containerd_switch(host: &Host, file: &Path) -> Option<bool> {
    let bare = |path: &Path| {
        let text = read(host, path);
        let lines = text.lines().filter_map(|line| line.split('#').next());
        lines.map(|line| format!("\n{}", line.replace([' ', '\t'], ""))).collect::<String>()
    };
    let mut text = bare(file);
    let list = text.split_once("\nimports=[").and_then(|(_, rest)| rest.split(']').next());
    let list = list.unwrap_or_default().to_owned();
    for import in list.split(['"', '\'']).skip(1).step_by(2) {
        let pattern = file.parent()?.join(import);
        let written = pattern.to_string_lossy();
        match written.split_once('*') {
            None => text += &bare(&pattern),
            Some((start, end)) => {
                let entries = host.entries(pattern.parent()?).into_iter();
                let matches = |path: &str| path.starts_with(start) && path.ends_with(end);
                text.extend(
                    entries.filter(|it| matches(&it.to_string_lossy())).map(|it| bare(&it)),
                );
            }
        }
    }
    text.lines().rev().find_map(|line| line.strip_prefix("enable_cdi=")?.parse().ok())
}
