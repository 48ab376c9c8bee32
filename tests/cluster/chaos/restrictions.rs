//! Checks that a chip which must not be offered is not offered anywhere.
//!
//! Each check reads its evidence first and the restrictions afterwards. A restriction that began
//! before the evidence and is still in force after it must show in the evidence.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::Chips;
use super::admin::has_reason;
use super::api::{Report, items, numbers};
use super::expected::Restriction;
use super::processes::Container;
use super::run::Run;
use crate::node::ASCEND910;

/// A record that is dated this long after a restriction was made from a state that had it.
const IN_FLIGHT: Duration = Duration::from_secs(2);
/// The agent can take this long to learn that a pod has ended.
const POD_END_LAG: Duration = Duration::from_secs(5);

/// The restrictions that began before `time` and are still in force, each with its start.
pub fn in_force(run: &Run, time: SystemTime) -> Vec<(u32, Restriction, SystemTime)> {
    let all = run.expected().restrictions.clone();
    let all = all.into_iter().map(|((chip, restriction), since)| (chip, restriction, since));
    all.filter(|(chip, restriction, since)| {
        let has_ended =
            *restriction == Restriction::NeedsTest && run.bed.has_passed_since(*chip, *since);
        *since < time && !has_ended
    })
    .collect()
}

pub fn check_new_container(run: &Run, container: &Container, pod_created: SystemTime) {
    for (chip, restriction, _) in in_force(run, pod_created) {
        let invariant = format!("no new pod gets a chip with {restriction:?}");
        run.check(&invariant, !container.chips.contains(&chip), || format!("{container:?}"));
    }
}

pub fn check_report(run: &Run, report: &Report) {
    let not_offered = &report.list("-Unhealthy") | &report.list("-Recovering");
    for (chip, restriction, _) in in_force(run, report.written - IN_FLIGHT) {
        let listed =
            if restriction == Restriction::Separation { &report.separated } else { &not_offered };
        let holds = listed.contains(&chip) && !report.list("").contains(&chip);
        run.check(&format!("the ConfigMap offers no chip with {restriction:?}"), holds, || {
            format!("chip {chip} has it, and {listed:?} are listed")
        });
    }
}

pub fn check_status(run: &Run) {
    let asked = SystemTime::now();
    let Some(status) = run.bed.status() else { return };
    for (chip, restriction, _) in in_force(run, asked) {
        let shown = &status["chips"][chip as usize];
        let holds = shown["offered"] == false
            && restriction.reason().is_none_or(|reason| has_reason(&status, chip, reason));
        run.check(&format!("status offers no chip with {restriction:?}"), holds, || {
            shown.to_string()
        });
    }
}

pub fn check_driver_is_closed(run: &Run) {
    let Some(since) = run.expected().paused_since() else { return };
    let users = run.bed.driver_users();
    if run.expected().paused_since() == Some(since) {
        run.check("a paused agent has the driver closed", users.is_empty(), || {
            format!("the processes {users:?} have it open")
        });
    }
}

/// Checks what kubelet has on disk about its ids.
#[derive(Default)]
pub struct KubeletCheck {
    /// When kubelet was last seen to have given out each chip.
    last_allocated: BTreeMap<u32, SystemTime>,
}

impl KubeletCheck {
    pub fn check(&mut self, run: &Run) {
        let Some(Checkpoint { written, healthy, allocated }) = read_checkpoint(run) else { return };
        self.last_allocated.extend(allocated.iter().map(|chip| (*chip, SystemTime::now())));
        for (chip, restriction, since) in in_force(run, written - IN_FLIGHT) {
            // A withheld chip stays Healthy for its pod, and an agent that is not running cannot
            // end that. The comparison of views after the round covers these chips.
            let last_allocated = self.last_allocated.get(&chip);
            let had_pod = last_allocated.is_some_and(|at| *at + POD_END_LAG >= since);
            if had_pod && restriction != Restriction::Separation {
                continue;
            }
            let invariant = format!("kubelet offers no chip with {restriction:?}");
            run.check(&invariant, !healthy.contains(&chip), || {
                format!("chip {chip} has it, and {healthy:?} are Healthy")
            });
        }
    }
}

struct Checkpoint {
    written: SystemTime,
    healthy: Chips,
    allocated: Chips,
}

fn read_checkpoint(run: &Run) -> Option<Checkpoint> {
    let path = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    let file = fs::File::open(run.bed.root.join(path)).ok()?;
    let written = file.metadata().ok()?.modified().ok()?;
    let record: Value = serde_json::from_str(&std::io::read_to_string(file).ok()?).ok()?;
    let ids = items(&record["Data"]["RegisteredDevices"][ASCEND910]);
    let entries = items(&record["Data"]["PodDeviceEntries"]).iter();
    let by_numa_node = entries.filter_map(|entry| entry["DeviceIDs"].as_object()).flatten();
    let allocated = by_numa_node.flat_map(|(_, ids)| items(ids)).flat_map(numbers).collect();
    Some(Checkpoint { written, healthy: ids.iter().flat_map(numbers).collect(), allocated })
}
