//! Hands each of the agent's orders to the thread that carries it out, so that none waits for
//! another chip's.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use npu_hal::{Device, DeviceId, Error, ErrorKind};
use serde::{Deserialize, Serialize};

use super::lanes::Lanes;
use super::{partitions_lane, reset};
use npu_agent_model::{Observation, PartitionCommand, ResetCommand};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Start all that is not health.
    TakeOver,
    /// Leave every other chip to a successor.
    ServeOnly(BTreeSet<DeviceId>),
    Reset(ResetCommand),
    Rescan(Vec<Device>),
    Partition(PartitionCommand),
}

/// The answer to an order whose outcome is not known.
pub fn unanswered(order: PartitionCommand, why: &str) -> [Observation; 2] {
    let error = Error::new(ErrorKind::Failed, "partition order", why);
    [
        Observation::Partitions(order.chip().clone(), Err(error.clone())),
        Observation::PartitionDone(order, Err(error)),
    ]
}

pub fn start(lanes: &Arc<Lanes>, lines: impl BufRead + Send + 'static) -> io::Result<()> {
    let (resets, ordered) = mpsc::channel();
    lanes.spawn("resets".to_owned(), |lanes| reset::execute(lanes, ordered))?;
    let mut by_slot = BTreeMap::new();
    for &slot in lanes.chips.keys() {
        let (queue, ordered) = mpsc::channel();
        let name = format!("partitions-{}", slot.0);
        lanes.spawn(name, move |lanes| partitions_lane::run(lanes, slot, &ordered))?;
        by_slot.insert(slot, queue);
    }
    lanes.spawn("orders".to_owned(), move |lanes| {
        for order in lines.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            match order {
                Order::TakeOver => _ = lanes.in_service.set(()),
                Order::ServeOnly(chips) => {
                    lanes.retained.store(true, Ordering::Relaxed);
                    for (slot, lane) in &lanes.chips {
                        let serves = lanes.id(*slot).is_some_and(|id| chips.contains(&id));
                        lane.gate.set_paused(!serves || lanes.is_renumbered());
                    }
                }
                Order::Reset(order) => _ = resets.send(reset::Job::Reset(order)),
                Order::Rescan(chips) => _ = resets.send(reset::Job::Rescan(chips)),
                Order::Partition(order) => {
                    let described = |slot: &_| lanes.chips[slot].device.get().is_some();
                    let slot = lanes.slot(order.chip()).filter(described);
                    if slot.is_none_or(|slot| by_slot[&slot].send(order.clone()).is_err()) {
                        let answer = unanswered(order, "the driver cannot split that chip now");
                        answer.iter().for_each(|it| lanes.reporter.send(it));
                    }
                }
            }
        }
    })
}
