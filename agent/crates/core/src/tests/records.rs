//! Records follow the chip and not the slot, and end only in ways that are reported.

use super::*;
use crate::absent_chips::MAX_ABSENT_CHIPS;

impl Bench {
    /// One chip for each die id.
    fn with_dies(dies: &[&str]) -> Self {
        let mut bench = Self::with(dies.len() as u32, |policy| policy.repeat = None);
        bench.put(dies).open_driver().tick();
        bench
    }

    /// An empty die id is one that cannot be read.
    fn put(&mut self, dies: &[&str]) -> &mut Self {
        for (truth, die) in self.chips.iter_mut().zip(dies) {
            truth.device.identity.uuid = (!die.is_empty()).then(|| (*die).to_owned());
        }
        self
    }

    fn separate(&mut self, slot: usize) -> &mut Self {
        self.blip(slot, TWO_STRIKES).blip(slot, TWO_STRIKES)
    }

    fn slots_with(&mut self, kind: &str) -> Vec<usize> {
        (0..self.chips.len()).filter(|slot| self.kinds(*slot).contains(&kind)).collect()
    }

    fn adopt(&mut self, slot: u32, die: &str) -> &mut Self {
        self.input(Input::Operator(OperatorEdit::Adopt {
            chip: device(slot).id,
            die_id: Some(die.to_owned()),
            code: FaultCode(TWO_STRIKES),
            level: Level::ManuallySeparate,
            unix_ms: None,
        }))
    }

    fn lifts(&mut self) -> Vec<LiftedBy> {
        let lifted_by = |transition| match transition {
            Transition::SeparationLifted { by, .. } => Some(by),
            _ => None,
        };
        self.decide().transitions.into_iter().filter_map(lifted_by).collect()
    }
}

#[test]
fn a_count_moves_with_its_chip() {
    let mut bench = Bench::with_dies(&["a", "b"]);
    bench.blip(0, TWO_STRIKES).put(&["b", "a"]).restart();
    bench.blip(0, TWO_STRIKES).blip(1, TWO_STRIKES);
    assert_eq!(bench.slots_with("separation"), [1]);
}

#[test]
fn a_chip_that_moves_to_a_slot_that_was_empty_takes_its_separation_along() {
    let mut bench = Bench::with_dies(&["a"]);
    let mut moved = bench.separate(0).chips[0].clone();
    let die = moved.device.identity.uuid.take();
    moved.device = device(1);
    moved.device.identity.uuid = die;
    bench.chips = vec![moved];
    bench.restart();
    assert_eq!([bench.kinds(0), bench.kinds(1)], [["missing"], ["separation"]]);
}

#[test]
fn a_die_id_that_cannot_be_read_or_is_blank_moves_nothing() {
    let mut bench = Bench::with_dies(&["a", "b"]);
    bench.separate(0);
    for unread in ["", "00000000-00000000", "FFFFFFFF-FFFFFFFF"] {
        assert_eq!(bench.put(&[unread, unread]).restart().slots_with("separation"), [0]);
    }
    assert_eq!(bench.put(&["b", "a"]).restart().slots_with("separation"), [1]);
}

#[test]
fn chips_with_the_same_die_id_keep_their_own_records() {
    let mut bench = Bench::with_dies(&["same", "same", ""]);
    bench.separate(0).restart().put(&["same"; 3]).open_driver().tick();
    assert_eq!(bench.slots_with("separation"), [0]);
    assert_eq!(bench.restart().slots_with("separation"), [0]);
}

#[test]
fn the_records_of_absent_chips_are_bounded_and_separated_ones_are_kept_longest() {
    let mut bench = Bench::with_dies(&["bad"]);
    bench.separate(0);
    for spare in 0..2 * MAX_ABSENT_CHIPS {
        assert!(!bench.put(&[&format!("spare-{spare}")]).open_driver().tick().separated());
    }
    assert_eq!(bench.on_disk.absent.len(), MAX_ABSENT_CHIPS);
    assert!(bench.put(&["bad"]).reboot().separated());
}

#[test]
fn a_separation_from_the_config_map_goes_to_the_chip_that_earned_it() {
    let mut bench = Bench::with_dies(&["b", "a", "new", ""]);
    bench.adopt(0, "a").adopt(2, "gone").adopt(3, "unread").tick();
    assert_eq!(bench.slots_with("separation"), [1, 3]);
    assert_eq!(
        bench.put(&["gone", "a", "new", "other"]).restart().slots_with("separation"),
        [0, 1]
    );
}

#[test]
fn no_edit_of_the_policy_lifts_what_only_an_operator_may() {
    let edits: [fn(&mut Policy); 3] = [
        |policy| policy.frequency.clear(),
        |policy| policy.frequency.values_mut().for_each(|rule| rule.release = Some(HOUR)),
        |policy| policy.frequency.values_mut().for_each(|rule| rule.level = Level::NotHandle),
    ];
    for edit in edits {
        let mut bench = Bench::with_dies(&["a", "b"]);
        bench.adopt(1, "b").separate(0).run(30).change_policy(edit).skip(100 * HOUR).restart();
        assert!(bench.view(0).must_leave() && bench.view(1).must_leave());
        bench.act(0, Action::Release).unwrap();
        bench.input(Input::Operator(OperatorEdit::Release(device(1).id)));
        assert_eq!(bench.lifts(), [LiftedBy::Operator; 2]);
        assert!(bench.view(0).offered() && bench.view(1).offered());
    }
}

#[test]
fn a_count_outlasts_the_removal_of_its_rule() {
    let mut bench = Bench::with_dies(&["a"]);
    bench.blip(0, TWO_STRIKES).change_policy(|policy| policy.frequency.clear()).run(5);
    bench.change_policy(|policy| policy.frequency = Policy::default().frequency);
    assert!(bench.blip(0, TWO_STRIKES).separated());
}

#[test]
fn a_lift_by_time_or_by_policy_is_reported() {
    let separated = || {
        let mut bench = Bench::with(1, |policy| policy.repeat.as_mut().unwrap().threshold = 1);
        bench.tick().blip(0, RESTART);
        bench
    };
    let switch_off = |policy: &mut Policy| (policy.repeat, policy.repeat_disabled) = (None, true);
    assert_eq!(separated().change_policy(switch_off).lifts(), [LiftedBy::Policy]);
    let mut bench = separated();
    bench.now.at = bench.now.at + 48 * HOUR;
    assert_eq!(bench.lifts(), [LiftedBy::Time]);
}

#[test]
fn an_adopted_separation_keeps_its_release_time_when_its_rule_goes() {
    let code = FaultCode(TWO_STRIKES);
    let mut bench = Bench::with_dies(&["a"]);
    bench.adopt(0, "a").run(5);
    bench.change_policy(|policy| policy.frequency.get_mut(&code).unwrap().release = Some(HOUR));
    bench.tick().change_policy(|policy| policy.frequency.clear()).run(60).restart();
    assert!(bench.separated());
    assert!(!bench.skip(HOUR).separated());
}

#[test]
fn a_chip_that_may_be_the_separated_one_is_withheld_until_it_is_identified_or_released() {
    let swapped = || {
        let mut bench = Bench::with_dies(&["a", "b"]);
        bench.separate(0).put(&["b", ""]).restart().restart();
        assert_eq!([bench.kinds(0), bench.kinds(1)], [vec![], vec!["unidentified"]]);
        assert!(!bench.view(1).offered() && !bench.view(1).must_leave());
        bench
    };
    assert_eq!(swapped().put(&["b", "a"]).open_driver().kinds(1), ["separation"]);
    assert!(swapped().put(&["b", "new"]).open_driver().view(1).offered());
    let mut bench = swapped();
    bench.act(1, Action::Release).unwrap();
    assert!(bench.view(1).offered());
}

#[test]
fn a_first_start_lasts_through_restarts_until_the_config_map_has_been_read() {
    let mut bench = Bench::with_dies(&["a"]);
    assert!(bench.restart().decide().snapshot.first_start);
    bench.input(Input::Operator(OperatorEdit::AdoptionDone)).tick();
    assert!(!bench.restart().decide().snapshot.first_start);
}

proptest! {
    #![proptest_config(seeded(40))]

    /// Four of six chips are in the slots at any time.
    #[test]
    fn however_chips_are_moved_separations_follow_them_and_cordons_stay(
        moves in prop::collection::vec(
            (Just(vec!["a", "b", "c", "d", "e", "f"]).prop_shuffle(), any::<bool>()),
            1..6,
        ),
    ) {
        let mut bench = Bench::with_dies(&["a", "b", "c", "d"]);
        bench.act(1, Action::Cordon { note: None }).unwrap();
        bench.separate(0).separate(2);
        for (dies, restarts) in moves {
            bench.put(&dies);
            if restarts { bench.reboot() } else { bench.open_driver().tick() };
            let expected: Vec<_> = (0..4).filter(|slot| ["a", "c"].contains(&dies[*slot])).collect();
            prop_assert_eq!(bench.slots_with("separation"), expected);
            prop_assert_eq!(bench.slots_with("cordon"), [1]);
        }
    }
}
