//! The node's drivers, each under a supervisor of its own.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use npu_hal::Host;
use npu_hal::ascend::Ascend;
use npu_hal::pci::Pci;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::supervisor::{self, Change};
use crate::config::{BackendChoice, Settings};
use npu_agent_model::{BackendKind, PartitionCommand, ResetCommand};
use npu_agent_engine::EngineHandle;
use npu_agent_engine::NodeReader;

/// Whether the host plainly has nothing for a driver. A host that cannot be seen is a failure
/// instead, and so is the lack of an Ascend driver that was asked for by name.
pub fn is_absent(driver: BackendKind, settings: &Settings) -> bool {
    let host = Host::new(&settings.host_root);
    settings.host_root.is_dir()
        && match driver {
            BackendKind::Ascend => {
                settings.backend == BackendChoice::Auto
                    && settings.driver_library.is_none()
                    && !Ascend::is_present(&host)
            }
            BackendKind::Pci => !Pci::is_present(&host, &settings.pci),
            _ => false,
        }
}

/// Hands each order to the supervisor of its chip's driver.
pub async fn supervise(
    settings: Settings,
    mut resets: mpsc::UnboundedReceiver<ResetCommand>,
    mut partition_orders: mpsc::UnboundedReceiver<PartitionCommand>,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    let (mut supervisors, mut queues) = (JoinSet::new(), BTreeMap::new());
    for driver in settings.drivers() {
        let (queue, orders) = mpsc::unbounded_channel();
        queues.insert(driver, queue);
        supervisors.spawn(supervisor::run(
            driver,
            settings.clone(),
            orders,
            engine.clone(),
            reader.clone(),
        ));
    }
    loop {
        let (chip, order) = tokio::select! {
            Some(order) = resets.recv() => (order.target.clone(), Change::Reset(order)),
            Some(order) = partition_orders.recv() => (order.chip().clone(), Change::Partition(order)),
            Some(ended) = supervisors.join_next() => return ended?,
            else => bail!("no driver is supervised"),
        };
        // Any probe refuses an order for a chip that has been forgotten meanwhile.
        let own = reader.current().chip(&chip).and_then(|it| queues.get(&it.device.backend));
        if let Some(queue) = own.or(queues.values().next()) {
            let _ = queue.send(order);
        }
    }
}
