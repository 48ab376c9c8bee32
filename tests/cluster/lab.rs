//! A running `node-lab`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Lab {
    dir: tempfile::TempDir,
}

/// A program in the lab, ended when this is dropped.
pub struct Background(Child);

pub fn node_lab() -> Command {
    Command::new(Path::new(REPOSITORY).join("tests/lab/node-lab"))
}

pub fn stdout(output: Output) -> Result<String, String> {
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        sleep(Duration::from_millis(800));
    }
}

impl Lab {
    pub fn up() -> Self {
        Self::start(&[])
    }

    /// The whole cluster is of this Kubernetes version, such as "1.25".
    pub fn of_version(version: &str) -> Self {
        Self::start(&[version])
    }

    /// Only containerd runs, and Docker of this major version if one is given.
    pub fn without_kubernetes(docker: Option<&str>) -> Self {
        Self::start(&[&docker.map_or("containerd".to_owned(), |major| format!("docker-{major}"))])
    }

    fn start(arguments: &[&str]) -> Self {
        let lab = Self { dir: tempfile::Builder::new().prefix("npu-lab-").tempdir().unwrap() };
        lab.control("up", arguments);
        lab
    }

    /// A path that is the same inside the lab and out.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = node_lab();
        command.arg(verb).arg(self.scratch("lab")).current_dir(self.dir.path());
        command
    }

    pub fn control(&self, verb: &str, arguments: &[&str]) {
        let output = self.script(verb).args(arguments).output().unwrap();
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "node-lab {verb} has failed");
    }

    fn shell(&self, line: &str) -> Command {
        let mut command = self.script("exec");
        command.args(["--", "bash", "-euo", "pipefail", "-c", line]);
        command
    }

    pub fn try_sh(&self, line: &str) -> Result<String, String> {
        stdout(self.shell(line).output().unwrap())
    }

    /// Runs a shell line on the node.
    pub fn sh(&self, line: &str) -> String {
        self.try_sh(line).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    pub fn background(&self, line: &str) -> Background {
        Background(self.shell(&format!("exec {line} >>background.log 2>&1")).spawn().unwrap())
    }

    pub fn apply(&self, manifest: &str) {
        let mut kubectl = self.shell("kubectl apply -f -");
        let piped = kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        child.stdin.take().unwrap().write_all(manifest.as_bytes()).unwrap();
        stdout(child.wait_with_output().unwrap()).unwrap();
    }

    pub fn get(&self, object: &str) -> Value {
        let json = self.try_sh(&format!("kubectl get {object} -o json --request-timeout=10s"));
        json.map_or(Value::Null, |json| serde_json::from_str(&json).unwrap())
    }

    pub fn until(&self, object: &str, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{object}: {what}"), || Some(self.get(object)).filter(&condition))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let evidence = "kubectl get pods,events -A --request-timeout=5s || true
                 tail -n 60 /var/log/pods/*npu-agent*/*/*.log background.log || true
                 tail -n 20 /var/log/{kubelet,await}.log";
            eprintln!("{}", self.try_sh(evidence).unwrap_or_else(|error| error));
        }
        let _ = self.script("down").status();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
