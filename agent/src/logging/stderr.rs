//! Writes the log to standard error without ever waiting for its reader.
//!
//! A line is written at once if there is room, so that a crash loses nothing. If the reader has
//! stopped, as a container runtime on a full disk does, lines are queued for a thread that may wait.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::warn;

/// A pipe that is ready for writing has room for this much.
const PIPE_BUF: usize = 4096;
/// Further lines are dropped, and counted.
const MAX_QUEUED_BYTES: usize = 256 << 10;

#[derive(Clone, Default)]
pub struct NonBlockingStderr(Arc<Mutex<Backlog>>);

#[derive(Default)]
struct Backlog {
    bytes: VecDeque<u8>,
    dropped_lines: u64,
    /// A thread is writing the backlog, so new lines must go behind it.
    draining: bool,
}

impl Write for NonBlockingStderr {
    /// The log calls this once for each line.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = self.backlog();
        let mut rest = line;
        while !backlog.draining && !rest.is_empty() && has_room() {
            let (piece, after) = rest.split_at(rest.len().min(PIPE_BUF));
            io::stderr().write_all(piece)?;
            rest = after;
        }
        if rest.is_empty() {
            return Ok(line.len());
        }
        if backlog.bytes.len() < MAX_QUEUED_BYTES {
            backlog.bytes.extend(rest);
        } else {
            backlog.dropped_lines += 1;
        }
        if !backlog.draining {
            let writer = self.clone();
            thread::Builder::new().name("log".to_owned()).spawn(move || writer.drain())?;
            backlog.draining = true;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NonBlockingStderr {
    fn drain(&self) {
        let lines = loop {
            let mut backlog = self.backlog();
            if backlog.bytes.is_empty() {
                break std::mem::take(&mut *backlog).dropped_lines;
            }
            let bytes = Vec::from(std::mem::take(&mut backlog.bytes));
            drop(backlog);
            let _ = io::stderr().write_all(&bytes);
        };
        if lines > 0 {
            warn!(lines, "log lines were dropped, since nothing was reading the log");
        }
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Also true if a write would fail at once.
fn has_room() -> bool {
    let stderr = io::stderr();
    poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) != Ok(0)
}
