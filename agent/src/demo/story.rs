//! What the demo does to its server, and what it sees kubelet learn.

use std::time::Duration;

use anyhow::Result;
use npu_hal::Severity;
use npu_hal_mock::{Machine, Process};
use npu_kubelet::device_plugin::HEALTHY;
use npu_kubelet::simulator::Kubelet;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;

const RESOURCE: &str = "huawei.com/Ascend910";
const HBM_ERROR: u32 = 0x80E0_1801;

/// Plays the scenario, and then keeps reporting what kubelet sees. It returns only with an error.
pub async fn play(
    machine: &Machine,
    kubelet: &Kubelet,
    lines: UnboundedSender<String>,
) -> Result<()> {
    let say = |line| {
        // The screen is gone only while the demo stops.
        let _ = lines.send(line);
    };
    tokio::try_join!(narrate_kubelet(kubelet, &say), run_scenario(machine, kubelet, &say))?;
    Ok(())
}

async fn run_scenario(machine: &Machine, kubelet: &Kubelet, say: &impl Fn(String)) -> Result<()> {
    let place = async |pod: &str, count: usize| {
        let (mut ids, _) = match kubelet.admit(pod, RESOURCE, count).await {
            Ok(granted) => granted,
            // The user may have broken chips meanwhile.
            Err(refusal) => {
                say(format!("pod {pod} is refused: {}", refusal.message()));
                return Ok(());
            }
        };
        ids.sort();
        for chip in ids.iter().filter_map(|id| id.rsplit('-').next()?.parse().ok()) {
            let process = Process { pid: 4000 + chip as i32, memory_mb: 52_000, busy: true };
            machine.update_chip(chip, |chip| chip.processes.push(process))?;
        }
        say(format!("pod {pod} asks for {count} and gets {}", ids.join(", ")));
        anyhow::Ok(())
    };
    let pause = |seconds| sleep(Duration::from_secs(seconds));

    kubelet.view().wait_for(|view| !view.lists.is_empty()).await?;
    pause(1).await;
    place("train", 4).await?;
    place("serve", 2).await?;
    pause(2).await;
    say(format!("chip 6 breaks: the driver raises {HBM_ERROR:08X}"));
    machine.raise(6, HBM_ERROR, Severity::Major, true)?;
    pause(2).await;
    place("notebook", 1).await?;
    pause(2).await;
    say("chip 6 is mended, and must now stay well for 5s".to_owned());
    machine.mend(Some(6))
}

async fn narrate_kubelet(kubelet: &Kubelet, say: &impl Fn(String)) -> Result<()> {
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
            say(if unhealthy.is_empty() {
                count
            } else {
                format!("{count}; Unhealthy: {}", unhealthy.join(", "))
            });
            reported = list;
        }
        view.changed().await?;
    }
}
