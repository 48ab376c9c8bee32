//! Checks that the agent had a cause for each eviction.

use std::time::{Duration, SystemTime};

use super::api::{PODS, numbers};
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
            // A pod can be evicted before its container has been seen.
            let container = jobs.all[name].container.clone().unwrap_or(Container {
                pod: name.clone(),
                pid: 0,
                id: String::new(),
                chips: numbers(&pod["metadata"]["annotations"]["huawei.com/AscendReal"]),
            });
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
