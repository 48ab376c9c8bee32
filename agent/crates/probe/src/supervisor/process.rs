//! One probe, as the agent sees it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use nix::unistd::Pid;
use npu_agent_model::{Discovery, Observation};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::Instant;
use tracing::info;

use super::channel::{Channel, SendError};
use crate::process_group;
use crate::protocol::{DriverCommand, ProbeConfig};

const MAX_UNREAD_MESSAGES: usize = 1024;
const MAX_OUTPUT_LINE_BYTES: u64 = 1024;
const MAX_OUTPUT_LINES_PER_MINUTE: u32 = 60;
/// How long a probe that has closed its socket has to exit, before it counts as still running.
const EXIT_WAIT: Duration = Duration::from_millis(200);

pub struct Probe {
    child: Child,
    channel: Channel,
    /// The probe's process group. `child` cannot supply it, since it forgets its id once reaped.
    group: Option<Pid>,
    pub started: Instant,
    pub last_message: Instant,
    /// The latest discovery that the probe has sent.
    pub discovery: Option<Discovery>,
    /// The probe was sent a reset, and has not reported the outcome.
    pub resetting: bool,
}

/// [`Probe::next`] of an optional probe. Without a probe, it never returns.
pub async fn next_observation(probe: &mut Option<Probe>) -> Option<Observation> {
    match probe {
        Some(probe) => probe.next().await,
        None => std::future::pending().await,
    }
}

impl Probe {
    pub fn spawn(config: &ProbeConfig, library_path: &OsStr) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = Channel::new(ours)?;
        channel.send(config)?;
        let (output_reader, output_writer) = io::pipe()?;
        // This path still works after the file has been replaced, so both ends are one version.
        let child = Command::new("/proc/self/exe")
            .arg0("npu-agent")
            .arg("probe")
            .env("LD_LIBRARY_PATH", library_path)
            // glibc would give each of the many threads a heap of its own.
            .env("MALLOC_ARENA_MAX", "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(output_writer.try_clone()?)
            .stderr(output_writer)
            // In a group of its own the probe does not get Ctrl-C, which would look like a crash.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        tokio::spawn(log_output(pipe::Receiver::from_owned_fd(output_reader.into())?));
        let group = child.id().map(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self {
            child,
            channel,
            group,
            started: Instant::now(),
            last_message: Instant::now(),
            discovery: None,
            resetting: false,
        })
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// `None` once the probe has ended, or has sent a line that cannot be parsed. Safe to cancel.
    pub async fn next(&mut self) -> Option<Observation> {
        let observation = self.channel.next().await?;
        self.last_message = Instant::now();
        match &observation {
            Observation::Discovery(discovery) => self.discovery = Some(discovery.clone()),
            Observation::Reset(_) => self.resetting = false,
            _ => {}
        }
        Some(observation)
    }

    /// See [`Channel::distrust_earlier_polls`].
    pub fn distrust_earlier_polls(&mut self) {
        self.channel.distrust_earlier_polls();
    }

    pub fn send(&mut self, command: &DriverCommand) -> Result<(), SendError> {
        self.channel.send(command)?;
        self.resetting |= matches!(command, DriverCommand::Reset(_));
        Ok(())
    }

    /// What the probe has sent so far, without waiting for more.
    pub async fn take_unread(&mut self) -> Vec<Observation> {
        let mut unread = Vec::new();
        while unread.len() < MAX_UNREAD_MESSAGES
            && let Ok(Some(observation)) = tokio::time::timeout(Duration::ZERO, self.next()).await
        {
            unread.push(observation);
        }
        unread
    }

    /// How the probe ended, after [`Self::next`] has given `None`.
    pub async fn exit_reason(&mut self) -> String {
        let ended = tokio::time::timeout(EXIT_WAIT, self.child.wait()).await;
        // This cannot wait, since the kernel may reuse the id of an empty group.
        self.kill_group();
        match ended {
            Ok(Ok(status)) => format!("the driver's process ended ({status})"),
            _ => "the driver's process stopped reporting".to_owned(),
        }
    }

    /// Kills the probe and waits for it to end, which can take long if it is stuck in the kernel.
    pub async fn kill(mut self) {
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

/// Logs each line that the driver prints as a field, so that it cannot break or forge log entries.
async fn log_output(output: pipe::Receiver) {
    let mut output = BufReader::new(output);
    let mut minute_started = Instant::now();
    let mut lines_this_minute = 0u32;
    let mut line = Vec::new();
    while let Ok(1..) = (&mut output).take(MAX_OUTPUT_LINE_BYTES).read_until(b'\n', &mut line).await
    {
        if minute_started.elapsed().as_secs() >= 60 {
            minute_started = Instant::now();
            lines_this_minute = 0;
        }
        lines_this_minute = lines_this_minute.saturating_add(1);
        if lines_this_minute <= MAX_OUTPUT_LINES_PER_MINUTE {
            info!(text = String::from_utf8_lossy(&line).trim_end(), "the driver printed");
        }
        line.clear();
    }
}
