//! The mock's own share of a fault event's time, with the harness as the only subscriber.

use std::path::Path;
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use npu_hal::Severity;
use npu_hal_mock::{Machine, open_backend};

use crate::codes::HARMFUL;
use crate::machines::TRAINING;
use crate::node::PATIENCE;
use crate::samples::Samples;

/// Long enough for the caches to cool, as they do between the faults that are timed.
const PAUSE: Duration = Duration::from_millis(200);

/// From just before the mock is changed until it calls back. Once in a process, as for any driver.
pub fn time() -> Result<Samples> {
    let folder = Path::new("/run/delivery");
    let machine = Machine::create(folder, &TRAINING.machine_file()?)?;
    let backend = open_backend(folder, Default::default())?;
    let (sender, calls) = mpsc::channel();
    backend.subscribe(Box::new(move |_, _| {
        let _ = sender.send(Instant::now());
    }))?;
    let mut samples = Samples::default();
    for chip in &machine.spec().chips {
        sleep(PAUSE);
        let began = Instant::now();
        machine.raise(chip.physical.into(), HARMFUL, Severity::Critical, true)?;
        samples.push(calls.recv_timeout(PATIENCE)? - began);
    }
    Ok(samples)
}
