//! One side at work on a node of its own: a new machine, Node object, kubelet and state.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use npu_hal_mock::Machine;
use npu_kubelet::simulator::{Kubelet, View};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::cgroup::Cgroup;
use crate::lab::{self, Lab};
use crate::machines::Model;
use crate::side::{Mode, Side};

/// How long anything may take before the measurement has failed.
pub const PATIENCE: Duration = Duration::from_secs(30);
const DRIVER_CALL: Duration = Duration::from_millis(1);
/// For the work that follows a start.
const SETTLING: Duration = Duration::from_secs(1);
const FIRST_PORT: u16 = 20000;
const REAL_NODE_PORT: u16 = FIRST_PORT - 1;
const DRIVER: &str = "usr/local/Ascend/driver";

pub struct Node {
    pub side: Side,
    pub name: String,
    pub machine: Machine,
    pub kubelet: Kubelet,
    pub resource: &'static str,
    pub port: u16,
    pub cgroup: Cgroup,
    /// The machine is kept in memory, so that changing it takes little time.
    memory: PathBuf,
    disk: PathBuf,
    trace: Option<PathBuf>,
    programs: Vec<Child>,
}

impl Node {
    /// Nothing runs on it yet.
    pub async fn new(lab: &Lab, side: &Side, model: Model) -> Result<Self> {
        let (number, name) = lab.add_node().await?;
        let mut node = Self::without_kubelet(lab, side, model, name, FIRST_PORT + number).await?;
        node.kubelet.start()?;
        Ok(node)
    }

    /// The side's programs, started on the lab's own node, whose kubelet runs real pods.
    pub async fn real(lab: &Lab, side: &Side, model: Model, mode: Mode) -> Result<Self> {
        let name = lab::REAL_NODE.to_owned();
        let mut node = Self::without_kubelet(lab, side, model, name, REAL_NODE_PORT).await?;
        symlink("/var/lib/kubelet", node.disk.join("kubelet"))?;
        // The runtime finds a pod's device nodes on the host.
        for entry in fs::read_dir(node.machine.host_root().join("dev"))? {
            let path = Path::new("/dev").join(entry?.file_name());
            if !path.exists() {
                Command::new("mknod").arg(path).args(["c", "1", "5"]).status().await?;
            }
        }
        for (program, arguments) in side.programs(mode, node.port) {
            node.launch(program, &arguments).await?;
        }
        Ok(node)
    }

    async fn without_kubelet(
        lab: &Lab,
        side: &Side,
        model: Model,
        name: String,
        port: u16,
    ) -> Result<Self> {
        let folder = format!("{name}-{}", side.name());
        let memory = Path::new("/run/bench").join(&folder);
        let disk = Path::new("/var/lib/bench").join(&folder);
        let account = memory.join("account");
        for folder in [&account, &disk.join("state")] {
            fs::create_dir_all(folder)?;
        }
        fs::write(account.join("token"), lab::token(side.service_account(), &name).await?)?;
        fs::write(account.join("namespace"), "kube-system")?;
        fs::copy(Path::new(lab::FOLDER).join("ca.crt"), account.join("ca.crt"))?;
        let machine = Machine::create(&memory.join("machine"), &model.machine_file()?)?;
        machine.install_library(&lab.library)?;
        machine.update(|state| state.latency = DRIVER_CALL)?;
        let kubelet = Kubelet::new(
            &disk.join("kubelet/device-plugins"),
            &disk.join("kubelet/pod-resources/kubelet.sock"),
        );
        Ok(Self {
            side: side.clone(),
            cgroup: Cgroup::new(&folder)?,
            resource: model.resource,
            port,
            trace: None,
            programs: Vec::new(),
            name,
            machine,
            kubelet,
            memory,
            disk,
        })
    }

    /// With default settings, and past the work of starting.
    pub async fn running(lab: &Lab, side: &Side, model: Model) -> Result<Self> {
        let mut node = Self::new(lab, side, model).await?;
        node.start_and_settle(Mode::default()).await?;
        Ok(node)
    }

    /// From the start on, the file gets a line for each driver call and run of `hccn_tool`.
    pub fn trace(&mut self) -> Result<PathBuf> {
        let file = self.memory.join("trace");
        let tool = self.machine.host_root().join(DRIVER).join("tools/hccn_tool");
        let note = format!("\necho hccn_tool >>{}\n", file.display());
        fs::write(&tool, fs::read_to_string(&tool)?.replacen('\n', &note, 1))?;
        Ok(self.trace.insert(file).clone())
    }

    /// Gives the time until kubelet had every device as healthy. An exporter starts only after
    /// that, so as not to slow its plugin.
    pub async fn start(&mut self, mode: Mode) -> Result<Duration> {
        let (side, resource) = (self.side.clone(), self.resource);
        let devices = self.machine.spec().chips.len() * mode.share_count.unwrap_or(1);
        let mut first_list = None;
        for (program, arguments) in side.programs(mode, self.port) {
            let began = self.launch(program, &arguments).await?;
            self.until("a list of all devices", |view| view.allocatable(resource).len() == devices)
                .await?;
            first_list.get_or_insert(began.elapsed());
        }
        first_list.context("no program")
    }

    pub async fn start_and_settle(&mut self, mode: Mode) -> Result<()> {
        self.start(mode).await?;
        sleep(SETTLING).await;
        self.check_alive()
    }

    async fn launch(&mut self, program: &Path, arguments: &[String]) -> Result<Instant> {
        let logs = Path::new("/var/log/bench").join(&self.name);
        fs::create_dir_all(&logs)?;
        let mut child = Command::new("unshare")
            .args(["--mount", "sh", "-c", include_str!("container.sh"), "container"])
            .args([&self.memory, &self.disk, &logs, program])
            .args(arguments)
            .env_clear()
            // A sandbox may keep a capability from the whole lab.
            .env("NPU_AGENT_ALLOW_UNPRIVILEGED", "true")
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("NODE_NAME", &self.name)
            // As a pod's name, without which the vendor's plugin writes no Events.
            .env("HOSTNAME", &self.name)
            .env("HOST_IP", lab::NODE_ADDRESS)
            .env("KUBERNETES_SERVICE_HOST", lab::API_ADDRESS)
            .env("KUBERNETES_SERVICE_PORT", "443")
            // The vendor's images set this.
            .envs(
                matches!(self.side, Side::Vendor(_))
                    .then(|| ("LD_LIBRARY_PATH", format!("/{DRIVER}/lib64/driver"))),
            )
            .envs(self.trace.iter().map(|file| ("NPU_MOCK_TRACE", file)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(logs.join("output"))?)
            .spawn()?;
        let ready = child.stdout.as_mut().context("no output")?.read_u8().await;
        ready.with_context(|| format!("{}: cannot make the container", self.name))?;
        self.cgroup.add(child.id().context("the container ended")?)?;
        let began = Instant::now();
        child.stdin.as_mut().context("no input")?.write_all(b"\n").await?;
        self.programs.push(child);
        Ok(began)
    }

    pub async fn until(&self, what: &str, seen: impl FnMut(&View) -> bool) -> Result<()> {
        match timeout(PATIENCE, self.kubelet.view().wait_for(seen)).await {
            Ok(Ok(_)) => Ok(()),
            _ => bail!("{}: kubelet did not get {what}", self.label()),
        }
    }

    /// A program that has ended would look very thrifty.
    pub fn check_alive(&mut self) -> Result<()> {
        let label = self.label();
        for program in &mut self.programs {
            if let Some(status) = program.try_wait()? {
                bail!("{label}: a program ended with {status}");
            }
        }
        Ok(())
    }

    pub fn label(&self) -> String {
        format!("{} on {}", self.side.name(), self.name)
    }
}
