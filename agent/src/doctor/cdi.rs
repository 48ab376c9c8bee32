//! Whether the container runtime accepts CDI devices. Kubelet's version does not matter, since an
//! old one passes them on as annotations.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use npu_agent_engine::text_file;
use npu_hal::Host;
use tokio::process::Command;

use super::evidence::Evidence;
use super::report::{Finding, Status};
use super::timed_task::block_on_within;
use crate::config::Inject;

const PROGRAM_DIRECTORIES: [&str; 4] =
    ["/usr/local/bin", "/usr/bin", "/usr/local/sbin", "/usr/sbin"];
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
    if let Some(info) = evidence.api.node_info() {
        let reported = &info.container_runtime_version;
        let (name, version) = reported.split_once("://").unwrap_or((reported, ""));
        let finding = check_runtime(&evidence.host, name, version);
        return if name == "docker" { finding.and(dropped_by_shim()) } else { finding };
    }
    let kubernetes = evidence.expects_kubelet();
    let mut installed = RUNTIMES.iter().filter_map(|&(name, program)| {
        if kubernetes && name == "podman" {
            return None;
        }
        Some(check_runtime(&evidence.host, name, &installed_version(evidence, program)?))
    });
    // Kubelet uses one runtime. Without Kubernetes, any runtime with CDI will do.
    let best =
        if kubernetes { installed.next() } else { installed.min_by_key(|finding| finding.status) };
    best.unwrap_or_else(|| {
        let cure = "Run doctor with a node name and cluster access, or install a runtime with CDI.";
        Finding::warn("no container runtime was found on the host", cure)
    })
}

/// Kubelet reaches Docker through a shim. The node does not say which one, or its version.
fn dropped_by_shim() -> Finding {
    Finding::warn(
        "dockershim, and cri-dockerd unless it is recent, drop kubelet's CDI devices, so containers start with no chips",
        "Set inject=devices and turn dra off, or move the node to containerd. To keep Docker, use a cri-dockerd that has its pull request 522, and look for /dev/davinci* in a test pod.",
    )
}

/// The version that one of the host's programs prints.
fn installed_version(Evidence { host, settings, .. }: &Evidence, program: &str) -> Option<String> {
    let path = PROGRAM_DIRECTORIES
        .iter()
        .find_map(|directory| host.locate(Path::new(directory).join(program)))?;
    let mut command = Command::new(path);
    command.arg("--version").stdin(Stdio::null()).kill_on_drop(true);
    let output = block_on_within(settings.answer_timeout / 2, async { command.output().await });
    let text = String::from_utf8(output.ok()?.ok()?.stdout).ok()?;
    let word = text.split([' ', ',', '\n']).find(|word| release(word).is_some());
    word.map(str::to_owned)
}

/// Major and minor, from text such as `v1.7.24-k3s1`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// What it takes for one runtime to accept CDI devices.
struct CdiSupport {
    /// The first release with CDI.
    since: (u32, u32),
    /// The first release that has it on by default.
    default_since: (u32, u32),
    /// Whether the runtime's configuration turns it on or off.
    configured: Option<bool>,
    /// Its configuration file, if that cannot be seen. The agent's pod may lack the host's files.
    unseen_file: Option<PathBuf>,
    how_to_enable: String,
}

impl CdiSupport {
    fn of(host: &Host, runtime: &str) -> Option<Self> {
        match runtime {
            "containerd" => Some(Self::of_containerd(host)),
            "docker" => Some(Self::of_docker(host)),
            "cri-o" => Some(Self::always_on_since((1, 23))),
            "podman" => Some(Self::always_on_since((4, 1))),
            _ => None,
        }
    }

    fn always_on_since(since: (u32, u32)) -> Self {
        Self {
            since,
            default_since: since,
            configured: None,
            unseen_file: None,
            how_to_enable: String::new(),
        }
    }

    fn of_containerd(host: &Host) -> Self {
        let file = containerd_config(host);
        let how_to_enable = format!(
            "Set `enable_cdi = true` in the CRI plugin's section of {}, and restart containerd.",
            file.display()
        );
        let configured = containerd_enable_cdi(host, &file);
        let unseen_file = host.locate(&file).is_none().then_some(file);
        Self { since: (1, 7), default_since: (2, 0), configured, unseen_file, how_to_enable }
    }

    fn of_docker(host: &Host) -> Self {
        let file = Path::new("/etc/docker/daemon.json");
        let text = read(host, file);
        let config: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
        let how_to_enable =
            r#"Set "features": {"cdi": true} in /etc/docker/daemon.json, and restart Docker."#;
        Self {
            since: (25, 0),
            default_since: (28, 2),
            configured: config["features"]["cdi"].as_bool(),
            unseen_file: host.locate(file).is_none().then(|| file.to_owned()),
            how_to_enable: how_to_enable.to_owned(),
        }
    }
}

fn check_runtime(host: &Host, name: &str, version: &str) -> Finding {
    let Some(support) = CdiSupport::of(host, name) else { return unknown(name, version) };
    let Some(release) = release(version) else { return unknown(name, version) };
    if release < support.since {
        let (major, minor) = support.since;
        Finding::fail(
            format!("{name} {version} has no CDI"),
            format!("Upgrade {name} to {major}.{minor} or later, or set inject=devices."),
        )
    } else {
        let doubt = support
            .unseen_file
            .map(|file| format!(" by default, and {} cannot be seen from here", file.display()))
            .unwrap_or_default();
        if support.configured.unwrap_or(release >= support.default_since) {
            Finding::pass(format!("{name} {version} has CDI on{doubt}"))
        } else {
            Finding::fail(format!("{name} {version} has CDI off{doubt}"), support.how_to_enable)
        }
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
    let processes = host.entries("/proc");
    let given = processes.iter().find_map(|process| containerd_config_flag(host, process));
    given.unwrap_or_else(|| "/etc/containerd/config.toml".into())
}

/// The `--config` of the process with this directory in `/proc`, if it is kubelet's containerd.
fn containerd_config_flag(host: &Host, process: &Path) -> Option<PathBuf> {
    if host.read(process.join("comm"))?.trim() != "containerd" {
        return None;
    }
    let command_line = host.read(process.join("cmdline"))?;
    let mut words = command_line.split(['\0', '=']);
    words.find(|word| ["--config", "-config", "-c"].contains(word))?;
    let file = words.next()?;
    // Docker's own containerd serves no kubelet.
    if file.contains("/run/docker/") {
        return None;
    }
    let working_directory = host.locate(process)?.join("cwd").read_link().unwrap_or_default();
    Some(working_directory.join(file))
}

/// The last `enable_cdi` in a file and those that it imports.
fn containerd_enable_cdi(host: &Host, file: &Path) -> Option<bool> {
    let mut text = read_compact_toml(host, file);
    let imports = text.split_once("\nimports=[").and_then(|(_, rest)| rest.split(']').next());
    let imports = imports.unwrap_or_default().to_owned();
    // Every second piece is between quotes.
    for import in imports.split(['"', '\'']).skip(1).step_by(2) {
        let pattern = file.parent()?.join(import);
        match pattern.to_string_lossy().split_once('*') {
            None => text += &read_compact_toml(host, &pattern),
            Some((prefix, suffix)) => {
                for entry in host.entries(pattern.parent()?) {
                    let path = entry.to_string_lossy();
                    if path.starts_with(prefix) && path.ends_with(suffix) {
                        text += &read_compact_toml(host, &entry);
                    }
                }
            }
        }
    }
    text.lines().rev().find_map(|line| line.strip_prefix("enable_cdi=")?.parse().ok())
}

/// A file without its comments and blanks, and with a newline before each line.
fn read_compact_toml(host: &Host, path: &Path) -> String {
    let text = read(host, path);
    let lines = text.lines().filter_map(|line| line.split('#').next());
    lines.map(|line| format!("\n{}", line.replace([' ', '\t'], ""))).collect()
}
