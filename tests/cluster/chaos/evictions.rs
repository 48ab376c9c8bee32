//! Checks that the agent had a cause for each eviction.

use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::api::{PODS, items, numbers};
use super::jobs::{Cluster, Jobs, condition, is_deleted, is_resident};
use super::processes::Container;
use super::run::Run;
use super::testbed::reset_group;

const JUSTIFIED: &str = "an evicted pod had a faulty chip, or one in a group that needed a reset";
/// An eviction can take effect this long after its fault has cleared, as when the API server stalls.
const EVICTION_LAG: Duration = Duration::from_secs(15);

/// What would justify an eviction of this container's pod at `time`, or later.
pub fn justification(
    run: &Run,
    jobs: &Jobs,
    container: &Container,
    time: SystemTime,
) -> Option<&'static str> {
    let expected = run.expected().clone();
    if is_resident(&container.pod) {
        return None;
    }
    if !container.chips.is_disjoint(&expected.given_fault) {
        return Some("from a faulty chip");
    }
    let resident = jobs.resident_chip();
    let mut needs = expected.needed_reset.iter();
    let emptied = needs.any(|(chip, cleared)| {
        let group = reset_group(*chip);
        cleared.is_none_or(|cleared| time <= cleared + EVICTION_LAG)
            && resident.is_none_or(|resident| !group.contains(&resident))
            && !group.is_disjoint(&container.chips)
    });
    emptied.then_some("for a reset")
}

/// Judges each pod that is being deleted, and then lets it go.
pub fn check(run: &Run, jobs: &mut Jobs, cluster: &Cluster) {
    for (name, pod) in cluster.pods.iter().filter(|(_, pod)| is_deleted(pod)) {
        let eviction = condition(pod, "DisruptionTarget")
            .filter(|condition| condition["reason"] == "EvictionByEvictionAPI");
        if let Some(eviction) = eviction.filter(|_| !jobs.all[name].evicted) {
            let time = eviction["lastTransitionTime"].as_str().unwrap();
            let time = humantime::parse_rfc3339(time).unwrap();
            let container = jobs.all[name].container.clone();
            let container = container.unwrap_or_else(|| unstarted_container(run, name, pod));
            let why = justification(run, jobs, &container, time);
            run.check(JUSTIFIED, why.is_some(), || format!("{container:?} is {pod}"));
            run.count(&format!("pods evicted {}", why.unwrap()));
            run.say(&format!("{name} is evicted {}", why.unwrap()));
            let job = jobs.all.get_mut(name).unwrap();
            (job.evicted, job.may_end) = (true, true);
        }
        if pod["metadata"]["finalizers"].is_array() {
            let patch = r#"{"metadata": {"finalizers": null}}"#;
            run.bed.request("PATCH", &format!("{PODS}/{name}"), patch);
        }
    }
}

/// A pod can be evicted before its container has been seen, and even before it is annotated. Then
/// only the agent's list of evictions names its chip.
fn unstarted_container(run: &Run, name: &str, pod: &Value) -> Container {
    let mut chips = numbers(&pod["metadata"]["annotations"]["huawei.com/AscendReal"]);
    if chips.is_empty() {
        let status = run.bed.status().unwrap_or_default();
        let listed = items(&status["evictions"]).iter().filter(|eviction| eviction["pod"] == name);
        chips = listed.flat_map(|eviction| numbers(&eviction["chip"])).collect();
    }
    Container { pod: name.to_owned(), pid: 0, id: String::new(), chips }
}
