//! Chips with several holders, and the ids that each mode offers.

use super::leases::*;
use super::*;

fn ids(snapshot: &Snapshot, resource: &str) -> Vec<String> {
    snapshot.units(resource).map(|unit| unit.id.0).collect()
}

fn names(holders: &[ContainerRef]) -> Vec<&str> {
    holders.iter().map(|holder| holder.pod.as_str()).collect()
}

fn kinds(snapshot: &Snapshot) -> Vec<&str> {
    snapshot.chips[0].reasons.iter().map(|reason| reason.cause.kind()).collect()
}

#[test]
fn a_split_chip_offers_its_partitions_in_place_of_itself() {
    for (mode, others) in
        [(Mode::Chips, &["chip-1"][..]), (Mode::Shares(2), &["chip-1-0", "chip-1-1"])]
    {
        let mut host = Host::new(mode);
        host.by_hand(100, "two");
        host.list(&device(0).id);
        let snapshot = host.hold("a", "two-100").decide();
        assert_eq!(Vec::from_iter(snapshot.resources()), ["chips", "two"]);
        assert_eq!(ids(&snapshot, "chips"), others);
        assert_eq!(ids(&snapshot, "two"), ["two-100"]);
        assert_eq!(names(&snapshot.chips[0].partitions[0].holders), ["a"]);
    }
}

#[test]
fn a_partition_that_is_listed_twice_is_offered_once() {
    let mut host = Host::new(Mode::Chips);
    host.by_hand(100, "two");
    host.list(&device(0).id);
    let listed = (*host.decide().chips[0].partitions[0].partition).clone();
    host.observe(Observation::Partitions(device(0).id, Ok(vec![listed; 2])));
    assert_eq!(ids(&host.decide(), "two"), ["two-100"]);
}

#[test]
fn a_chip_that_may_be_split_is_not_offered_whole() {
    let mut host = Host::new(Mode::Chips);
    let error = Error::new(ErrorKind::Failed, "list", "no");
    host.observe(Observation::Partitions(device(0).id, Err(error)));
    assert_eq!(kinds(&host.decide()), ["vnpus-unknown"]);
    host.list(&device(0).id);
    assert!(host.decide().chips[0].offered());
}

#[test]
fn leased_ids_follow_their_chip_and_each_chip_keeps_its_count() {
    let mut host = Host::new(Mode::Cores);
    host.take(&for_pod("a", &["npu-core-0", "npu-core-15"], 1, part_of("two"))).unwrap();
    let snapshot = host.decide();
    let of_chip_1 = snapshot.units(CORE_RESOURCE).filter(|unit| unit.chip.device.physical.0 == 1);
    let expected = [0, 9, 10, 11, 12, 13, 14, 15].map(|core| format!("npu-core-{core}"));
    assert_eq!(Vec::from_iter(of_chip_1.map(|unit| unit.id.0)), expected);
    assert_eq!(ids(&snapshot, CORE_RESOURCE).len(), 16);
}

#[test]
fn each_share_has_its_own_last_holder_and_a_claim_has_all_of_its() {
    let mut host = Host::new(Mode::Shares(4));
    host.hold("done", "chip-0-0").hold("b", "chip-0-1").hold("b", "chip-0-2").hold("c", "chip-0-0");
    assert_eq!(names(&host.decide().chips[0].holders), ["b", "c"]);

    let mut host = Host::new(CLAIMS);
    host.take(&for_claim("x", 0, part_of("one"))).unwrap();
    host.take(&for_claim("y", 0, part_of("one"))).unwrap();
    let claimants = [("x", "a"), ("x", "b"), ("y", "c")];
    host.input(Input::Claimants(claimants.map(|(claim, pod)| (claim.into(), holder(pod))).into()));
    let chip = host.hold("a", "chip-0").decide().chips.swap_remove(0);
    assert_eq!(names(&chip.holders), ["a", "b", "c"]);
    assert_eq!(names(&chip.partitions[0].holders), ["a", "b"]);
}

#[test]
fn a_process_is_at_home_while_any_pod_that_may_own_it_is() {
    let mut host = Host::new(Mode::Shares(4));
    host.hold("a", "chip-0-0").hold("b", "chip-0-1").pids = vec![7];
    host.run(30, Outcome::Done);
    host.listed.remove(0);
    assert_eq!(kinds(&host.run(300, Outcome::Done)), [""; 0]);
    host.hold("later", "chip-0-2").listed.remove(0);
    assert_eq!(kinds(&host.run(62, Outcome::Done)), ["leftover-process"]);
}

#[test]
fn a_fault_on_two_chips_of_a_pod_is_its_own_doing_whoever_else_is_there() {
    for (second_chip, separated) in [("job", false), ("another", true)] {
        let mut host = Host::new(Mode::Shares(4));
        let mut policy = Policy::default();
        policy.repeat.as_mut().unwrap().threshold = 1;
        host.input(Input::Policy(policy.into()));
        host.hold("job", "chip-0-0").hold(second_chip, "chip-1-0").hold("newer", "chip-0-1");
        for chip in 0..CHIPS {
            let health = present(Some(Severity::Major), &[RESTART]);
            host.observe(Observation::Health(device(chip).id, Ok(health)));
        }
        assert_eq!(kinds(&host.run(40, Outcome::Done)).contains(&"separation"), separated);
    }
}

#[test]
fn what_another_mode_gave_out_is_not_given_again() {
    let mut host = Host::new(Mode::Shares(4));
    assert_eq!(kinds(&host.hold("whole", "chip-0").decide()), ["other-mode"]);

    let mut host = Host::new(CLAIMS);
    host.take(&for_claim("a", 0, Extent::Whole)).unwrap();
    host.take(&for_claim("b", 1, part_of("two"))).unwrap();
    host.core.act("0", Action::Release, host.now).unwrap();
    let snapshot = host.restart(Mode::Chips).run(10, Outcome::Done);
    assert_eq!(kinds(&snapshot), ["other-mode"]);
    assert_eq!(Vec::from_iter(snapshot.resources()), ["chips"]);
    for chip in ["0", "1"] {
        host.core.act(chip, Action::Release, host.now).unwrap();
    }
    let snapshot = host.run(10, Outcome::Done);
    assert!(snapshot.chips[0].offered() && host.real.len() == 1);
    assert!(snapshot.partition_problems[0].ends_with("dynamic-vnpu is off"));
}
