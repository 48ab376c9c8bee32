//! `container-recovery`. Chips 0 and 1 are one group, and chip 0 is the faulty one.

use ContainerRecovery::{Chip, Group, Never};

use super::container_bench::Host;
use super::*;

const UNTOUCHED: (u32, u32) = (0, 0);
const RESTARTED: (u32, u32) = (1, 1);
const STOPPED: (u32, u32) = (1, 0);

/// With `job` on the faulty chip, `neighbour` in its group, and `other` in another.
fn faulty(scope: ContainerRecovery) -> Host {
    let mut host = Host::new(scope);
    host.add("job", &[0]);
    host.add("neighbour", &[1]);
    host.add("other", &[2]);
    host.fault(0);
    host
}

fn emptied() -> Host {
    let mut host = faulty(Group);
    host.run_until(|host| host.handled("neighbour") == STOPPED).run(2);
    host
}

fn outcome(host: &mut Host, name: &str) -> Option<ContainerOutcome> {
    host.view().finished.iter().find(|it| it.name == name).map(|it| it.outcome)
}

#[test]
fn a_groups_containers_are_stopped_faulty_first_and_started_after_the_reset() {
    let mut host = faulty(Group);
    host.run_until(|host| host.handled("job") == STOPPED);
    assert_eq!(host.handled("neighbour"), UNTOUCHED);
    host.run_until(|host| host.bench.resets.len() == 1);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [STOPPED; 2]);
    host.run(30);
    assert_eq!(
        ["job", "neighbour", "other"].map(|it| host.handled(it)),
        [RESTARTED, RESTARTED, UNTOUCHED]
    );
    let view = host.view();
    assert!(
        !view.wants_listing && view.tracked.is_empty() && host.bench.on_disk.containers.is_empty()
    );
    assert_eq!(view.counts[&ContainerOutcome::Restarted], 2);
}

#[test]
fn nothing_is_listed_or_published_while_it_is_off_or_all_is_well() {
    assert_eq!(faulty(Never).run(40).bench.decide().snapshot.containers, None);
    assert!(!Host::new(Group).run(40).view().wants_listing);
}

#[test]
fn nothing_is_stopped_if_no_reset_could_follow() {
    type Change = fn(&mut Host);
    let cases: [(ContainerRecovery, Change, &str); 11] = [
        (Chip, |_| {}, "container neighbour uses chip-1, which the reset would hit"),
        (Group, |host| host.stray = Some(1), "process 7, which is in no container"),
        (Group, |host| host.runtime_is_down = true, "cannot be listed: connection refused"),
        (Group, |host| host.bench.disk_full = true, "no space"),
        (Group, |host| host.has_kubelet = true, "kubelet.sock exists"),
        (Group, |host| host.job("other").container.kubernetes = true, "belongs to Kubernetes"),
        (
            Group,
            |host| host.job("neighbour").container.obstacle = Some(StopObstacle::AutoRemove),
            "--rm",
        ),
        (
            Group,
            |host| host.job("job").container.obstacle = Some(StopObstacle::Paused),
            "is paused",
        ),
        (Group, |host| _ = host.bench.change_policy(|it| it.hot_reset = false), "hot-reset is off"),
        (Group, |host| _ = host.bench.act(0, Action::Cordon { note: None }), ""),
        (
            Group,
            |host| {
                host.bench.chips[0].device.reset = None;
                host.bench.open_driver();
            },
            "not known what a reset would hit",
        ),
    ];
    for (scope, change, why) in cases {
        let mut host = faulty(scope);
        change(&mut host);
        let blocked = host.run(40).blocked();
        assert!(blocked.contains(why), "{blocked:?} lacks {why:?}");
        assert!(host.jobs.values().all(|job| job.stops == 0), "{why}");
    }
}

#[test]
fn a_container_has_a_chip_by_its_node_cdi_the_variable_or_a_process() {
    let mut host = Host::new(Chip);
    host.add("cdi", &[]).container.cdi_devices = vec!["vendor/chip=chip-0".to_owned()];
    host.add("all", &[]).container.cdi_devices = vec!["vendor/chip=all".to_owned()];
    host.add("privileged", &[]).busy_on = vec![0];
    host.add("idle", &[0]).busy_on.clear();
    host.add("monitor", &[]);
    host.add("gpu", &[]).container.cdi_devices = vec!["other/gpu=all".to_owned()];
    host.add("idle-neighbour", &[1]).busy_on.clear();
    // Others were given the chip, so this one merely inherits the variable.
    host.add("image", &[]).container.numbers = vec![0..=0];
    let idle_temporary = host.add("temporary", &[0]);
    (idle_temporary.busy_on, idle_temporary.container.obstacle) =
        (vec![], Some(StopObstacle::AutoRemove));
    host.fault(0).run(40);
    let restarted = host.jobs.iter().filter(|(_, job)| job.stops > 0 && job.container.running);
    assert!(restarted.map(|(name, _)| *name).eq(["all", "cdi", "idle", "privileged"]));
    assert!(host.jobs.values().all(|job| job.container.running));

    let mut host = Host::new(Chip);
    host.add("variable", &[]).container.numbers = vec![0..=1];
    assert_eq!(host.fault(0).run(40).handled("variable"), RESTARTED);
}

#[test]
fn an_idle_group_is_reset_even_if_the_runtime_is_down() {
    let mut host = Host::new(Group);
    host.runtime_is_down = true;
    assert_eq!(host.fault(0).run(20).bench.resets.len(), 1);
}

#[test]
fn after_a_failed_reset_only_the_healthy_chips_get_their_containers_back() {
    let mut host = faulty(Group);
    host.resets_cure = false;
    host.run(40);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [STOPPED, RESTARTED]);
    assert!(host.view().tracked[0].detail.as_ref().unwrap().contains("waiting for chip-0"));
    host.resets_cure = true;
    host.run(80);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [RESTARTED, (2, 2)]);
}

#[test]
fn a_container_whose_chip_is_never_repaired_is_given_up_after_a_day() {
    let mut host = faulty(Group);
    host.resets_cure = false;
    host.run(260).pass(HOUR * 24).run(5);
    assert_eq!(outcome(&mut host, "job"), Some(ContainerOutcome::LeftStopped));
    host.bench.chips[0].codes.clear();
    assert_eq!([host.run(40).handled("job"), host.handled("neighbour")], [STOPPED, (3, 3)]);
}

#[test]
fn a_container_that_hangs_on_the_faulty_chip_costs_no_healthy_one() {
    let mut host = faulty(Group);
    host.job("job").cannot_stop = true;
    host.run(260);
    assert_eq!(host.handled("neighbour"), UNTOUCHED);
    let blocked = host.blocked();
    assert!(
        blocked.contains("gave up after 3") && blocked.contains("job does not stop: it hangs"),
        "{blocked}"
    );
    host.run_until(|host| host.view().tracked.is_empty());
}

#[test]
fn a_start_is_tried_five_times() {
    let mut host = emptied();
    host.job("job").cannot_start = true;
    host.job("neighbour").cannot_start = true;
    host.run_until(|host| host.view().tracked[0].detail.as_deref() == Some("it hangs"));
    host.job("neighbour").cannot_start = false;
    host.run(90).job("job").cannot_start = false;
    assert_eq!([host.run(90).handled("job"), host.handled("neighbour")], [STOPPED, RESTARTED]);
    assert_eq!(outcome(&mut host, "job"), Some(ContainerOutcome::LeftStopped));
}

#[test]
fn a_fault_that_clears_before_the_reset_still_counts_against_the_budget() {
    let mut host = emptied();
    host.bench.chips[0].codes.clear();
    host.run(10);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [RESTARTED; 2]);
    assert_eq!(host.fault(0).run(20).blocked(), "the chip was reset lately");
    assert_eq!((host.handled("neighbour"), host.bench.resets.len()), (RESTARTED, 0));
}

#[test]
fn new_work_calls_the_reset_off_and_the_healthy_containers_return() {
    let mut host = emptied();
    host.stray = Some(1);
    host.run(10);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [STOPPED, RESTARTED]);
    assert_eq!(host.bench.resets, []);
}

#[test]
fn what_an_operator_has_touched_is_left_alone() {
    let changes: [fn(&mut Host); 5] = [
        |host| _ = host.jobs.remove("job"),
        |host| host.job("job").container.key.created = "later".to_owned(),
        |host| host.job("job").container.restart = RestartPolicy::KeepStopped,
        |host| {
            host.job("job").busy_on.clear();
            host.job("job").begin_run();
        },
        |host| {
            let now = host.bench.now;
            host.job("job").begin_run();
            host.job("job").end_run(now);
        },
    ];
    for change in changes {
        let mut host = emptied();
        change(&mut host);
        host.run(40);
        assert_eq!(outcome(&mut host, "job"), Some(ContainerOutcome::TakenOver));
        assert!(host.jobs.get("job").is_none_or(|job| (job.stops, job.starts) == STOPPED));
        assert_eq!(host.handled("neighbour"), RESTARTED);
    }
}

#[test]
fn a_container_that_ends_long_after_the_agent_died_is_not_started() {
    let mut host = faulty(Group);
    host.run_until(|host| !host.view().tracked.is_empty()).poll();
    assert!(!host.bench.on_disk.containers.is_empty());
    let now = host.pass(HOUR).bench.now;
    host.job("job").end_run(now);
    assert_eq!(host.restart().run(90).handled("job"), UNTOUCHED);
    assert_eq!(host.handled("neighbour"), RESTARTED);
}

#[test]
fn nothing_starts_during_a_pause_or_beside_a_kubelet() {
    let switches: [fn(&mut Host, bool); 2] = [
        |host, on| host.has_kubelet = on,
        |host, on| {
            _ = host.bench.input(Input::Operator(OperatorEdit::Paused(PauseSource::Command, on)))
        },
    ];
    for switch in switches {
        let mut host = emptied();
        switch(&mut host, true);
        host.bench.chips[0].codes.clear();
        assert_eq!(host.run(90).handled("neighbour"), STOPPED);
        switch(&mut host, false);
        host.run(40);
        assert_eq!([host.handled("job"), host.handled("neighbour")], [RESTARTED; 2]);
    }
}

#[test]
fn what_was_stopped_is_started_even_if_the_setting_is_turned_off() {
    let mut host = emptied();
    host.recovery.container_recovery = Never;
    host.restart().run(40);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [RESTARTED; 2]);
}

#[test]
fn after_a_reboot_only_containers_with_a_restart_policy_are_started() {
    let mut host = faulty(Group);
    host.job("job").container.restart = RestartPolicy::Active;
    host.run(8).reboot().run(40);
    assert_eq!([host.handled("job"), host.handled("neighbour")], [RESTARTED, STOPPED]);
}

#[test]
fn a_job_that_keeps_crashing_is_stopped_and_started_all_the_same() {
    let mut host = faulty(Group);
    host.job("job").container.restart = RestartPolicy::Active;
    while host.handled("job") == UNTOUCHED {
        host.job("job").begin_run();
        host.run(1);
    }
    assert_eq!(host.run(40).handled("job"), RESTARTED);
}

#[test]
fn an_earlier_cordon_does_not_keep_a_container_stopped_and_a_later_one_does() {
    let mut host = faulty(Group);
    host.bench.act(1, Action::Cordon { note: None }).unwrap();
    host.run_until(|host| host.bench.resets.len() == 1);
    host.bench.act(0, Action::Cordon { note: None }).unwrap();
    assert_eq!([host.run(40).handled("job"), host.handled("neighbour")], [STOPPED, RESTARTED]);
}

#[test]
fn nothing_is_stopped_or_reset_until_the_fault_has_lasted_for_the_delay() {
    let mut host = Host::with(Recovery { container_recovery: Group, ..Recovery::default() });
    host.add("neighbour", &[1]).busy_on.clear();
    assert!(host.fault(0).run(9).blocked().contains("evict-delay"));
    assert!(host.bench.view(1).offered());
    host.bench.chips[0].codes.clear();
    assert_eq!(host.run(30).handled("neighbour"), UNTOUCHED);
    assert_eq!(host.fault(0).run(60).handled("neighbour"), RESTARTED);
}

#[test]
fn a_listing_that_comes_too_late_does_not_let_the_next_reset_skip_the_containers() {
    let mut host = Host::new(Group);
    host.add("idle", &[0]).busy_on.clear();
    host.bench.input(Input::Containers(ContainerReport::default()));
    assert_eq!(host.run(60).fault(0).run(40).handled("idle"), RESTARTED);
}

fn with_acceptance_test(container_recovery: ContainerRecovery) -> Host {
    Host::with(Recovery { container_recovery, has_acceptance_test: true, ..Recovery::default() })
}

#[test]
fn a_container_does_not_wait_for_a_test_that_an_earlier_cordon_rules_out() {
    let mut host = with_acceptance_test(Group);
    host.add("neighbour", &[1]);
    host.bench.act(1, Action::Cordon { note: None }).unwrap();
    host.fault(0).run_until(|host| host.bench.resets.len() == 1).run(40);
    assert_eq!(host.handled("neighbour"), RESTARTED);
    assert!(host.bench.kinds(1).contains(&"untested"));
}

#[test]
fn a_container_is_not_started_into_a_test_even_if_it_ran_beside_one() {
    let mut host = with_acceptance_test(Group);
    host.add("wide", &[0, 2]).busy_on = vec![0];
    host.bench.act(2, Action::Test).unwrap();
    host.run(5).fault(0).run_until(|host| host.bench.resets.len() == 1).run(40);
    host.bench.act(0, Action::Release).unwrap();
    assert_eq!(host.run(5).bench.kinds(2), ["testing"]);
    assert_eq!(host.handled("wide"), STOPPED);
}

#[test]
fn nothing_is_stopped_for_a_chip_that_has_failed_its_test() {
    let mut host = with_acceptance_test(Group);
    host.add("neighbour", &[1]);
    host.bench.act(0, Action::Test).unwrap();
    host.run(5).bench.test_exits(1);
    assert!(host.run(10).fault(0).run(40).blocked().contains("failed its acceptance test"));
    assert_eq!(host.handled("neighbour"), UNTOUCHED);
}

#[test]
fn containers_wait_for_the_acceptance_test() {
    let mut host = with_acceptance_test(Chip);
    host.add("job", &[0]);
    host.fault(0).run_until(|host| host.bench.resets.len() == 1).run(40);
    assert_eq!(host.handled("job"), STOPPED);
    host.bench.act(0, Action::Release).unwrap();
    assert_eq!(host.run(5).handled("job"), RESTARTED);
}
