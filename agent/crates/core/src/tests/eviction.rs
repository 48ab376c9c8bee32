//! Which pods are evicted, when, and what holds them back.

use super::eviction_bench::{Cluster, DELAY, pod_name};
use super::leases::{CLAIMS, for_claim, for_pod, holder, part_of, partition};
use super::*;

const NOBODY: [&str; 0] = [];
/// Longer than any delay or back-off.
const LONG: u32 = 90;

/// The pod `web` is on chip 0 and `other` on chip 1.
fn two_pods(mut cluster: Cluster) -> Cluster {
    cluster.start("web", &["chip-0"]);
    cluster.start("other", &["chip-1"]);
    cluster.run(2);
    cluster
}

fn budget() -> EvictionAnswer {
    EvictionAnswer::Budget(Some("quorum".into()))
}

#[test]
fn the_pod_on_a_faulty_chip_is_evicted_once_after_the_delay_and_stays_on_record() {
    let mut cluster = two_pods(Cluster::new());
    assert_eq!(cluster.fail(0, &[SEPARATE]).run(DELAY).state("web"), Some("delayed"));
    assert!(cluster.requests.is_empty() && !cluster.snapshot().permit_need.wanted);
    assert_eq!(cluster.run(1).evicted, ["web"]);
    cluster.pods.remove(&pod_name("web"));
    let snapshot = cluster.run(LONG).snapshot();
    assert_eq!(cluster.requests.iter().map(|sent| sent.dry_run).collect::<Vec<_>>(), [true, false]);
    assert_eq!(snapshot.permit_need, PermitNeed { wanted: false, uses: 1 });
    let [EvictionView { eviction, .. }] = &snapshot.evictions.recent[..] else { panic!() };
    assert_eq!((&*eviction.chip.0, &*eviction.code), ("chip-0", "80E18402"));
}

#[test]
fn dry_run_does_all_but_the_eviction_and_off_does_nothing() {
    for (mode, state, requests) in
        [(EvictPods::DryRun, Some("would-evict"), 1), (EvictPods::Off, None, 0)]
    {
        let mut cluster = two_pods(Cluster::with(Mode::Chips, |set| set.evict_pods = mode));
        assert_eq!(cluster.fail(0, &[SEPARATE]).run(LONG).state("web"), state);
        assert_eq!(cluster.requests.len(), requests);
        assert_eq!(cluster.evicted, NOBODY);
    }
}

#[test]
fn a_lost_chip_evicts() {
    let mut cluster = two_pods(Cluster::new());
    cluster.bench.chips[0].gone = true;
    assert_eq!(cluster.run(DELAY + 2).evicted, ["web"]);
    assert_eq!(cluster.requests[0].eviction.code, "lost");
}

#[test]
fn e1_a_silent_or_crashed_driver_a_cordon_and_a_mild_fault_evict_nothing() {
    let mut cluster = two_pods(Cluster::new());
    cluster.bench.act(1, Action::Cordon { note: None }).unwrap();
    cluster.fail(0, &[PRE_SEPARATE, LINK_DOWN]).run(LONG);
    cluster.driver_answers = false;
    cluster.run(LONG).bench.input(crash());
    assert!(cluster.run(LONG).requests.is_empty());
}

#[test]
fn e1_a_fault_does_not_evict_while_the_driver_is_silent_about_it() {
    let mut cluster = two_pods(Cluster::new());
    cluster.fail(0, &[SEPARATE]).run(DELAY).driver_answers = false;
    assert_eq!(cluster.run(LONG).state("web"), Some("unconfirmed"));
    assert!(cluster.requests.is_empty());
    cluster.driver_answers = true;
    assert_eq!(cluster.run(1).evicted, ["web"]);
}

#[test]
fn e3_two_codes_that_take_turns_do_not_restart_the_delay() {
    let mut cluster = two_pods(Cluster::new());
    cluster.fail(0, &[SEPARATE]).run(3).heal(0).run(1).fail(0, &[RESTART]).run(6);
    assert_eq!(cluster.evicted, NOBODY);
    assert_eq!(cluster.fail(0, &[SEPARATE]).run(1).evicted, ["web"]);
}

#[test]
fn a_fault_that_clears_just_before_the_delay_ends_evicts_nothing() {
    let mut cluster = two_pods(Cluster::new());
    let snapshot = cluster.fail(0, &[SEPARATE]).run(DELAY).heal(0).run(2).snapshot();
    assert!(snapshot.chips[0].must_leave());
    assert_eq!(cluster.state("web"), Some("cleared"));
    assert!(cluster.run(LONG).requests.is_empty());
    assert!(cluster.transitions.iter().any(|it| matches!(it, Transition::EvictionCalledOff(_))));
}

#[test]
fn e4_a_pause_holds_evictions_and_nothing_is_replayed_after_it() {
    for (heals, evicted) in [(true, &[][..]), (false, &["web"])] {
        let mut cluster = two_pods(Cluster::new());
        cluster.fail(0, &[SEPARATE]).run(DELAY).pause(true).run(3);
        assert_eq!(cluster.state("web"), Some("paused"));
        if heals {
            cluster.heal(0);
        }
        assert!(cluster.pause(false).run(DELAY - 1).requests.is_empty());
        assert_eq!(cluster.run(LONG).evicted, evicted);
    }
}

#[test]
fn e5_a_stored_fault_evicts_only_if_the_driver_confirms_it_after_the_restart() {
    for (heals, evicted) in [(true, &[][..]), (false, &["web"])] {
        let mut cluster = two_pods(Cluster::new());
        cluster.fail(0, &[SEPARATE]).run(DELAY).restart().driver_answers = false;
        assert_eq!(cluster.run(LONG).state("web"), Some("unconfirmed"));
        if heals {
            cluster.heal(0);
        }
        cluster.driver_answers = true;
        assert_eq!(cluster.run(LONG).evicted, evicted);
    }
}

#[test]
fn a_separation_evicts_only_when_the_driver_reports_its_fault_again() {
    let mut cluster = two_pods(Cluster::new());
    for _ in 0..2 {
        cluster.fail(0, &[TWO_STRIKES]).run(1).heal(0).run(LONG);
    }
    assert!(cluster.bench.separated());
    assert_eq!((cluster.state("web"), cluster.ready("web")), (Some("cleared"), Some(false)));
    assert_eq!(cluster.fail(0, &[TWO_STRIKES]).run(1).evicted, ["web"]);
}

#[test]
fn an_adopted_separation_evicts_nothing() {
    let mut cluster = two_pods(Cluster::new());
    cluster.bench.input(Input::Operator(OperatorEdit::Adopt {
        chip: device(0).id,
        die_id: None,
        code: FaultCode(HARMLESS),
        level: Level::ManuallySeparate,
        unix_ms: None,
    }));
    assert_eq!(cluster.fail(0, &[HARMLESS]).run(LONG).state("web"), Some("adopted"));
    assert!(cluster.requests.is_empty());
}

#[test]
fn a_switch_alarm_evicts_only_with_switch_eviction_and_while_it_is_reported() {
    for (evicting, reports, evicted) in [(false, 20, 0), (true, 5, 0), (true, 20, 2)] {
        let mut cluster = two_pods(Cluster::new());
        if evicting {
            cluster.bench.change_policy(|policy| policy.alarms.evicting = [Source::Switch].into());
        }
        for _ in 0..reports {
            cluster.bench.observe(fabric::alarms(0..1));
            cluster.run(1);
        }
        assert_eq!(cluster.run(LONG).evicted.len(), evicted);
    }
}

#[test]
fn e6_a_successor_with_the_same_name_survives_and_the_retries_end() {
    let mut cluster = two_pods(Cluster::new());
    cluster.refusals.insert("web".into(), budget());
    cluster.fail(0, &[SEPARATE]).run(DELAY + 5).refusals.clear();
    cluster.watch_lags = true;
    cluster.start("web", &["chip-2"]).uid = "successor".into();
    cluster.run(LONG).watch_lags = false;
    let requests = cluster.run(2).requests.len();
    assert_eq!(cluster.run(LONG).requests.len(), requests);
    assert!(cluster.requests.iter().all(|sent| sent.eviction.uid == "web"));
    assert_eq!((cluster.evicted.len(), cluster.ready("successor")), (0, Some(true)));
}

#[test]
fn a_successor_is_not_judged_by_the_listing_of_its_predecessor() {
    let mut cluster = two_pods(Cluster::new());
    cluster.allocatable_follows = false;
    cluster.fail(0, &[SEPARATE]).run(DELAY + 5).allocatable_follows = true;
    // Kubelet has not heard of the new pod, and lists the old one's chip under the name.
    let successor = cluster.start("web", &["chip-0"]);
    (successor.uid, successor.started) = ("successor".into(), false);
    cluster.run(LONG).pods.get_mut(&pod_name("web")).unwrap().started = true;
    // This listing was asked for before kubelet admitted it.
    assert_eq!((cluster.run(1).state("successor"), cluster.ready("successor")), (None, None));
    cluster.ids.insert(pod_name("web"), vec!["chip-2".into()]);
    assert_eq!(cluster.run(LONG).evicted, NOBODY);
}

#[test]
fn e7_a_budget_is_named_once_and_waited_out_without_a_permit() {
    let mut cluster = two_pods(Cluster::new());
    cluster.refusals.insert("web".into(), budget());
    cluster.fail(0, &[SEPARATE]);
    for _ in 0..300 {
        assert_eq!(cluster.run(1).snapshot().permit_need, PermitNeed::default());
    }
    assert!((5..=15).contains(&cluster.requests.len()), "{}", cluster.requests.len());
    assert!(cluster.requests.iter().all(|sent| sent.dry_run));
    let holds = cluster.transitions.iter().filter_map(|transition| match transition {
        Transition::EvictionHeld(_, hold) => Some(hold.to_string()),
        _ => None,
    });
    assert_eq!(holds.collect::<Vec<_>>(), ["the PodDisruptionBudget quorum does not allow it"]);
    // It holds no other pod up.
    assert_eq!(cluster.fail(1, &[SEPARATE]).run(DELAY + 1).evicted, ["other"]);
    cluster.refusals.clear();
    assert_eq!(cluster.run(31).evicted, ["other", "web"]);
}

#[test]
fn an_eviction_waits_for_allocatable_then_for_the_limits_and_for_kubelet() {
    let mut cluster = two_pods(Cluster::new());
    cluster.allocatable_follows = false;
    cluster.permit_refusal = Some(PermitRefusal::TooManyNodes("too many".into()));
    assert_eq!(cluster.fail(0, &[SEPARATE]).run(DELAY + 1).state("web"), Some("withdrawing"));
    assert_eq!(cluster.run(LONG).state("web"), Some("still-allocatable"));
    assert!(!cluster.snapshot().permit_need.wanted);
    cluster.allocatable_follows = true;
    assert_eq!(cluster.run(LONG).state("web"), Some("too-many-nodes"));
    (cluster.permit_refusal, cluster.kubelet_answers) = (None, false);
    assert_eq!(cluster.run(LONG).state("web"), Some("unattributed"));
    assert_eq!(cluster.evicted, NOBODY);
    cluster.kubelet_answers = true;
    assert_eq!(cluster.run(1).evicted, ["web"]);
}

/// The real request for `web`, which has been published and not answered.
fn unanswered_request() -> (Cluster, Box<EvictionAttempt>) {
    let mut cluster = two_pods(Cluster::new());
    cluster.permit_refusal = Some(PermitRefusal::Limit("full".into()));
    let until = cluster.fail(0, &[SEPARATE]).run(DELAY + 1).bench.now.at + SECOND;
    cluster.bench.input(Input::Permit(Permit::Granted { until }));
    let attempt = cluster.snapshot().evictions.attempt.clone().unwrap();
    assert!(!attempt.dry_run);
    (cluster, Box::new(attempt))
}

#[test]
fn the_permit_counts_as_used_unless_the_eviction_was_certainly_refused() {
    for (answer, uses) in [(budget(), 0), (EvictionAnswer::Unknown("timed out".into()), 1)] {
        let (mut cluster, attempt) = unanswered_request();
        cluster.bench.input(Input::EvictionAnswered(attempt, answer));
        assert_eq!(cluster.snapshot().permit_need, PermitNeed { wanted: false, uses });
    }
}

#[test]
fn a_request_is_taken_back_when_its_permit_expires_or_its_fault_recovers() {
    let (mut cluster, _) = unanswered_request();
    cluster.bench.wait(1000);
    assert_eq!(cluster.snapshot().evictions.attempt, None);

    let (mut cluster, _) = unanswered_request();
    cluster.bench.event(SEPARATE, Assertion::Recovered, Severity::Major);
    assert_eq!(cluster.snapshot().evictions.attempt, None);
}

#[test]
fn an_eviction_is_recorded_if_the_watch_shows_the_pod_gone_before_the_answer_comes() {
    let (mut cluster, attempt) = unanswered_request();
    cluster.pods.clear();
    assert!(cluster.watch().snapshot().permit_need.wanted);
    cluster.bench.input(Input::EvictionAnswered(attempt, EvictionAnswer::Accepted));
    assert_eq!(cluster.snapshot().evictions.recent.len(), 1);
}

#[test]
fn some_pods_are_spared_and_the_annotation_opts_in_only_a_bare_one() {
    let cases: [(fn(&mut Pod), _, _); 12] = [
        (|pod| pod.controller = Some("DaemonSet".into()), Some("true"), Some("daemon-set")),
        (|pod| pod.is_static = true, Some("true"), Some("static")),
        (|pod| pod.critical = true, Some("true"), Some("critical")),
        (|pod| pod.volcano_reschedules = true, Some("true"), Some("volcano")),
        (|pod| pod.controller = None, None, Some("no-controller")),
        (|pod| pod.controller = None, Some("yes"), Some("unclear-annotation")),
        (|pod| pod.controller = None, Some("True"), Some("evicted")),
        (|_| {}, Some("FALSE"), Some("opted-out")),
        (|_| {}, Some(""), Some("unclear-annotation")),
        (|pod| pod.pending = true, None, Some("evicted")),
        (|pod| pod.deleting = true, None, None),
        (|pod| pod.exited = true, None, None),
    ];
    for (change, annotation, expected) in cases {
        let mut cluster = Cluster::new();
        let pod = cluster.start("web", &["chip-0"]);
        change(pod);
        pod.annotations.extend(annotation.map(|value| (EVICT_ANNOTATION.into(), value.into())));
        let state = cluster.fail(0, &[SEPARATE]).run(DELAY + 1).state("web");
        assert_eq!(cluster.evicted.first().map(|_| "evicted").or(state), expected);
    }
}

fn evicted_from_chip_0(cluster: &mut Cluster) -> &[String] {
    &cluster.run(2).fail(0, &[SEPARATE]).run(LONG).evicted
}

#[test]
fn every_share_and_static_vnpu_of_a_faulty_chip_is_evicted() {
    let mut cluster = Cluster::with(Mode::Shares(2), |_| {});
    for (name, id) in [("a", "chip-0-0"), ("b", "chip-0-1"), ("c", "chip-1-0")] {
        cluster.start(name, &[id]);
    }
    assert_eq!(evicted_from_chip_0(&mut cluster), ["a", "b"]);

    let mut cluster = Cluster::new();
    for (name, chip, number) in [("a", 0, 100), ("b", 1, 116)] {
        let vnpu = partition(number, "two");
        cluster.start(name, &[&vnpu.id.0]);
        cluster.bench.observe(Observation::Partitions(device(chip).id, Ok(vec![vnpu])));
    }
    assert_eq!(evicted_from_chip_0(&mut cluster), ["a"]);
}

#[test]
fn under_volcano_the_id_map_says_whose_chip_has_failed() {
    let mut cluster = two_pods(Cluster::new());
    let mappings = [("chip-0", 1, "web"), ("chip-1", 0, "other")].map(|(id, chip, pod)| {
        let mapping = IdMapping { chip: device(chip).id, pod: pod_name(pod), uid: pod.into() };
        (KubeletId(id.into()), Some(mapping))
    });
    cluster.bench.input(Input::IdsMapped(mappings.into()));
    assert_eq!(cluster.ready("web"), None);
    assert_eq!(evicted_from_chip_0(&mut cluster), ["other"]);
}

#[test]
fn a_pod_that_the_vendors_plugin_gave_other_chips_is_not_judged_by_its_ids() {
    use npu_agent_model::{PREDICATE_TIME, REAL_CHIPS};

    let mut cluster = Cluster::new();
    for (name, id, real) in
        [("web", "chip-0", "chip-1"), ("other", "chip-1", "chip-0"), ("same", "chip-2", "chip-2")]
    {
        let annotations = [(REAL_CHIPS, real), (PREDICATE_TIME, "1")];
        cluster.start(name, &[id]).annotations =
            annotations.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    }
    assert_eq!(cluster.fail(0, &[SEPARATE]).fail(2, &[SEPARATE]).run(LONG).evicted, ["same"]);
    assert_eq!(cluster.ready("web"), None);

    let mappings = [("chip-0", 1, "web"), ("chip-1", 0, "other")].map(|(id, chip, pod)| {
        let mapping = IdMapping { chip: device(chip).id, pod: pod_name(pod), uid: pod.into() };
        (KubeletId(id.into()), Some(mapping))
    });
    cluster.bench.input(Input::IdsMapped(mappings.into()));
    assert_eq!(cluster.run(LONG).evicted, ["same", "other"]);
    assert_eq!(cluster.ready("web"), Some(true));
}

#[test]
fn with_soft_shares_and_dynamic_vnpus_only_a_lease_says_which_chip_a_pod_has() {
    let share = Extent::Share { percent: 1, memory_mib: 1 };
    for (mode, extent, ids) in [
        (Mode::SoftShares, share, ["chip-1-0", "chip-0-0", "chip-0-1"]),
        (Mode::Cores, part_of("one"), ["npu-core-9", "npu-core-0", "npu-core-1"]),
    ] {
        let mut cluster = Cluster::with(mode, |_| {});
        for chip in 0..2 {
            cluster.bench.observe(Observation::Partitions(device(chip).id, Ok(Vec::new())));
        }
        for (name, id) in ["on-0", "on-1", "no-lease"].into_iter().zip(ids) {
            cluster.start(name, &[id]);
        }
        cluster.lease(for_pod("on-0", &[ids[0]], 0, extent.clone()));
        cluster.lease(for_pod("on-1", &[ids[1]], 1, extent));
        assert_eq!(evicted_from_chip_0(&mut cluster), ["on-0"]);
    }
}

#[test]
fn every_pod_of_a_claim_is_evicted_unless_its_replacement_would_use_the_claim_too() {
    let mut cluster = Cluster::with(CLAIMS, |_| {});
    for chip in 0..2 {
        cluster.bench.observe(Observation::Partitions(device(chip).id, Ok(Vec::new())));
        cluster.lease(for_claim(&format!("claim-{chip}"), chip, Extent::Whole));
    }
    for (name, claim) in
        [("a", "claim-0"), ("b", "claim-0"), ("named", "claim-0"), ("c", "claim-1")]
    {
        cluster.start(name, &[]).has_claims = true;
        cluster.claims.push((claim.into(), holder(name)));
    }
    cluster.pods.get_mut(&pod_name("named")).unwrap().named_claims = vec!["claim-0".into()];
    assert_eq!(evicted_from_chip_0(&mut cluster), ["a", "b"]);
    assert_eq!(cluster.state("named"), Some("named-claim"));
}

/// Chip 0 needs a reset that would hit chip 1 too. The pod `apart` is in another group.
fn emptying(change: impl FnOnce(&mut Cluster)) -> Cluster {
    let evicts = |set: &mut Recovery| set.reset_when_busy = ResetWhenBusy::Evict;
    let mut cluster = two_pods(Cluster::with(Mode::Chips, evicts));
    cluster.start("apart", &["chip-2"]);
    cluster.bench.change_policy(|policy| policy.hot_reset = true);
    change(&mut cluster);
    cluster.fail(0, &[RESTART]).run(LONG);
    cluster
}

#[test]
fn a_pod_on_a_healthy_chip_is_evicted_for_a_reset_only_if_the_whole_group_can_go() {
    let end_web = |cluster: &mut Cluster| {
        cluster.pods.remove(&pod_name("web"));
        cluster.ids.remove(&pod_name("web"));
    };
    let mut cluster = emptying(|_| {});
    // The pod on the faulty chip is terminating, and may never end.
    assert_eq!((cluster.evicted.len(), cluster.state("other")), (1, Some("group")));
    end_web(&mut cluster);
    assert_eq!(cluster.run(3).evicted, ["web", "other"]);
    assert!(cluster.requests.last().unwrap().eviction.for_reset);

    let bare = |cluster: &mut Cluster| cluster.start("web", &["chip-0"]).controller = None;
    assert_eq!(emptying(bare).evicted, NOBODY);

    let mut cluster = emptying(|cluster| cluster.refusals.extend([("web".into(), budget())]));
    assert_eq!((cluster.evicted.len(), cluster.state("other")), (0, Some("group")));
    cluster.refusals.clear();
    assert_eq!(cluster.run(31).evicted, ["web"]);
    end_web(&mut cluster);
    assert_eq!(cluster.run(3).evicted, ["web", "other"]);
}
