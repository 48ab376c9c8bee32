//! The process between the agent and a test's program.
//!
//! The agent stops it by closing its standard input, which also happens when the agent is killed.
//! It answers on its standard output, with a line of JSON for each [`Message`].

use std::fs;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, close, getpid};
use npu_agent_model::ProgramEnd;
use serde::{Deserialize, Serialize};

use super::host;
use super::output::OutputTail;
use super::processes::descendants;

const OOM_SCORE: &str = "/proc/self/oom_score_adj";
/// The pause between two rounds of killing doubles from the first of these to the second.
const FIRST_KILL_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_KILL_PAUSE: Duration = Duration::from_secs(1);
/// A pipe holds at most this much, unless root has raised the limit.
const MAX_PIPE_BYTES: u64 = 1 << 20;

#[derive(Clone, clap::Args)]
pub struct Target {
    pub host_root: PathBuf,
    /// A path on the host.
    pub program: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The program leads the process group with this id.
    Started(i32),
    /// All of the test's processes have gone.
    Ended { end: ProgramEnd, output: String },
}

/// The program gets this process's environment.
pub fn keep(target: &Target) -> Result<()> {
    let mut output = OutputTail::default();
    let end =
        run(target, &mut output).unwrap_or_else(|error| ProgramEnd::NoStatus(format!("{error:#}")));
    send(&Message::Ended { end, output: output.text() });
    Ok(())
}

/// This fails only if the agent has gone.
fn send(message: &Message) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

fn run(target: &Target, output: &mut OutputTail) -> Result<ProgramEnd> {
    close_inherited_descriptors().context("cannot close the agent's descriptors")?;
    set_child_subreaper(true).context("cannot become a subreaper")?;
    let path = host::enter(&target.host_root, &target.program)?;
    let (program, mut pipe) =
        start(&path).with_context(|| format!("cannot start {}", target.program.display()))?;
    send(&Message::Started(program.as_raw()));
    let end = watch(program, &mut pipe, output);
    kill_descendants();
    let mut rest = Vec::new();
    // The pipe does not block. An error means that a process outside the test still has it open.
    let _ = pipe.take(MAX_PIPE_BYTES).read_to_end(&mut rest);
    output.add(&rest);
    end
}

/// Whatever started the agent may have left it descriptors that survive `exec`, such as a lock.
fn close_inherited_descriptors() -> io::Result<()> {
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<RawFd> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // One of them was the listing's own, and is closed already.
        let _ = close(descriptor);
    }
    Ok(())
}

fn start(path: &Path) -> io::Result<(Pid, PipeReader)> {
    let (reader, writer) = io::pipe()?;
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut command = Command::new(path);
    // In a group of its own, a script's `kill 0` does not reach the keeper.
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    // Kubelet shields the agent from the kernel's OOM killer. A test that inherited this could fill
    // the host's memory and have healthy jobs killed in its place.
    let own_score = fs::read(OOM_SCORE);
    let _ = fs::write(OOM_SCORE, "1000");
    let child = command.spawn();
    let _ = own_score.and_then(|score| fs::write(OOM_SCORE, score));
    Ok((Pid::from_raw(child?.id().cast_signed()), reader))
}

/// Returns when the program has ended, or must be stopped.
fn watch(program: Pid, pipe: &mut PipeReader, output: &mut OutputTail) -> Result<ProgramEnd> {
    // These are blocked only now, since the program would inherit the mask.
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let (signals, agent) = (SignalFd::new(&signals)?, io::stdin());
    let (mut pipe_is_open, mut piece) = (true, [0; 16 << 10]);
    loop {
        if let Some(end) = reap(program)? {
            return Ok(end);
        }
        let mut sources = [agent.as_fd(), signals.as_fd(), pipe.as_fd()]
            .map(|source| PollFd::new(source, PollFlags::POLLIN));
        let watched = if pipe_is_open { 3 } else { 2 };
        match poll(&mut sources[..watched], PollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            polled => polled?,
        };
        let [is_stopped, has_signal, has_output] = sources.map(|source| source.any() == Some(true));
        let signal = if has_signal { signals.read_signal()? } else { None };
        if is_stopped || signal.is_some_and(|signal| signal.ssi_signo != Signal::SIGCHLD as u32) {
            return Ok(ProgramEnd::NoStatus("the test was stopped".to_owned()));
        }
        if has_output && let Ok(count) = pipe.read(&mut piece) {
            pipe_is_open = count > 0;
            output.add(&piece[..count]);
        }
    }
}

/// Collects the children that have ended, and returns the program's end if it is among them.
fn reap(program: Pid) -> Result<Option<ProgramEnd>> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return Ok(None),
            Ok(WaitStatus::Exited(pid, status)) if pid == program => {
                return Ok(Some(ProgramEnd::Exited(status)));
            }
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == program => {
                return Ok(Some(ProgramEnd::NoStatus(format!("{signal} ended the program"))));
            }
            Ok(_) => {}
            // nix has no name for a real-time signal, and does not say which child it ended.
            Err(Errno::EINVAL) if kill(program, None).is_ok() => {}
            Err(Errno::EINVAL) => {
                return Ok(Some(ProgramEnd::NoStatus("a signal ended the program".to_owned())));
            }
            Err(error) => return Err(error).context("cannot wait for the program"),
        }
    }
}

/// A process that is stuck in the driver keeps this from returning. That is intended: the chip is
/// not free, and no further test may start beside it.
fn kill_descendants() {
    let mut pause = FIRST_KILL_PAUSE;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => return,
            Ok(WaitStatus::StillAlive) => {
                for pid in descendants(getpid()) {
                    let _ = kill(pid, Signal::SIGKILL);
                }
                sleep(pause);
                pause = (pause * 2).min(LONGEST_KILL_PAUSE);
            }
            _ => {}
        }
    }
}
