//! The probe's end of its socket. Waking the agent costs more than most driver calls, so routine
//! reports wait a moment for each other. News never waits, and nothing overtakes anything.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use super::process_group::kill_own;
use npu_agent_model::Observation;

/// The waiting reports of a large node go out in pieces of about this size.
const MAX_WAITING_BYTES: usize = 32 << 10;

pub struct Reporter {
    socket: UnixStream,
    waiting: Mutex<Vec<u8>>,
    posted: Condvar,
}

impl Reporter {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, waiting: Mutex::default(), posted: Condvar::new() }
    }

    pub fn send(&self, observation: &Observation) {
        let mut waiting = self.waiting();
        append(&mut waiting, observation);
        self.flush(&mut waiting);
    }

    /// Leaves a routine report for [`Self::collect`], or for the next news.
    pub fn post(&self, observation: &Observation) {
        let mut waiting = self.waiting();
        let first = waiting.is_empty();
        append(&mut waiting, observation);
        if waiting.len() >= MAX_WAITING_BYTES {
            self.flush(&mut waiting);
        } else if first {
            drop(waiting);
            self.posted.notify_one();
        }
    }

    /// The first reading of its kind is `urgent` too, so that a later call which always crashes
    /// cannot take it along.
    pub fn report(&self, observation: &Observation, urgent: bool) {
        if urgent { self.send(observation) } else { self.post(observation) }
    }

    /// Sends what is posted, at most `delay` after it was.
    pub fn collect(&self, delay: Duration) -> ! {
        loop {
            drop(self.posted.wait_while(self.waiting(), |lines| lines.is_empty()));
            sleep(delay);
            self.flush(&mut self.waiting());
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Vec<u8>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn flush(&self, waiting: &mut Vec<u8>) {
        (&self.socket).write_all(waiting).unwrap_or_else(|_| kill_own());
        waiting.clear();
    }
}

fn append(lines: &mut Vec<u8>, observation: &Observation) {
    serde_json::to_writer(&mut *lines, observation).unwrap_or_else(|_| kill_own());
    lines.push(b'\n');
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn news_takes_the_reports_that_wait_before_it() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        let (reporter, mut lines) = (Reporter::new(ours), BufReader::new(theirs).lines());
        reporter.post(&Observation::Conflict("first".into()));
        assert!(lines.next().unwrap().is_err());
        reporter.send(&Observation::Conflict("second".into()));
        for word in ["first", "second"] {
            assert!(lines.next().unwrap().unwrap().contains(word));
        }
    }
}
