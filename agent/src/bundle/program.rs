//! Runs one of the host's programs.

use std::ffi::OsStr;
use std::io;
use std::process::{ExitStatus, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use npu_agent_model::abridged;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;

/// The driver's library runs other programs through a shell.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Output {
    /// Standard output and standard error, as a terminal would show them.
    pub text: String,
    /// `None` if it was killed for printing too much.
    pub status: Option<ExitStatus>,
}

impl Output {
    pub fn first_line(&self) -> String {
        abridged(self.text.trim_start().lines().next().unwrap_or_default())
    }
}

/// Kills a program, and whatever it has started, when dropped.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = killpg(leader, Signal::SIGKILL);
        }
    }
}

/// The program is killed if the future is dropped, which is how a deadline ends it. Nothing waits
/// for that, since it may be stuck in the kernel. It gets none of our environment to print.
pub async fn run(
    mut command: Command,
    library_path: Option<&OsStr>,
    max_bytes: u64,
) -> io::Result<Output> {
    let (reader, writer) = io::pipe()?;
    command.env_clear().env("PATH", PATH).envs(library_path.map(|path| ("LD_LIBRARY_PATH", path)));
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    let mut child = command.spawn()?;
    let _group = ProcessGroup(child.id().map(|id| Pid::from_raw(id.cast_signed())));
    // It holds the pipe's writing end, so the output would never end.
    drop(command);

    let mut bytes = Vec::new();
    pipe::Receiver::from_owned_fd(reader.into())?.take(max_bytes).read_to_end(&mut bytes).await?;
    let status = if (bytes.len() as u64) < max_bytes {
        Some(child.wait().await?)
    } else {
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
        None
    };
    Ok(Output { text: String::from_utf8_lossy(&bytes).into_owned(), status })
}
