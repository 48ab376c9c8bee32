//! `npu-agent bundle`: what it holds, and what it does to the node.

mod limits;
mod secrets;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Output;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::node::*;

const FAULT: &str = "80E18402";
const NPU_SMI: &str = "/usr/local/bin/npu-smi";
const AFTER: &str = "environment_check/npu_info_after.txt";
const BEFORE: &str = "environment_check/npu_info_before.txt";
const PLUGIN_LOG: &str = "dl_log/devicePlugin/devicePlugin.log";

/// The files of an archive, by their paths below its one top directory.
pub struct Bundle(BTreeMap<String, String>);

impl Bundle {
    pub fn unpack(bytes: &[u8]) -> Self {
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(bytes));
        let files = archive.entries().unwrap().map(|entry| {
            let (mut entry, mut text) = (entry.unwrap(), String::new());
            entry.read_to_string(&mut text).unwrap();
            let path = entry.path().unwrap();
            (path.strip_prefix("npu-bundle").unwrap().display().to_string(), text)
        });
        Self(files.collect())
    }

    fn of(output: Output) -> Self {
        assert!(output.status.success(), "{}", text(&output.stderr));
        Self::unpack(&output.stdout)
    }

    async fn take(node: &Node, flags: &str) -> Self {
        Self::of(node.output(format!("bundle {flags}").trim()).await)
    }

    fn file(&self, path: &str) -> &str {
        self.0.get(path).unwrap_or_else(|| panic!("no {path} in {}", self.0["manifest.json"]))
    }

    fn json(&self, path: &str) -> Value {
        serde_json::from_str(self.file(path)).unwrap()
    }

    #[track_caller]
    pub fn has(&self, path: &str, words: &str) {
        assert!(self.file(path).contains(words), "no {words:?} in {path}:\n{}", self.file(path));
    }

    #[track_caller]
    fn lacks(&self, part: &str, words: &str) {
        let missing = self.json("manifest.json")["missing"].take();
        let says =
            |gap: &Value| gap["part"] == part && gap["why"].as_str().unwrap().contains(words);
        assert!(missing.as_array().unwrap().iter().any(says), "no {words:?} in {missing:#}");
    }
}

fn put(node: &Node, host_path: &str, text: &str) {
    let path = node.host_path(host_path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// The script runs in the node's folder, and first adds its arguments to the file `asked` there.
fn install_npu_smi(node: &Node, script: &str) {
    let start = format!("cd {}\necho \"$*\" >>asked", node.path("").display());
    node.install_script(NPU_SMI, &format!("{start}\n{script}"));
}

fn asked(node: &Node) -> Vec<String> {
    fs::read_to_string(node.path("asked")).unwrap_or_default().lines().map(Into::into).collect()
}

fn without_tool() -> Node {
    let node = Node::new(SERVER);
    node.remove_tool();
    node
}

async fn start(mut node: Node, flags: &[&str]) -> Node {
    node.start(flags);
    node.unhealthy(&[]).await;
    node
}

async fn raise_fault(node: &Node, chip: u32) {
    node.mock(&format!("raise {chip} {FAULT}")).await;
    let recorded = async || node.succeed("history").await.contains(FAULT).then_some(());
    eventually("the fault in the history", recorded).await;
}

/// Every file below `directory`, with its contents.
fn files_in(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap().flatten() {
        let kind = entry.file_type().unwrap();
        let is_small = entry.metadata().unwrap().len() < 1 << 20;
        let contents =
            if kind.is_file() && is_small { fs::read(entry.path()).unwrap() } else { vec![] };
        files.insert(entry.path(), contents);
        if kind.is_dir() {
            files.extend(files_in(&entry.path()));
        }
    }
    files
}

#[tokio::test]
async fn a_bundle_has_the_evidence_of_a_fault_where_the_vendors_tool_looks_for_it() {
    let node = start(Node::new("atlas-300t-a2"), &["--reset-idle=77s"]).await;
    install_npu_smi(&node, r#"printf '\tError Code    : said to %s\n' "$*""#);
    put(&node, "/dev/kmsg", "3,1,5000000,-;PCIe Bus Error\n SUBSYSTEM=pci\n");
    put(&node, "/var/log/pods/npu_agent-x_1/npu-agent/0.log", "before the crash\n");
    fs::write(node.path("faultCustomization.json"), "{}").unwrap();
    let has_readings = |status: &Value| status["chips"][0]["readings"]["celsius"].is_number();
    let status = node.status_when("readings", has_readings).await;
    let (chip, card) = (&status["chips"][0]["physical_id"], &status["chips"][0]["card_id"]);
    raise_fault(&node, chip.as_u64().unwrap() as u32).await;

    node.succeed("bundle --output node.tar.gz").await;
    let path = node.path("node.tar.gz");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let bundle = Bundle::unpack(&fs::read(path).unwrap());
    for path in ["status.txt", "status.json", "doctor.txt", "doctor.json", "logs/recent.log"] {
        bundle.has(path, "Ascend910-");
    }
    for path in ["status.txt", "history/history.txt", "history/history.json", "logs/recent.log"] {
        bundle.has(path, FAULT);
    }
    bundle.has("settings/in-force.txt", "reset-idle: 77s");
    bundle.has("policy/in-force.txt", &format!("{FAULT}: SeparateNPU"));
    bundle.has("policy/faultCustomization.json", "{}");
    bundle.has("logs/pod-0.log", "before the crash");
    bundle.has("dmesg", "] PCIe Bus Error\n");
    bundle.has("messages", " kernel: PCIe Bus Error\n");

    let health = format!("info -i {card} -c 0 -t health");
    bundle.has(AFTER, &format!("\n{NPU_SMI} {health}\n\tError Code    : said to {health}\n"));
    bundle.has(AFTER, &format!("/hccn_tool -i {chip} -link -g\nlink status: UP\n"));
    bundle.has(BEFORE, &format!("\n{NPU_SMI} {health}\nnpu-agent: not run"));
    let first_command = bundle.file(BEFORE).lines().find(|line| line.starts_with('/'));
    assert_eq!(first_command, Some(&*format!("{NPU_SMI} info -m")));
    assert!(asked(&node).iter().all(|arguments| arguments.starts_with("info")));
    bundle.has(PLUGIN_LOG, &format!("Ascend910-{chip} fault {FAULT} SeparateNPU, Assertion: 1"));
    let readings = bundle.file(&format!("environment_check/npu_smi_{chip}_details.csv"));
    let row: Vec<_> = readings.lines().last().unwrap().split(',').collect();
    assert!(row.len() == 8 && row[6].parse::<f64>().is_ok(), "{readings}");

    let manifest = bundle.json("manifest.json");
    assert_eq!(manifest["missing"], serde_json::json!([]));
    assert_eq!(manifest["files"].as_array().unwrap().len(), bundle.0.len() - 1);
    assert!(node.fail("bundle --output node.tar.gz").await.contains("exists already"));
}

#[tokio::test]
async fn without_an_agent_and_with_broken_settings_it_has_the_rest_and_changes_nothing() {
    let mut node = start(without_tool(), &[]).await;
    install_npu_smi(&node, "echo real");
    node.install_script("/usr/bin/journalctl", "echo newest; echo oldest");
    raise_fault(&node, 3).await;
    node.stop(Signal::SIGTERM).await;
    let settings = format!("state-dir: {}\nhot-reset: [\n", node.path("state").display());
    fs::write(node.path("broken.yaml"), settings).unwrap();

    let of_host =
        || [node.host_path("/"), node.path("state"), node.path("plugins")].map(|it| files_in(&it));
    let (files, calls) = (of_host(), node.calls().len());
    let mut command = node.command(&["bundle", "--config=broken.yaml"]);
    let bundle = Bundle::of(command.env_remove("NPU_AGENT_STATE_DIR").output().await.unwrap());
    assert!(of_host() == files, "the host's files have changed");
    let changes = ["_set_", "reset", "create", "destroy", "clear", "rescan"];
    let calls = node.calls().split_off(calls);
    assert!(
        !calls.is_empty() && !calls.iter().any(|call| changes.iter().any(|it| call.contains(it)))
    );

    bundle.lacks("status", "cannot reach an agent");
    bundle.lacks("settings", "broken.yaml");
    bundle.lacks("kernel", "/dev/kmsg");
    bundle.lacks("vendor-tools", "hccn_tool");
    bundle.has("settings/config.yaml", "\nhot-reset: [\n");
    bundle.has("logs/journal.log", "oldest\nnewest\n");
    bundle.has("state.json", "\"memory\"");
    bundle.has(AFTER, "-c 0 -t health\nreal\n");
    for path in ["doctor.txt", "history/history.txt", PLUGIN_LOG] {
        bundle.has(path, FAULT);
    }
    assert!(bundle.0.iter().any(|(path, text)| path.ends_with(".jsonl") && text.contains(FAULT)));
}

#[tokio::test]
async fn a_pause_stops_the_tools_and_keeps_the_driver_closed_also_without_an_agent() {
    let mut node = start(without_tool(), &[]).await;
    let pause = format!("'{BINARY}' pause --admin-socket=admin.sock");
    install_npu_smi(&node, &pause);
    Bundle::take(&node, "").await.lacks("vendor-tools", "the node is paused");
    assert_eq!(asked(&node), ["info -m"]);

    node.stop(Signal::SIGTERM).await;
    let calls = node.calls().len();
    let bundle = Bundle::take(&node, "").await;
    bundle.lacks("doctor", "the node is paused");
    bundle.has("doctor.txt", "no driver was opened");
    assert_eq!((node.calls().len(), asked(&node).len()), (calls, 1));
}

#[tokio::test]
async fn a_process_without_privileges_leaves_the_driver_alone() {
    let node = without_tool();
    install_npu_smi(&node, "");
    let is_root = std::os::unix::fs::MetadataExt::uid(&fs::metadata("/proc/self").unwrap()) == 0;
    let mut command = node.wrapped(if is_root { "setpriv" } else { "env" });
    command.args(is_root.then_some("--bounding-set=-sys_admin"));
    command.args([BINARY, "bundle", "--allow-unprivileged=false"]);
    Bundle::of(command.output().await.unwrap()).lacks("vendor-tools", "without CAP_SYS_ADMIN");
    assert_eq!((node.calls().len(), asked(&node).len()), (0, 0));
}

#[tokio::test]
async fn a_terminal_gets_no_archive() {
    let node = without_tool();
    let terminal = fs::File::options().read(true).write(true).open("/dev/ptmx").unwrap();
    let mut command = node.command(&["bundle"]);
    assert!(!node.spawn(command.stdout(terminal)).wait().await.unwrap().success());
    assert!(node.log().contains("not written to a terminal"));
}
