//! The condition of a pod that declares the readiness gate.

use super::eviction_bench::{Cluster, pod_name};
use super::*;

/// The gate needs no setting. The pod `well` is Ready, and `ill` is on a faulty chip.
fn one_of_each() -> Cluster {
    let mut cluster = Cluster::with(Mode::Chips, |set| set.evict_pods = EvictPods::Off);
    cluster.start("ill", &["chip-0", "chip-2"]);
    cluster.start("well", &["chip-1"]);
    cluster.fail(0, &[SEPARATE]).run(4);
    assert_eq!((cluster.ready("ill"), cluster.ready("well")), (Some(false), Some(true)));
    cluster
}

#[test]
fn the_condition_is_false_from_the_fault_event_until_work_need_not_leave() {
    let mut cluster = one_of_each();
    cluster.bench.act(1, Action::Cordon { note: None }).unwrap();
    assert_eq!(cluster.ready("well"), Some(true));
    cluster.bench.event_on(1, SEPARATE, Assertion::Raised, Severity::Major);
    assert_eq!(cluster.ready("well"), Some(false));
    assert_eq!(cluster.heal(0).run(3).ready("ill"), Some(false));
    assert_eq!(cluster.run(3).ready("ill"), Some(true));
}

#[test]
fn what_is_not_known_changes_no_condition() {
    let upsets: [fn(&mut Cluster); 6] = [
        |cluster| _ = cluster.restart(),
        |cluster| {
            cluster.bench.on_disk = PersistedState::default();
            cluster.restart();
        },
        |cluster| _ = cluster.pause(true),
        |cluster| cluster.driver_answers = false,
        |cluster| cluster.kubelet_answers = false,
        |cluster| cluster.ids.values_mut().for_each(Vec::clear),
    ];
    for upset in upsets {
        let mut cluster = one_of_each();
        // An agent without its state takes two polls to grade this code.
        cluster.fail(0, &[UNKNOWN]).run(10);
        upset(&mut cluster);
        for _ in 0..30 {
            assert_ne!(cluster.watch().ready("ill"), Some(true));
            assert_ne!(cluster.ready("well"), Some(false));
            cluster.run(1);
        }
    }
}

#[test]
fn a_pod_without_our_chips_is_ready_and_one_without_the_gate_is_left_alone() {
    let mut cluster = one_of_each();
    cluster.start("plain", &[]);
    cluster.start("gpu", &["gpu-0"]).requests[0].resource = "example.com/gpu".into();
    cluster.start("no-gate", &["chip-3"]).readiness_gate = None;
    let claimant = cluster.start("claimant", &[]);
    (claimant.has_claims, claimant.pending) = (true, true);
    cluster.run(2);
    let ready = ["plain", "gpu", "no-gate", "claimant"].map(|pod| cluster.ready(pod));
    assert_eq!(ready, [Some(true), Some(true), None, None]);
    cluster.pods.get_mut(&pod_name("claimant")).unwrap().pending = false;
    assert_eq!(cluster.run(2).ready("claimant"), Some(true));
}
