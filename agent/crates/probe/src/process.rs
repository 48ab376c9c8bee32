//! One probe, as the agent sees it.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::Instant;
use tokio_stream::StreamExt;
use tokio_util::codec::{FramedRead, LinesCodec};
use tracing::info;

use super::orders::Order;
use super::{ProbeConfig, open, process_group};
use npu_agent_model::{Observation, Discovery};

const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_UNREAD: usize = 1024;
const MAX_OUTPUT_LINE_BYTES: u64 = 1024;
const MAX_OUTPUT_LINES_PER_MINUTE: u32 = 60;

pub struct Probe {
    child: Child,
    messages: FramedRead<UnixStream, LinesCodec>,
    /// Kept apart from `child`, which forgets its id once it has been reaped.
    group: Option<Pid>,
    pub started: Instant,
    pub last_heard: Instant,
    /// The latest that it has sent.
    pub roster: Option<Discovery>,
    /// It was ordered to reset chips, and has not reported the outcome.
    pub resetting: bool,
}

/// The next observation of a probe, or never if there is no probe.
pub async fn next_of(probe: &mut Option<Probe>) -> Option<Observation> {
    match probe {
        Some(probe) => probe.next().await,
        None => std::future::pending().await,
    }
}

impl Probe {
    pub fn spawn(assignment: &ProbeConfig) -> Result<Self> {
        let (mut ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        writeln!(ours, "{}", serde_json::to_string(assignment)?)?;
        ours.set_nonblocking(true)?;
        let (output, printed) = std::io::pipe()?;
        // This path still works after the file has been replaced, so both ends are one version.
        let child = Command::new("/proc/self/exe")
            .arg0("npu-agent")
            .arg("probe")
            .env("LD_LIBRARY_PATH", open::library_path(assignment)?)
            // glibc would give each of the many threads a heap of its own.
            .env("MALLOC_ARENA_MAX", "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(printed.try_clone()?)
            .stderr(printed)
            // Out of reach of Ctrl-C, which would look like a crash.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        tokio::spawn(log_output(pipe::Receiver::from_owned_fd(output.into())?));
        let codec = LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES);
        let messages = FramedRead::new(UnixStream::from_std(ours)?, codec);
        let group = child.id().map(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self {
            child,
            messages,
            group,
            started: Instant::now(),
            last_heard: Instant::now(),
            roster: None,
            resetting: false,
        })
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// `None` once the probe has ended, or makes no sense. Safe to cancel.
    pub async fn next(&mut self) -> Option<Observation> {
        let observation = serde_json::from_str(&self.messages.next().await?.ok()?).ok()?;
        self.last_heard = Instant::now();
        match &observation {
            Observation::Discovery(roster) => self.roster = Some(roster.clone()),
            Observation::Reset(_) => self.resetting = false,
            _ => {}
        }
        Some(observation)
    }

    pub async fn order(&mut self, order: &Order) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        self.messages.get_mut().write_all(line.as_bytes()).await?;
        self.resetting |= matches!(order, Order::Reset(_));
        Ok(())
    }

    /// What the probe has sent so far, without waiting for more.
    pub async fn unread(&mut self) -> Vec<Observation> {
        let mut unread = Vec::new();
        while unread.len() < MAX_UNREAD
            && let Ok(Some(observation)) = tokio::time::timeout(Duration::ZERO, self.next()).await
        {
            unread.push(observation);
        }
        unread
    }

    /// How the probe ended, after [`Self::next`] has given `None`.
    pub async fn ending(&mut self) -> String {
        let ended = tokio::time::timeout(Duration::from_millis(200), self.child.wait()).await;
        // At once, since the id of an empty group may be given to another.
        self.kill_group();
        match ended {
            Ok(Ok(status)) => format!("the driver's process ended ({status})"),
            _ => "the driver's process stopped reporting".to_owned(),
        }
    }

    /// Kills the probe. One that is stuck in the kernel may outlive this for long.
    pub async fn end(mut self) {
        self.kill_group();
        let _ = self.child.kill().await;
    }

    fn kill_group(&mut self) {
        if let Some(leader) = self.group.take() {
            process_group::kill(leader);
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.kill_group();
    }
}

/// What the driver prints becomes log entries, so that it cannot break or forge ours.
async fn log_output(output: pipe::Receiver) {
    let mut output = BufReader::new(output);
    let (mut minute, mut lines) = (Instant::now(), 0u32);
    let mut line = Vec::new();
    while let Ok(1..) = (&mut output).take(MAX_OUTPUT_LINE_BYTES).read_until(b'\n', &mut line).await
    {
        if minute.elapsed().as_secs() >= 60 {
            (minute, lines) = (Instant::now(), 0);
        }
        lines = lines.saturating_add(1);
        if lines <= MAX_OUTPUT_LINES_PER_MINUTE {
            info!(text = String::from_utf8_lossy(&line).trim_end(), "the driver printed");
        }
        line.clear();
    }
}
