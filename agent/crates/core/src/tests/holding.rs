//! `reset-when-busy`. Chips 0 and 1 are one group, chip 0 is the faulty one, and chip 1 has a pod.

use super::repair::{boot, seconds_to_reset, why_unrepaired};
use super::*;

const MINUTE: Duration = Duration::from_secs(60);
const FOR_EVER: Duration = HOUR.saturating_mul(100_000);

pub fn name(pod: &str) -> PodName {
    PodName { namespace: "default".into(), name: pod.into() }
}

/// A running pod that a controller would replace.
pub fn replica(pod: &str) -> Pod {
    let controller = Some("ReplicaSet".to_owned());
    Pod { name: name(pod), uid: pod.into(), started: true, controller, ..Pod::default() }
}

pub fn watch(bench: &mut Bench, pods: impl IntoIterator<Item = Pod>) -> &mut Bench {
    let pods = pods.into_iter().map(|pod| (pod.name.clone(), Arc::new(pod)));
    bench.input(Input::Watched(pods.collect()))
}

pub fn grant(bench: &mut Bench) -> &mut Bench {
    bench.input(Input::Permit(Permit::Granted { until: bench.now.at + FOR_EVER }))
}

/// `Some` while the chip is held, with whether its pods are to be evicted.
pub fn emptying(chip: &ChipView) -> Option<bool> {
    chip.reasons.iter().find_map(|reason| match reason.cause {
        Cause::Emptying { evicts, .. } => Some(evicts),
        _ => None,
    })
}

fn held(bench: &mut Bench) -> Option<bool> {
    emptying(&bench.view(1))
}

/// With what the cluster's tasks tell a new core.
fn restart(bench: &mut Bench) -> &mut Bench {
    watch(grant(bench.tick().restart()), [replica("job")])
}

fn busy_with(reset_when_busy: ResetWhenBusy, evict_pods: EvictPods) -> Bench {
    let mut bench = Bench::with(4, |policy| (policy.hot_reset, policy.repeat) = (true, None));
    bench.core.parts.recovery = Recovery { reset_when_busy, evict_pods, ..Recovery::default() };
    bench.chips[1].pod = Some("job".into());
    restart(&mut bench).chips[0].codes = vec![RESTART];
    bench
}

fn busy() -> Bench {
    busy_with(ResetWhenBusy::Evict, EvictPods::On)
}

fn evicting() -> Bench {
    let mut bench = busy();
    assert_eq!(held(bench.run(12)), Some(true));
    bench
}

fn is_never_held(bench: &mut Bench, seconds: u32) -> bool {
    (0..seconds).all(|_| bench.run(1).view(1).offered())
}

#[test]
fn a_busy_group_is_held_after_the_delay_and_passes_into_the_reset_without_a_gap() {
    let mut bench = busy_with(ResetWhenBusy::Hold, EvictPods::On);
    assert!(is_never_held(&mut bench, 10));
    assert_eq!(held(bench.run(1)), Some(false));
    assert_eq!(held(bench.run(60)), Some(false));
    assert!(bench.view(2).offered() && !bench.view(1).must_leave());

    bench.chips[1].pod = None;
    while bench.resets.is_empty() {
        assert_eq!(bench.run(1).kinds(1), ["resetting"]);
    }
    assert!(boot(&mut bench, true).decide().snapshot.chips.iter().all(ChipView::offered));

    // A hold that led to a cure delays no later one.
    (bench.chips[0].codes, bench.chips[1].pod) = (vec![RESTART], Some("job".into()));
    assert_eq!(held(bench.run(330)), Some(false));
}

#[test]
fn a_hold_begins_only_under_a_permit_and_then_needs_none() {
    let mut bench = busy_with(ResetWhenBusy::Hold, EvictPods::Off);
    let need = |bench: &mut Bench| bench.decide().snapshot.permit_need;
    let refusal = PermitRefusal::Limit("three nodes have begun".into());
    let expired = Permit::Granted { until: bench.now.at };
    assert!(!need(bench.run(5)).wanted);
    for permit in [Permit::Absent, expired, Permit::Refused(refusal)] {
        assert!(is_never_held(bench.input(Input::Permit(permit)), 30));
        assert_eq!(need(&mut bench), PermitNeed { wanted: true, uses: 0 });
    }
    assert!(why_unrepaired(&mut bench).ends_with("not being emptied: three nodes have begun"));

    assert_eq!(need(grant(&mut bench)), PermitNeed { wanted: false, uses: 1 });
    assert_eq!(held(bench.input(Input::Permit(Permit::Absent)).run(30)), Some(false));
}

#[test]
fn time_without_a_poll_does_not_confirm_a_fault() {
    let mut bench = busy();
    assert_eq!(held(bench.run(5).wait(8000)), None);
    assert!(held(bench.tick()).is_some());
}

#[test]
fn nothing_is_held_if_the_reset_could_not_follow_or_is_not_asked_for() {
    let changes: [fn(&mut Bench); 8] = [
        |bench| bench.core.parts.recovery.reset_when_busy = ResetWhenBusy::Wait,
        |bench| _ = bench.change_policy(|policy| policy.hot_reset = false),
        |bench| bench.chips[0].pids = Some(vec![7]),
        |bench| bench.chips[1].pids = None,
        |bench| bench.disk_full = true,
        |bench| _ = bench.input(Input::Pods(PodFacts::Admitted(None))),
        |bench| bench.chips[0].codes.push(SEPARATE),
        |bench| {
            bench.chips[0].device.reset = None;
            bench.open_driver();
        },
    ];
    for (case, change) in changes.into_iter().enumerate() {
        let mut bench = busy();
        change(&mut bench);
        assert!(is_never_held(&mut bench, 100), "case {case}");
        assert_eq!(bench.decide().snapshot.permit_need, PermitNeed::default(), "case {case}");
    }
}

#[test]
fn a_dry_run_withholds_nothing_and_says_what_it_would_do() {
    let mut bench = busy_with(ResetWhenBusy::Evict, EvictPods::DryRun);
    assert!(is_never_held(&mut bench, 60));
    assert!(why_unrepaired(&mut bench).ends_with("it would be withheld, and its pods evicted"));
    assert_eq!(bench.decide().snapshot.permit_need, PermitNeed::default());
}

#[test]
fn no_pod_is_evicted_while_anything_else_would_still_block_the_reset() {
    type Change = fn(&mut Bench);
    let cases: [(Change, &str); 5] = [
        (|bench| bench.chips[0].pids = Some(vec![7]), "chip-0 runs process 7"),
        (|bench| bench.disk_full = true, "more than pods blocks the reset"),
        (|bench| _ = watch(bench, [Pod { controller: None, ..replica("job") }]), "no controller"),
        (|bench| bench.chips[0].pod = Some("unwatched".into()), "default/unwatched"),
        (
            |bench| _ = bench.input(Input::Allocated(vec![KubeletId::named_after(&device(0).id)])),
            "chip-0 was allocated lately",
        ),
    ];
    for (change, why) in cases {
        let mut bench = evicting();
        change(&mut bench);
        assert_eq!(held(bench.run(2)), Some(false), "{why}");
        let said = why_unrepaired(&mut bench);
        assert!(said.split_once("not evicted: ").unwrap().1.contains(why), "{said}");
    }
}

#[test]
fn no_pod_is_evicted_before_the_hold_is_on_disk() {
    let mut bench = busy();
    bench.run(10).disk_full = true;
    assert_eq!(held(bench.input(Input::Stored(Ok(0))).skip(SECOND)), None);
    assert!(why_unrepaired(&mut bench).contains("the intent cannot be stored"));

    let mut bench = busy();
    bench.run(10).wait(1000).poll(Some(Severity::Major), &[RESTART]);
    assert_eq!(held(&mut bench), Some(false));
    assert_eq!(held(bench.write()), Some(true));
}

#[test]
fn a_hold_ends_at_once_when_the_reset_is_no_longer_wanted() {
    type Change = fn(&mut Bench);
    let cases: [(Change, &str); 5] = [
        (|bench| bench.chips[0].codes.clear(), "no longer reported a fault"),
        (|bench| _ = bench.act(0, Action::Cordon { note: None }), "cordoned"),
        (|bench| bench.chips[0].codes.push(SEPARATE), "no longer reported a fault"),
        (|bench| _ = bench.change_policy(|policy| policy.hot_reset = false), "settings changed"),
        (
            |bench| {
                bench.input(Input::Operator(OperatorEdit::Paused(PauseSource::Command, true)));
            },
            "paused",
        ),
    ];
    for (change, why) in cases {
        let mut bench = evicting();
        change(&mut bench);
        assert_eq!(held(bench.tick()), None, "{why}");
        let holds = bench.on_disk.chips[0].record.budget.holds.clone().unwrap();
        assert!(holds.why.contains(why) && bench.on_disk.hold.is_none(), "{holds:?}");
    }
}

#[test]
fn a_hold_gives_up_on_time_through_a_crash_loop_and_backs_off_until_it_stops() {
    let mut bench = evicting();
    let mut minutes_held = Vec::new();
    for minute in 1..=10 * 60 {
        restart(bench.skip(MINUTE - 12 * SECOND));
        assert_ne!(held(&mut bench), Some(true), "a stored fault must be confirmed again");
        bench.tick().skip(11 * SECOND).skip(SECOND);
        minutes_held.extend(held(&mut bench).map(|_| minute));
    }
    let spells = minutes_held.chunk_by(|one, next| one + 1 == *next);
    let spells: Vec<_> = spells.map(|spell| (spell[0] / 10, spell.len() / 10)).collect();
    assert_eq!(spells, [(0, 5), (18, 6), (48, 6)], "in tens of minutes");
    assert!(why_unrepaired(&mut bench).contains("gave up after 3 attempts to empty the group"));
    assert!(why_unrepaired(&mut bench).ends_with("the group was still busy after 1h"));

    bench.act(0, Action::Release).unwrap();
    assert!(held(bench.tick()).is_some());
}

#[test]
fn neither_a_fault_that_comes_and_goes_nor_a_reboot_brings_a_new_hold_soon() {
    let mut bench = evicting();
    bench.chips[0].codes.clear();
    bench.run(60).chips[0].codes = vec![RESTART];
    assert!(is_never_held(&mut bench, 600));

    let mut bench = evicting();
    assert!(is_never_held(grant(bench.reboot()), 600));
    assert!(why_unrepaired(&mut bench).ends_with("it was cut short"));
}

#[test]
fn a_reset_that_is_called_off_leaves_the_group_held_and_is_tried_again() {
    let mut bench = evicting();
    bench.chips[1].pod = None;
    // The evicted pod's replacement starts on the node's other group.
    bench.run(30).input(Input::Pods(PodFacts::Arriving(Some(name("replacement")))));
    assert_eq!(held(&mut bench), Some(false));
    assert_eq!(bench.run(5).chip().resets.called_off, 1);
    bench.input(Input::Pods(PodFacts::Arriving(None)));
    assert_eq!(seconds_to_reset(bench.tick(), 100), Some(61));
}

#[test]
fn after_a_reset_that_did_not_help_no_pod_is_evicted_for_another() {
    let mut bench = evicting();
    bench.chips[1].pod = None;
    seconds_to_reset(&mut bench, 100).unwrap();
    assert!(boot(&mut bench, false).view(1).offered());
    bench.chips[1].pod = Some("job".into());
    assert!(is_never_held(bench.skip(100 * HOUR), 60));
    assert!(why_unrepaired(&mut bench).ends_with("the last reset did not cure the chip"));
}

#[test]
fn a_refused_reset_names_all_that_blocks_it_up_to_a_length() {
    let mut bench = busy();
    let refusal = |bench: &mut Bench| match bench.act(0, Action::Reset) {
        Err(CommandError::CannotReset { blockers, .. }) => blockers.to_string(),
        other => panic!("{other:?}"),
    };
    bench.chips[0].codes.clear();
    (bench.chips[0].pids, bench.chips[1].pids) = (Some(vec![7, 8]), Some(vec![9]));
    bench.tick().act(2, Action::Reset).unwrap();
    bench.input(Input::Stored(Err("no space".into())));
    assert_eq!(
        refusal(&mut bench),
        "a reset of chip-2 is under way; its reset group is not idle: chip-0 runs process 7, \
         chip-0 runs process 8, chip-1 is held by pod default/job; \
         the intent cannot be stored: no space"
    );

    bench.chips[0].pids = Some((1..=1000).collect());
    let long = refusal(bench.tick());
    assert!(long.len() < 2500 && long.contains(" more"), "{long}");
}
