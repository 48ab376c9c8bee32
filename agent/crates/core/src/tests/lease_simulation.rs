//! Leases under any order of calls, writes, driver answers, crashes and an administrator's changes.

use super::leases::*;
use super::*;

#[derive(Clone, Debug)]
enum Step {
    /// The owner decides the chip and the extent, so that asking again is common.
    ResourceRequest(usize),
    GiveUp(usize),
    End(usize),
    Write,
    Drive(Outcome),
    List(u32),
    Wait(u64),
    ByHand(u32, usize),
    UndoByHand,
    /// What was ordered takes effect before the next start, after it, or never.
    Crash(Option<bool>),
    LoseProbe {
        done: bool,
    },
    Reboot {
        replays: bool,
    },
}

const OWNERS: usize = 14;

fn lease(owner: usize) -> Lease {
    let extent = match owner / 2 {
        0 => Extent::Whole,
        other => part_of(TEMPLATES[other % TEMPLATES.len()].0),
    };
    for_claim(&owner.to_string(), owner as u32 % CHIPS, extent)
}

fn step() -> impl Strategy<Value = Step> {
    use Outcome::*;
    prop_oneof![
        12 => (0..OWNERS).prop_map(Step::ResourceRequest),
        2 => (0..OWNERS).prop_map(Step::GiveUp),
        6 => (0..OWNERS).prop_map(Step::End),
        12 => Just(Step::Write),
        8 => prop::sample::select(vec![Done, Done, Refused, DoneButFailed]).prop_map(Step::Drive),
        2 => (0..CHIPS).prop_map(Step::List),
        3 => prop::sample::select(vec![1, 6, 70]).prop_map(Step::Wait),
        1 => (0..CHIPS, 0..TEMPLATES.len()).prop_map(|(chip, size)| Step::ByHand(chip, size)),
        1 => Just(Step::UndoByHand),
        2 => any::<Option<bool>>().prop_map(Step::Crash),
        1 => any::<bool>().prop_map(|done| Step::LoseProbe { done }),
        1 => any::<bool>().prop_map(|replays| Step::Reboot { replays }),
    ]
}

struct World {
    host: Host,
    /// What each owner was answered, and has not ended.
    given: BTreeMap<usize, Option<u32>>,
    /// Calls of a dead agent's that the driver is still working on.
    late: Vec<PartitionCommand>,
}

impl World {
    fn ask(&mut self, owner: usize) {
        let (host, asked) = (&mut self.host, lease(owner));
        match host.core.lease(asked.clone(), host.now.at) {
            Ok(given) => {
                let (chip, number) = (&asked.items[0].chip, given[0].number);
                assert!(host.on_disk.allocation.leases.contains_key(&asked.key));
                assert!(
                    number
                        .is_none_or(|number| host.real.get(&number).is_some_and(|vnpu| vnpu.ours))
                );
                assert_eq!(*self.given.entry(owner).or_insert(number), number);
                let others = self.given.iter().filter(|(other, _)| **other != owner);
                for (_, theirs) in others.filter(|(other, _)| lease(**other).items[0].chip == *chip)
                {
                    assert!(number.is_some() && theirs.is_some() && *theirs != number);
                }
            }
            Err(LeaseRefusal::Pending(_)) => {}
            Err(_) => host.abandon(&asked.key),
        }
    }

    /// Nothing could tell a twin of a stored intent from its result, so none is made.
    fn by_hand(&mut self, chip: u32, template: &str) {
        let host = &mut self.host;
        host.decide();
        let latest = host.unwritten.iter().map(|(_, state)| state);
        let records = latest.chain([&host.on_disk]).flat_map(|state| &state.allocation.vnpus);
        let number =
            splittable(chip).partition_numbers.find(|number| !host.real.contains_key(number));
        let number = number.unwrap();
        if records.filter(|record| record.number == number && record.template == template).count()
            == 0
        {
            let _ = host.make(&device(chip).id, partition(number, template), false);
            host.list(&device(chip).id);
        }
    }

    fn land(&mut self, orders: Vec<PartitionCommand>, heard: bool) {
        for order in orders {
            let _ = self.host.carry_out(&order);
            if heard {
                self.host.list(order.chip());
            }
        }
    }

    fn apply(&mut self, step: Step) {
        let host = &mut self.host;
        match step {
            Step::ResourceRequest(owner) => self.ask(owner),
            Step::GiveUp(owner) => host.abandon(&lease(owner).key),
            Step::End(owner) => {
                host.end_lease(&lease(owner).key);
                self.given.remove(&owner);
            }
            Step::Write => host.write(),
            Step::Drive(outcome) => host.drive(outcome),
            Step::List(chip) => host.list(&device(chip).id),
            Step::Wait(seconds) => {
                // A call ends within a minute.
                if seconds > 1 {
                    host.drive(Outcome::Done);
                    let late = std::mem::take(&mut self.late);
                    self.land(late, true);
                }
                self.host.poll(Duration::from_secs(seconds));
            }
            Step::ByHand(chip, size) => self.by_hand(chip, TEMPLATES[size].0),
            Step::UndoByHand => host.real.retain(|_, vnpu| vnpu.ours),
            Step::Crash(lands) => {
                let orders = std::mem::take(&mut host.orders);
                // The driver would serve a second Make of a number only after the first.
                let makes =
                    |command: &PartitionCommand| matches!(command, PartitionCommand::Create { .. });
                match lands {
                    Some(true) if orders.iter().all(makes) => self.late.extend(orders),
                    Some(_) => self.land(orders, false),
                    None => {}
                }
                self.host.restart(CLAIMS);
            }
            Step::LoseProbe { done } => {
                let orders = std::mem::take(&mut host.orders);
                host.input(crash());
                host.decide();
                self.land(if done { orders } else { Vec::new() }, false);
                (0..CHIPS).for_each(|chip| self.host.list(&device(chip).id));
                let described = (0..CHIPS).map(|chip| device(chip).id).collect();
                self.host.observe(Observation::Discovery(Discovery {
                    described,
                    ..Discovery::default()
                }));
            }
            Step::Reboot { replays } => {
                self.late.clear();
                host.real.retain(|_, _| replays);
                host.on_disk.rebooted(Duration::ZERO);
                host.restart(CLAIMS);
            }
        }
        self.check();
    }

    fn check(&mut self) {
        let snapshot = self.host.decide();
        let chips: BTreeSet<_> = self.host.orders.iter().map(PartitionCommand::chip).collect();
        assert_eq!(chips.len(), self.host.orders.len(), "two changes to one chip");
        for order in &self.host.orders {
            if let PartitionCommand::Destroy { number, .. } = order {
                assert!(
                    !self.given.values().any(|given| *given == Some(*number)),
                    "{number} is held"
                );
            }
        }
        // The driver changes one chip at a time, so a late call comes before any later one.
        let overtaken =
            self.late.extract_if(.., |command| chips.contains(command.chip())).collect();
        self.land(overtaken, true);
        assert!(self.given.keys().all(|owner| snapshot.leases.contains_key(&lease(*owner).key)));
        for chip in &snapshot.chips {
            let size = |lease: &Arc<Lease>| match lease.items[0].partition() {
                Some((_, name)) => partition(0, name).template.cores,
                None => CORES,
            };
            assert!(chip.leases.iter().map(size).sum::<u32>() <= CORES);
        }
    }

    fn calm(&mut self) {
        self.apply(Step::Wait(6));
        (0..CHIPS).for_each(|chip| self.host.list(&device(chip).id));
        self.host.run(40, Outcome::Done);
        self.host.poll(Duration::from_secs(70)).run(3, Outcome::Done);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 300, ..seeded(200) })]

    #[test]
    fn nothing_is_given_twice_destroyed_in_error_or_leaked(
        steps in prop::collection::vec(step(), 1..150),
    ) {
        let mut world = World { host: Host::new(CLAIMS), given: BTreeMap::new(), late: Vec::new() };
        steps.into_iter().for_each(|step| world.apply(step));

        world.apply(Step::UndoByHand);
        world.calm();
        let leases = world.host.decide().leases.into_values();
        let wanted: BTreeSet<_> = leases.filter_map(|lease| lease.items[0].number).collect();
        prop_assert_eq!(world.host.real.keys().copied().collect::<BTreeSet<_>>(), wanted);

        (0..OWNERS).for_each(|owner| world.apply(Step::End(owner)));
        world.calm();
        prop_assert!(world.host.real.is_empty() && world.host.on_disk.allocation.is_empty());
    }
}
