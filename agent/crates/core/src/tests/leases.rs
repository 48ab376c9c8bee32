//! Leases, and the partitions that they need, on a driver and a disk that the test moves.

use npu_hal::{Partition, Template};

use super::*;

pub const TEMPLATES: [(&str, u32); 3] = [("one", 1), ("two", 2), ("four", 4)];
pub const CORES: u32 = 8;
pub const CHIPS: u32 = 2;
pub const CLAIMS: Mode = Mode::Claims { partitions: true };

fn template(name: &str) -> Template {
    let mut template = Template::default();
    let (name, cores) = TEMPLATES.into_iter().find(|template| template.0 == name).unwrap();
    (template.name, template.cores) = (name.to_owned(), cores);
    template
}

pub fn splittable(number: u32) -> Device {
    let mut device = device(number);
    (device.resource, device.identity.splittable_cores) = ("chips".to_owned(), Some(CORES));
    device.identity.hbm_mib = Some(1000);
    device.templates = TEMPLATES.map(|(name, _)| template(name)).into();
    device.partition_numbers = 100 + 16 * number..116 + 16 * number;
    device
}

pub fn partition(number: u32, name: &str) -> Partition {
    let mut partition = Partition::default();
    (partition.id, partition.resource) = (DeviceId(format!("{name}-{number}")), name.to_owned());
    (partition.number, partition.template) = (number, template(name));
    partition
}

pub fn part_of(template: &str) -> Extent {
    Extent::Partition { template: template.to_owned() }
}

pub fn holder(pod: &str) -> ContainerRef {
    ContainerRef { namespace: "default".into(), pod: pod.into(), container: "main".into() }
}

pub fn for_pod(pod: &str, ids: &[&str], chip: u32, extent: Extent) -> Lease {
    let ids = ids.iter().map(|id| KubeletId((*id).to_owned())).collect();
    let owner = Owner::Pod { uid: pod.into(), name: holder(pod).pod_name(), ids };
    Lease::new(pod.into(), owner, vec![LeaseItem::new(device(chip).id, extent)])
}

pub fn for_claim(name: &str, chip: u32, extent: Extent) -> Lease {
    let owner = Owner::Claim { uid: name.into(), namespace: "default".into(), name: name.into() };
    Lease::new(name.into(), owner, vec![LeaseItem::new(device(chip).id, extent)])
}

/// How the driver takes an order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Done,
    Refused,
    DoneButFailed,
}

pub struct Real {
    pub chip: DeviceId,
    pub partition: Partition,
    pub ours: bool,
}

pub struct Host {
    pub core: Core,
    pub now: Timestamp,
    pub on_disk: PersistedState,
    pub unwritten: Option<(u64, PersistedState)>,
    pub orders: Vec<PartitionCommand>,
    /// By number.
    pub real: BTreeMap<u32, Real>,
    pub listed: Vec<(KubeletId, ContainerRef)>,
    pub pids: Vec<u32>,
}

impl Host {
    pub fn new(mode: Mode) -> Self {
        let (now, on_disk) = Default::default();
        let core = Core::new(
            CoreConfig {
                timing: TIMING,
                mode,
                recovery: Default::default(),
                drivers: vec![BackendKind::Ascend],
            },
            Arc::default(),
            PersistedState::default(),
            now,
        );
        let (unwritten, orders, real, listed, pids) = Default::default();
        let mut host = Self { core, now, on_disk, unwritten, orders, real, listed, pids };
        host.restart(mode);
        host
    }

    pub fn restart(&mut self, mode: Mode) -> &mut Self {
        let memory = serde_json::from_str(&serde_json::to_string(&self.on_disk).unwrap()).unwrap();
        self.core = Core::new(
            CoreConfig {
                timing: TIMING,
                mode,
                recovery: Default::default(),
                drivers: vec![BackendKind::Ascend],
            },
            Arc::default(),
            memory,
            self.now,
        );
        (self.unwritten, self.orders) = Default::default();
        self.decide();
        for number in 0..CHIPS {
            self.observe(Observation::Described(Box::new(splittable(number))));
            self.list(&device(number).id);
        }
        let described = (0..CHIPS).map(|chip| device(chip).id).collect();
        self.observe(Observation::Discovery(Discovery { described, ..Discovery::default() }));
        self.poll(Duration::ZERO)
    }

    pub fn input(&mut self, input: Input) -> &mut Self {
        self.core.handle(input, self.now);
        self
    }

    pub fn end_lease(&mut self, key: &str) {
        self.input(Input::LeaseEnded(key.to_owned()));
    }

    pub fn abandon(&mut self, key: &str) {
        self.input(Input::Abandoned(key.to_owned()));
    }

    pub fn observe(&mut self, observation: Observation) {
        self.input(Input::Driver(observation));
    }

    pub fn list(&mut self, chip: &DeviceId) {
        let own = self.real.values().filter(|vnpu| vnpu.chip == *chip);
        let listed = own.map(|vnpu| vnpu.partition.clone()).collect();
        self.observe(Observation::Partitions(chip.clone(), Ok(listed)));
    }

    /// Time passes, and the chips and kubelet are heard from. Processes are on chip 0.
    pub fn poll(&mut self, after: Duration) -> &mut Self {
        self.now.at = self.now.at + after;
        for number in 0..CHIPS {
            let pids = processes(Some(if number == 0 { &self.pids } else { &[] }), 0);
            self.observe(Observation::Health(device(number).id, Ok(present(None, &[]))));
            self.observe(Observation::Sample(
                device(number).id,
                Group::Processes,
                pids,
                Uptime::default(),
            ));
        }
        self.input(Input::Holders(Ok(self.listed.clone()))).decide();
        self
    }

    pub fn decide(&mut self) -> Snapshot {
        let decision = self.core.advance(self.now);
        self.unwritten =
            decision.state.map(|state| (decision.revision, state)).or(self.unwritten.take());
        self.orders.extend(decision.partitions);
        Snapshot::clone(&decision.snapshot)
    }

    pub fn write(&mut self) {
        if let Some((revision, memory)) = self.unwritten.take() {
            self.on_disk = memory;
            self.input(Input::Stored(Ok(revision)));
        }
    }

    pub fn cores_used(&self, chip: &DeviceId) -> u32 {
        let own = self.real.values().filter(|vnpu| vnpu.chip == *chip);
        own.map(|vnpu| vnpu.partition.template.cores).sum()
    }

    pub fn make(&mut self, chip: &DeviceId, partition: Partition, ours: bool) -> Result<(), Error> {
        if self.real.contains_key(&partition.number) {
            return Err(Error::new(ErrorKind::Failed, NUMBER_TAKEN, "it is in use"));
        } else if self.cores_used(chip) + partition.template.cores > CORES {
            return Err(Error::new(ErrorKind::Failed, "make", "no room"));
        }
        self.real.insert(partition.number, Real { chip: chip.clone(), partition, ours });
        Ok(())
    }

    pub fn carry_out(&mut self, order: &PartitionCommand) -> Result<(), Error> {
        match order {
            PartitionCommand::Create { chip, number, template } => {
                self.make(chip, partition(*number, template), true)
            }
            PartitionCommand::Destroy { number, .. } => {
                assert!(
                    self.real.remove(number).is_none_or(|vnpu| vnpu.ours),
                    "{number} is foreign"
                );
                Ok(())
            }
        }
    }

    pub fn drive(&mut self, outcome: Outcome) {
        let failure = Err(Error::new(ErrorKind::Failed, "call", "the driver says no"));
        for order in std::mem::take(&mut self.orders) {
            let result = match outcome {
                Outcome::Done => self.carry_out(&order),
                Outcome::Refused => failure.clone(),
                Outcome::DoneButFailed => self.carry_out(&order).and(failure.clone()),
            };
            self.list(order.chip());
            self.decide();
            self.observe(Observation::PartitionDone(order, result));
        }
    }

    pub fn run(&mut self, seconds: u32, outcome: Outcome) -> Snapshot {
        for _ in 0..seconds {
            self.poll(SECOND).write();
            self.decide();
            self.drive(outcome);
        }
        self.decide()
    }

    pub fn take_with(
        &mut self,
        lease: &Lease,
        outcome: Outcome,
    ) -> Result<Vec<LeasedDevice>, String> {
        for _ in 0..20 {
            match self.core.lease(lease.clone(), self.now.at) {
                Ok(given) => return Ok(given),
                Err(LeaseRefusal::Pending(_)) => drop(self.run(1, outcome)),
                Err(LeaseRefusal::Occupied(error) | LeaseRefusal::Final(error)) => {
                    self.abandon(&lease.key);
                    return Err(error.to_string());
                }
            }
        }
        panic!("{lease:?} is never settled");
    }

    pub fn take(&mut self, lease: &Lease) -> Result<Option<u32>, String> {
        self.take_with(lease, Outcome::Done).map(|given| given[0].number)
    }

    pub fn hold(&mut self, pod: &str, id: &str) -> &mut Self {
        self.listed.push((KubeletId(id.to_owned()), holder(pod)));
        self.poll(SECOND)
    }

    pub fn by_hand(&mut self, number: u32, template: &str) {
        self.make(&device(0).id, partition(number, template), false).unwrap();
    }

    fn numbers_after_a_while(&mut self) -> Vec<u32> {
        self.run(10, Outcome::Done);
        self.real.keys().copied().collect()
    }
}

#[test]
fn nothing_is_made_or_answered_until_it_is_on_disk() {
    let (mut host, lease) = (Host::new(CLAIMS), for_claim("a", 0, part_of("two")));
    assert!(matches!(host.core.lease(lease.clone(), host.now.at), Err(LeaseRefusal::Pending(_))));
    assert_eq!(host.poll(SECOND).poll(SECOND).orders, []);
    host.input(Input::Stored(Err("no space".into())));
    assert_eq!(host.take(&lease).unwrap_err(), "it cannot be recorded: no space");
    assert!(host.decide().leases.is_empty() && host.orders.is_empty());
}

#[test]
fn a_lease_is_the_same_when_asked_again_even_after_a_restart_or_on_a_cordoned_chip() {
    let (mut host, lease) = (Host::new(CLAIMS), for_claim("a", 0, part_of("two")));
    assert_eq!(host.take(&lease), Ok(Some(100)));
    host.restart(CLAIMS)
        .core
        .act("0", Action::Cordon { note: None }, Timestamp::default())
        .unwrap();
    assert_eq!(host.take(&lease), Ok(Some(100)));
    assert!(host.take(&for_claim("a", 1, Extent::Whole)).unwrap_err().contains("already"));
    assert!(host.take(&for_claim("b", 0, part_of("one"))).unwrap_err().contains("is unfit"));
    assert_eq!(host.numbers_after_a_while(), [100]);
    host.end_lease("a");
    assert_eq!(host.numbers_after_a_while(), [0; 0]);
    assert!(host.on_disk.allocation.is_empty());
}

#[test]
fn a_refusal_names_what_is_in_the_way() {
    let mut host = Host::new(CLAIMS);
    host.by_hand(100, "four");
    host.list(&device(0).id);
    host.hold("old", "chip-1");
    assert_eq!(host.take(&for_claim("a", 0, part_of("two"))), Ok(Some(101)));
    for (chip, extent, words) in [
        (0, part_of("four"), "chip-0 has 2 cores free, and four needs 4"),
        (0, part_of("nine"), "chip-0 has no template \"nine\"; it has one, two, four"),
        (0, Extent::Whole, "claim default/a has a two of chip-0"),
        (1, part_of("one"), "chip-1 is held by pod default/old"),
        (7, Extent::Whole, "this node has no chip \"chip-7\""),
    ] {
        assert_eq!(host.take(&for_claim("b", chip, extent)), Err(words.to_owned()));
    }
    host.end_lease("a");
    let whole = host.take(&for_claim("b", 0, Extent::Whole));
    assert_eq!(whole.unwrap_err(), "chip-0 has the vNPU four-100");
}

#[test]
fn shares_add_up_to_one_chip_in_cores_and_in_memory() {
    let mut host = Host::new(Mode::SoftShares);
    let mut take = |pod, percent, memory_mib| {
        host.take(&for_pod(pod, &[pod], 0, Extent::Share { percent, memory_mib }))
    };
    assert_eq!(take("a", 60, 500), Ok(Some(0)));
    assert_eq!(take("b", 41, 1).unwrap_err(), "chip-0 has 40% free, and not 41%");
    assert_eq!(take("b", 40, 501).unwrap_err(), "chip-0 has 500 MiB free, and not 501");
    assert_eq!(take("b", 40, 500), Ok(Some(1)));
}

#[test]
fn a_twin_made_by_hand_since_the_last_listing_is_neither_given_out_nor_destroyed() {
    let mut host = Host::new(CLAIMS);
    host.by_hand(100, "two");
    assert_eq!(host.take(&for_claim("a", 0, part_of("two"))), Ok(Some(101)));
    host.end_lease("a");
    assert_eq!(host.numbers_after_a_while(), [100]);
}

#[test]
fn only_the_listing_says_whether_a_call_worked() {
    let (mut host, lease) = (Host::new(CLAIMS), for_claim("a", 0, part_of("two")));
    assert!(host.take_with(&lease, Outcome::Refused).unwrap_err().contains("the driver says no"));
    host.run(2, Outcome::Refused);
    assert!(host.on_disk.allocation.is_empty());
    assert!(host.take_with(&lease, Outcome::DoneButFailed).is_ok());
    host.end_lease("a");
    assert!(host.run(8, Outcome::Refused).partition_problems[0].contains("cannot be destroyed"));
    assert_eq!(host.numbers_after_a_while(), [0; 0]);
}

#[test]
fn a_pods_lease_outlasts_empty_listings_and_reboots_and_ends_with_the_pod() {
    let mut host = Host::new(Mode::Cores);
    for (pod, id) in [("a", "npu-core-0"), ("b", "npu-core-1"), ("c", "npu-core-2")] {
        host.take(&for_pod(pod, &[id], 0, part_of("one"))).unwrap();
    }
    host.real.clear();
    host.on_disk.rebooted(Duration::ZERO);
    host.restart(Mode::Cores).run(900, Outcome::Done);
    assert_eq!(host.numbers_after_a_while(), [100, 101, 102]);

    host.hold("a", "npu-core-0").hold("b", "npu-core-1");
    host.input(Input::PodEnded("a".into(), PodEnd::Deleted));
    host.input(Input::PodEnded("b".into(), PodEnd::Finished));
    assert_eq!(host.numbers_after_a_while(), [100, 102], "kubelet still runs the deleted pod");
    host.listed.clear();
    assert_eq!(host.numbers_after_a_while(), [102]);
    assert_eq!(host.take(&for_pod("d", &["npu-core-2"], 0, Extent::Whole)), Ok(None));
    assert!(host.real.is_empty());
}

#[test]
fn a_lease_or_a_partition_keeps_a_reset_away() {
    let mut host = Host::new(CLAIMS);
    let reset = |host: &mut Host| match host.core.act("1", Action::Reset, host.now) {
        Err(CommandError::CannotReset { blockers, .. }) => Err(blockers.to_string()),
        other => Ok(other.unwrap()),
    };
    host.take(&for_claim("a", 0, Extent::Whole)).unwrap();
    assert!(reset(&mut host).unwrap_err().ends_with("chip-0 is held by claim default/a"));
    host.end_lease("a");
    host.by_hand(100, "one");
    host.list(&device(0).id);
    assert!(reset(&mut host).unwrap_err().ends_with("chip-0 has the vNPU one-100"));
    host.real.clear();
    host.list(&device(0).id);
    reset(&mut host).unwrap();
    assert!(host.take(&for_claim("b", 0, Extent::Whole)).unwrap_err().contains("is unfit"));
}
