//! Faults that are raised on the mock, and timed until kubelet has the chip as Unhealthy.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use npu_hal::Severity;
use npu_kubelet::device_plugin::UNHEALTHY;
use npu_kubelet::simulator::View;
use tokio::time::sleep_until;

use crate::codes::HARMFUL;
use crate::machines::chip_of;
use crate::node::{Node, PATIENCE};
use crate::samples::Samples;

#[derive(Default)]
pub struct Timings {
    /// From just before the mock is changed.
    pub whole: Samples,
    /// The part of that which the change took.
    pub raising: Samples,
}

impl Timings {
    /// Gives each chip a fault at its time from now. They come in order, and may overlap.
    pub async fn take(
        &mut self,
        node: &Node,
        schedule: impl IntoIterator<Item = (u32, Duration)>,
        event: bool,
    ) -> Result<()> {
        let (began, mut view) = (Instant::now(), node.kubelet.view());
        let mut schedule = schedule.into_iter().peekable();
        let mut unnoticed = BTreeMap::<u32, Instant>::new();
        let mut last_raised = began;
        while schedule.peek().is_some() || !unnoticed.is_empty() {
            let next = schedule.peek().map_or(last_raised + PATIENCE, |(_, at)| began + *at);
            tokio::select! {
                biased;
                changed = view.changed() => {
                    let now = Instant::now();
                    changed?;
                    let view = view.borrow_and_update();
                    let noticed = unnoticed.extract_if(.., |chip, _| is_unhealthy(&view, *chip));
                    noticed.for_each(|(_, raised)| self.whole.push(now - raised));
                }
                () = sleep_until(next.into()) => {
                    let Some((chip, _)) = schedule.next() else {
                        bail!("{}: chips {:?} stayed healthy", node.label(), unnoticed.keys());
                    };
                    let already = is_unhealthy(&view.borrow(), chip);
                    ensure!(!already, "{}: chip {chip} is unhealthy with no fault", node.label());
                    last_raised = Instant::now();
                    node.machine.raise(chip, HARMFUL, Severity::Critical, event)?;
                    self.raising.push(last_raised.elapsed());
                    unnoticed.insert(chip, last_raised);
                }
            }
        }
        Ok(())
    }
}

pub fn is_unhealthy(view: &View, chip: u32) -> bool {
    let mut devices = view.plugins.values().flat_map(|plugin| &plugin.devices);
    devices.any(|device| device.health == UNHEALTHY && chip_of(&device.id) == Some(chip))
}
