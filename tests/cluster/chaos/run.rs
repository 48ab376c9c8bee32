//! What all threads of a run share: the node, the expectations, the log and the counts.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::TICK;
use super::expected::Expected;
use super::testbed::Testbed;

/// The limit of every wait. It allows for overlapping failures on a starved machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

pub struct Run {
    pub bed: Testbed,
    began: Instant,
    expected: Mutex<Expected>,
    counts: Mutex<BTreeMap<String, u64>>,
}

impl Run {
    pub fn new(bed: Testbed) -> Self {
        let (expected, counts) = Default::default();
        Self { bed, began: Instant::now(), expected, counts }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn expected(&self) -> MutexGuard<'_, Expected> {
        self.expected.lock().unwrap()
    }

    pub fn count(&self, what: &str) {
        *self.counts.lock().unwrap().entry(what.to_owned()).or_default() += 1;
    }

    pub fn say(&self, what: &str) {
        println!("{:7.1} s  {what}", self.elapsed().as_secs_f64());
    }

    pub fn step(&self, kind: &str, detail: &str) {
        self.count(&format!("step: {kind}"));
        self.say(&format!("{kind} {detail}"));
    }

    pub fn check(&self, invariant: &str, holds: bool, evidence: impl FnOnce() -> String) {
        self.count(&format!("check: {invariant}"));
        if !holds {
            self.fail(&format!("not true that {invariant}: {}", evidence()));
        }
    }

    pub fn wait_for<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(value) = attempt() {
                return value;
            }
            if Instant::now() > deadline {
                self.fail(&format!("timed out waiting for {what}"));
            }
            sleep(TICK * 2);
        }
    }

    /// Runs an operator's command until the agent confirms it.
    pub fn command(&self, line: &str) {
        self.wait_for(&format!("`{line}`"), || self.bed.command(line).ok());
    }

    /// The evidence is gathered now, since the failures under way go on after a panic.
    fn fail(&self, message: &str) -> ! {
        self.say("a check has failed");
        let status = self.bed.command("status").unwrap_or_else(|error| error);
        let newest_logs = "ls -tr /var/log/pods/*npu-agent*/*/*.log | xargs tail -n 150";
        let log = self.bed.node.try_sh(newest_logs).unwrap_or_default();
        panic!("{log}\n{status}\n{message}");
    }

    pub fn print_counts(&self) {
        for (what, count) in self.counts.lock().unwrap().iter() {
            println!("{count:9}  {what}");
        }
    }
}
