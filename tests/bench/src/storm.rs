//! Fault events at a steady rate, from a thread of their own.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use npu_hal::{Assertion, Severity};
use npu_hal_mock::Machine;

use crate::codes::HARMFUL;
use crate::node::PATIENCE;

const TICK: Duration = Duration::from_millis(1);

/// Ends when dropped, too.
pub struct Storm(Sender<()>, JoinHandle<Result<()>>);

impl Storm {
    /// A fault comes and goes on each of the chips. Only events say so: the mock cannot change
    /// what a poll sees this often.
    pub fn begin(machine: Machine, chips: Range<u32>, per_second: u32) -> Self {
        let (stop, stopped) = mpsc::channel();
        Self(stop, thread::spawn(move || send(&machine, chips, per_second, &stopped)))
    }

    /// Fails if the rate was not kept up until now.
    pub fn end(self) -> Result<()> {
        drop(self.0);
        self.1.join().map_err(|_| anyhow!("the storm panicked"))?
    }
}

fn send(machine: &Machine, chips: Range<u32>, per_second: u32, stop: &Receiver<()>) -> Result<()> {
    let turn = |assertion| chips.clone().map(move |chip| (chip, assertion));
    let mut events = turn(Assertion::Raised).chain(turn(Assertion::Recovered)).cycle();
    let (began, mut sent) = (Instant::now(), 0);
    let due = || (began.elapsed().as_secs_f64() * f64::from(per_second)) as usize;
    while stop.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        ensure!(began.elapsed() < PATIENCE, "the measurements outlasted the storm");
        for (chip, assertion) in events.by_ref().take(due() - sent) {
            machine.emit(chip, HARMFUL, Severity::Critical, assertion)?;
            sent += 1;
        }
    }
    ensure!(sent >= due() / 100 * 95, "could not send {per_second} events a second");
    Ok(())
}
