//! The probe's end of its socket.
//!
//! Waking the agent costs more than most driver calls, so routine reports are queued and sent in
//! batches. An urgent report is sent at once, behind all that is queued, so the order is kept.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use npu_agent_model::{Observation, Uptime};

use crate::process_group::kill_own;
use crate::protocol::Report;

/// The queued reports of a large node go out in pieces of about this size.
const MAX_QUEUED_BYTES: usize = 32 << 10;

pub struct Reporter {
    socket: UnixStream,
    queued: Mutex<Vec<u8>>,
    batch_started: Condvar,
}

impl Reporter {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, queued: Mutex::default(), batch_started: Condvar::new() }
    }

    /// Sends the report at once. If the agent cannot be reached, the probe kills itself.
    pub fn send(&self, observation: &Observation) {
        self.report(observation, true);
    }

    /// Queues a routine report for [`Self::send_batches`], or for the next [`Self::send`].
    pub fn queue(&self, observation: &Observation) {
        self.report(observation, false);
    }

    /// Callers treat the first reading of each group as `urgent`. If it were queued, a later call
    /// that always crashes the probe would keep it from ever being sent.
    pub fn report(&self, observation: &Observation, urgent: bool) {
        self.add((observation, None), urgent);
    }

    pub fn report_poll(&self, health: &Observation, began: Uptime, urgent: bool) {
        self.add((health, Some(began)), urgent);
    }

    fn add(&self, report: Report<&Observation>, urgent: bool) {
        let mut queued = self.queued();
        let was_empty = queued.is_empty();
        append(&mut queued, report);
        if urgent || queued.len() >= MAX_QUEUED_BYTES {
            self.flush(&mut queued);
        } else if was_empty {
            drop(queued);
            self.batch_started.notify_one();
        }
    }

    /// Sends each queued report at most `delay` after it was queued.
    pub fn send_batches(&self, delay: Duration) -> ! {
        loop {
            let queued = self.batch_started.wait_while(self.queued(), |lines| lines.is_empty());
            drop(queued);
            sleep(delay);
            self.flush(&mut self.queued());
        }
    }

    fn queued(&self) -> MutexGuard<'_, Vec<u8>> {
        self.queued.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn flush(&self, queued: &mut Vec<u8>) {
        if (&self.socket).write_all(queued).is_err() {
            kill_own();
        }
        queued.clear();
    }
}

fn append(lines: &mut Vec<u8>, report: Report<&Observation>) {
    if serde_json::to_writer(&mut *lines, &report).is_err() {
        kill_own();
    }
    lines.push(b'\n');
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn an_urgent_report_is_sent_behind_the_queued_ones() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        let reporter = Reporter::new(ours);
        let mut lines = BufReader::new(theirs).lines();
        reporter.queue(&Observation::Conflict("first".into()));
        assert!(lines.next().unwrap().is_err());
        reporter.send(&Observation::Conflict("second".into()));
        for word in ["first", "second"] {
            assert!(lines.next().unwrap().unwrap().contains(word));
        }
    }
}
