//! One simulated node in a temporary folder, and the agent on it.

use std::fs;
use std::path::PathBuf;
use std::process::{ExitStatus, Output};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use npu_hal_mock::{CATALOGUE, Machine};
use npu_kubelet::device_plugin::HEALTHY;
use npu_kubelet::simulator::{Kubelet, View};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use crate::page::Page;

pub const BINARY: &str = env!("CARGO_BIN_EXE_npu-agent");
pub const ASCEND910: &str = "huawei.com/Ascend910";
pub const SERVER: &str = "atlas-800t-a2";
/// There is no API server for it to find.
pub const VOLCANO: [&str; 2] = ["--volcano", "--node-name=node"];
/// A list with no unhealthy chip.
pub const NONE: [u32; 0] = [];
/// For tests that wait for a time-out.
pub const QUICK_TIMEOUT: &str = "--answer-timeout=2s";
/// Long enough for a loaded machine. A test that passes never waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Node {
    pub agent: Option<Child>,
    pub kubelet: Kubelet,
    pub machine: Machine,
    dir: tempfile::TempDir,
}

pub fn machine_file(name: &str) -> &'static str {
    CATALOGUE.iter().find(|(known, _)| *known == name).unwrap().1
}

pub fn mock_library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnpu_hal_mock.so")
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn number(id: &str) -> u32 {
    id.rsplit('-').next().unwrap().parse().unwrap()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub async fn eventually<T>(what: &str, check: impl AsyncFn() -> Option<T>) -> T {
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(20));
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        // Most checks start a process, which takes CPU from the other tests.
        sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(150));
    }
}

pub async fn get(address: &str, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = String::new();
    timeout(PATIENCE, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

impl Node {
    /// A machine with its driver installed. Neither kubelet nor the agent runs yet.
    pub fn bare(machine_file: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let machine = Machine::create(&dir.path().join("machine"), machine_file).unwrap();
        machine.install_library(&mock_library()).unwrap();
        let kubelet =
            Kubelet::new(&dir.path().join("plugins"), &dir.path().join("pods/kubelet.sock"));
        Self { agent: None, kubelet, machine, dir }
    }

    /// With kubelet running, and the agent not yet.
    pub fn new(machine: &str) -> Self {
        let mut node = Self::bare(machine_file(machine));
        node.kubelet.start().unwrap();
        node
    }

    /// With the agent registered and every chip healthy.
    pub async fn running(machine: &str, flags: &[&str]) -> Self {
        let mut node = Self::new(machine);
        node.start(flags);
        node.unhealthy(&[]).await;
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write_kubeconfig(&self, cluster: Value, user: Value) {
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        });
        fs::write(self.path("kubeconfig"), config.to_string()).unwrap();
    }

    /// A port that the node's kubeconfig then names as its API server's.
    pub async fn api_listener(&self) -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        self.write_kubeconfig(json!({"server": server}), json!({}));
        listener
    }

    pub fn host_path(&self, path: &str) -> PathBuf {
        self.machine.host_root().join(path.trim_start_matches('/'))
    }

    /// Another process makes the program, as a new file: one that is being run cannot be written,
    /// and one that we had open while another test forked cannot be run.
    pub fn install_script(&self, path: &str, script: &str) {
        let source = self.path("script");
        fs::write(&source, format!("#!/bin/sh\n{script}\n")).unwrap();
        let mut install = std::process::Command::new("install");
        assert!(install.arg("-D").args([source, self.host_path(path)]).status().unwrap().success());
    }

    /// Each new probe runs `hccn_tool` dozens of times, which tests of many probes can do without.
    pub fn remove_tool(&self) {
        let _ = fs::remove_file(self.host_path("/usr/local/Ascend/driver/tools/hccn_tool"));
    }

    /// `program`, with variables that move every path and port, and shorten the waits.
    pub fn wrapped(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().kill_on_drop(true).current_dir(self.dir.path());
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs([
            ("NPU_AGENT_HOST_ROOT", self.machine.host_root()),
            ("NPU_AGENT_MOCK_DIR", self.machine.dir().to_owned()),
            ("NPU_AGENT_DEVICE_PLUGIN_DIR", self.path("plugins")),
            ("NPU_AGENT_POD_RESOURCES_SOCKET", self.path("pods/kubelet.sock")),
            ("NPU_AGENT_ADMIN_SOCKET", self.path("admin.sock")),
            ("NPU_AGENT_STATE_DIR", self.path("state")),
            ("NPU_AGENT_POLICY_DIR", self.path("")),
            ("KUBECONFIG", self.path("kubeconfig")),
            ("NPU_MOCK_TRACE", self.path("calls")),
            ("NPU_DCMI_LOG", self.path("library.log")),
        ]);
        command.envs([
            ("NPU_AGENT_LISTEN", "127.0.0.1:0"),
            ("NPU_AGENT_ALLOW_UNPRIVILEGED", "true"),
            ("NPU_AGENT_POLL_INTERVAL", "50ms"),
            ("NPU_AGENT_RECOVERY_DELAY", "200ms"),
        ]);
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.wrapped(BINARY);
        command.args(arguments);
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Child {
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        command.stderr(log).spawn().unwrap()
    }

    pub fn start(&mut self, flags: &[&str]) {
        self.agent = Some(self.spawn(self.command(&["run"]).args(flags)));
    }

    pub fn pid(&self) -> u32 {
        self.agent.as_ref().unwrap().id().unwrap()
    }

    /// Returns once kubelet has noticed, and forgets the lists that it had.
    pub async fn stop(&mut self, how: Signal) -> ExitStatus {
        signal(self.pid(), how);
        let status = timeout(PATIENCE, self.agent.take().unwrap().wait()).await.unwrap().unwrap();
        self.kubelet_sees("no stream", |view| view.open_streams == 0).await;
        self.kubelet.forget_lists();
        status
    }

    pub fn probes(&self) -> Vec<u32> {
        let children = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
            let status = fs::read_to_string(entry.path().join("status")).ok()?;
            let ours = status.contains(&format!("\nPPid:\t{}\n", self.pid()));
            entry.file_name().to_str()?.parse().ok().filter(|_| ours)
        });
        children.collect()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// The name of every driver call so far.
    pub fn calls(&self) -> Vec<String> {
        fs::read_to_string(self.path("calls")).unwrap_or_default().lines().map(Into::into).collect()
    }

    pub async fn output(&self, line: &str) -> Output {
        let arguments: Vec<_> = line.split(' ').collect();
        timeout(PATIENCE, self.command(&arguments).output()).await.unwrap().unwrap()
    }

    pub async fn succeed(&self, line: &str) -> String {
        let output = self.output(line).await;
        assert!(output.status.success(), "{line}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    pub async fn fail(&self, line: &str) -> String {
        let output = self.output(line).await;
        assert!(!output.status.success(), "{line} succeeded");
        text(&output.stderr)
    }

    pub async fn mock(&self, line: &str) {
        self.succeed(&format!("mock {line}")).await;
    }

    pub async fn kubelet_sees(&self, what: &str, condition: impl FnMut(&View) -> bool) {
        let mut view = self.kubelet.view();
        let seen = timeout(PATIENCE, view.wait_for(condition)).await.is_ok();
        assert!(seen, "timed out waiting for {what}; unhealthy in each list: {:?}", self.history());
    }

    /// Waits until kubelet lists every chip of the machine, with exactly these unhealthy.
    pub async fn unhealthy(&self, expected: &[u32]) {
        let all = self.machine.spec().chips.len();
        self.kubelet_sees(&format!("unhealthy chips {expected:?}"), |view| {
            view.plugins.values().any(|plugin| {
                plugin.devices.len() == all && unhealthy_in(&plugin.devices) == expected
            })
        })
        .await;
    }

    /// Waits until kubelet has this many healthy ids of a resource, and returns them.
    pub async fn offers(&self, resource: &str, count: usize) -> Vec<String> {
        let offered = |view: &View| view.allocatable(resource);
        self.kubelet_sees(&format!("{count} of {resource}"), |view| offered(view).len() == count)
            .await;
        offered(&self.kubelet.view().borrow())
    }

    /// The unhealthy chips of each list that kubelet got.
    pub fn history(&self) -> Vec<Vec<u32>> {
        self.kubelet.view().borrow().lists.iter().map(|(_, list)| unhealthy_in(list)).collect()
    }

    pub async fn admit(&self, pod: &str, count: usize) -> Vec<u32> {
        let resource = self.kubelet.view().borrow().plugins.keys().next().unwrap().clone();
        let (ids, _) =
            timeout(PATIENCE, self.kubelet.admit(pod, &resource, count)).await.unwrap().unwrap();
        let mut numbers: Vec<_> = ids.iter().map(|id| number(id)).collect();
        numbers.sort();
        numbers
    }

    pub async fn status_when(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        eventually(what, async || {
            serde_json::from_slice(&self.output("status --json").await.stdout)
                .ok()
                .filter(&condition)
        })
        .await
    }

    pub async fn status(&self) -> Value {
        self.status_when("a status", |_| true).await
    }

    /// Waits until one of the agent's problems has these words.
    pub async fn problem(&self, words: &str) {
        self.status_when(words, |status| status["problems"].to_string().contains(words)).await;
    }

    /// Waits until a chip's reasons are of exactly these kinds.
    pub async fn reasons(&self, chip: usize, kinds: &[&str]) -> Value {
        self.status_when(&format!("{kinds:?} on chip {chip}"), |status| {
            let reasons = status["chips"][chip]["reasons"].as_array();
            reasons.is_some_and(|all| {
                all.iter().map(|reason| &reason["kind"]).eq(kinds.iter().copied())
            })
        })
        .await
    }

    /// One fault, seen to come and to go.
    pub async fn blip(&self, chip: usize, code: &str) {
        let active = |status: &Value| {
            status["chips"][chip]["reasons"].to_string().contains(r#""kind":"fault""#)
        };
        self.mock(&format!("raise {chip} {code}")).await;
        self.status_when("the fault", active).await;
        self.mock(&format!("clear {chip}")).await;
        self.status_when("its end", |status| !active(status)).await;
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        get(self.status().await["http_address"].as_str().unwrap(), path).await
    }

    /// Waits until `/readyz` fails with these words, and returns all of them.
    pub async fn not_ready(&self, words: &str) -> String {
        eventually(&format!("not ready: {words}"), async || {
            let (status, body) = self.get("/readyz").await;
            (status == 503 && body.contains(words)).then_some(body)
        })
        .await
    }

    pub async fn ready(&self) {
        eventually("readiness", async || (self.get("/readyz").await.0 == 200).then_some(())).await;
    }

    pub async fn metrics_when(&self, what: &str, condition: impl Fn(&Page) -> bool) -> Page {
        eventually(what, async || {
            Some(Page::parse(&self.get("/metrics").await.1)).filter(&condition)
        })
        .await
    }

    pub async fn metrics(&self) -> Page {
        self.metrics_when("a page", |_| true).await
    }

    pub fn count_calls(&self, name: &str) -> usize {
        self.calls().iter().filter(|call| *call == name).count()
    }

    /// Waits until a second probe has taken over.
    pub async fn successor(&self) {
        let replaced = |page: &Page| page.node("npu_agent_probe_restarts_total") > Some(0.0);
        self.metrics_when("a new probe", replaced).await;
    }

    /// Waits until every chip has been polled `rounds` more times, on average.
    pub async fn polls(&self, rounds: usize) {
        let count = || self.calls().iter().filter(|call| call.ends_with("_device_health")).count();
        let goal = count() + rounds * self.machine.spec().chips.len();
        eventually("more polls", async || (count() >= goal).then_some(())).await;
    }
}

fn unhealthy_in(list: &[npu_kubelet::device_plugin::Device]) -> Vec<u32> {
    list.iter().filter(|device| device.health != HEALTHY).map(|device| number(&device.id)).collect()
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The agent's log:\n{}", self.log());
        }
    }
}
