//! Executes the core's orders, and lists the containers for as long as the core wants that.

use std::sync::Arc;

use anyhow::Result;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{
    ContainerAction, ContainerKey, ContainerOrders, ContainerReport, Input, OrderOutcome, Snapshot,
};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::runtimes::{ContainersConfig, Runtimes};

pub async fn recover_containers(
    config: ContainersConfig,
    engine: EngineHandle,
    mut reader: NodeReader,
) -> Result<()> {
    let interval = reader.timing.intervals().container_listing;
    let has_orders = |snapshot: &Arc<Snapshot>| {
        snapshot.containers.as_ref().is_some_and(|view| view.orders.is_some())
    };
    let has_work = |snapshot: &Arc<Snapshot>| {
        has_orders(snapshot) || snapshot.containers.as_ref().is_some_and(|view| view.wants_listing)
    };
    let mut runtimes = Runtimes::new(config);
    loop {
        let snapshot = reader.snapshot.wait_for(has_work).await?.clone();
        let Some(view) = &snapshot.containers else { continue };
        runtimes.set_chips(snapshot.chips.iter().map(|chip| &*chip.device));
        let outcomes = match &view.orders {
            Some(orders) => execute(&runtimes, orders).await,
            None => Vec::new(),
        };
        let tracked: Vec<_> = view.tracked.iter().map(|it| it.key.clone()).collect();
        let listing = runtimes.list(&tracked).await;
        let batch = view.orders.as_ref().map(|orders| orders.number);
        engine.send([Input::Containers(ContainerReport { batch, outcomes, listing })]).await;
        // Once the core has answered, the snapshot no longer has the batch that was just executed.
        engine.ping().await?;
        let _ = timeout(interval, reader.snapshot.wait_for(has_orders)).await;
    }
}

async fn execute(
    runtimes: &Runtimes,
    orders: &ContainerOrders,
) -> Vec<(ContainerKey, OrderOutcome)> {
    let containers = orders.containers.iter().cloned();
    match orders.action {
        ContainerAction::Stop => {
            let stops = containers.map(|order| {
                let runtimes = runtimes.clone();
                async move { (order.key.clone(), runtimes.stop(&order).await) }
            });
            stops.collect::<JoinSet<_>>().join_all().await
        }
        // A container may share the network of one that was started before it.
        ContainerAction::Start => {
            let mut outcomes = Vec::new();
            for order in containers {
                outcomes.push((order.key.clone(), runtimes.start(&order).await));
            }
            outcomes
        }
    }
}
