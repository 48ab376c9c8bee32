//! What the demo does to its server, and what it sees the agent and kubelet do.

use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::NodeReader;
use npu_agent_model::Transition;
use npu_hal::Severity;
use npu_kubelet::device_plugin::HEALTHY;
use npu_kubelet::simulator::Kubelet;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::sleep;

use super::cluster::{Cluster, RESOURCE};
use super::screen::Narrator;

/// A reset cures it.
const HBM_FAILURE: u32 = 0x80E1_8000;
const BROKEN_CHIP: u32 = 5;
const PAUSE: Duration = Duration::from_millis(1500);

/// Plays the scenario, and then keeps reporting what happens. It returns only with an error.
pub async fn play(cluster: &Cluster<'_>) -> Result<()> {
    tokio::try_join!(
        narrate_kubelet(cluster.kubelet, cluster.narrator),
        narrate_repair(&cluster.reader, cluster.narrator),
        cluster.serve_agent(),
        run_scenario(cluster),
    )?;
    Ok(())
}

async fn run_scenario(cluster: &Cluster<'_>) -> Result<()> {
    let Cluster { machine, kubelet, narrator, reader, .. } = cluster;
    let start_workloads = async || {
        cluster.start("train", 4).await?;
        cluster.start("serve", 2).await
    };
    kubelet.view().wait_for(|view| !view.lists.is_empty()).await?;
    start_workloads().await?;
    sleep(PAUSE).await;
    narrator.say(format!("chip {BROKEN_CHIP} breaks: the driver raises {HBM_FAILURE:08X}"));
    machine.raise(BROKEN_CHIP, HBM_FAILURE, Severity::Major, true)?;

    let mut snapshots = reader.snapshot.clone();
    snapshots.wait_for(|snapshot| !snapshot.evictions.recent.is_empty()).await?;
    sleep(PAUSE).await;
    narrator.say("a reset would hit all 8 chips, so it waits until the work is done".to_owned());
    sleep(PAUSE).await;
    narrator.say("the work is done".to_owned());
    cluster.stop("train").await?;
    cluster.stop("serve").await?;

    snapshots.wait_for(|snapshot| snapshot.chips.iter().all(|chip| chip.offered())).await?;
    narrator.say("every chip is offered again, with no operator's help".to_owned());
    sleep(PAUSE).await;
    start_workloads().await
}

async fn narrate_repair(reader: &NodeReader, narrator: &Narrator) -> Result<()> {
    let mut transitions = reader.transitions();
    loop {
        let batch = match transitions.recv().await {
            Err(RecvError::Lagged(_)) => continue,
            received => received?,
        };
        for transition in batch.iter() {
            match transition {
                Transition::ResetEnded { chip, outcome } => {
                    narrator.say(format!("the reset of {chip}: {}", <&str>::from(outcome)));
                }
                Transition::TestEnded { chip, result } => {
                    narrator.say(format!("the test of {chip}: {}", result.outcome.name()));
                }
                _ => {}
            }
        }
    }
}

async fn narrate_kubelet(kubelet: &Kubelet, narrator: &Narrator) -> Result<()> {
    let mut view = kubelet.view();
    let mut reported = Vec::new();
    loop {
        let list =
            view.borrow_and_update().lists.last().map(|(_, list)| list.clone()).unwrap_or_default();
        if list != reported {
            let unhealthy: Vec<_> = list
                .iter()
                .filter(|device| device.health != HEALTHY)
                .map(|device| device.id.as_str())
                .collect();
            let count = format!(
                "kubelet has {} of {} {RESOURCE} allocatable",
                list.len() - unhealthy.len(),
                list.len()
            );
            narrator.say(if unhealthy.is_empty() {
                count
            } else {
                format!("{count}; Unhealthy: {}", unhealthy.join(", "))
            });
            reported = list;
        }
        view.changed().await?;
    }
}
