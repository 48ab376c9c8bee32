//! What kubelet is offered: the chips, cut into ids as the node's mode says.

use std::collections::{BTreeMap, BTreeSet};

use npu_hal::{Device, DeviceId};

use super::{ChipView, Lease, Owner, PartitionView, Snapshot, Traits};

pub const CORE_RESOURCE: &str = "huawei.com/npu-core";
/// Under [`Mode::Claims`], the one name by which kubelet knows the agent.
pub const DRA_DRIVER: &str = "npu.huawei.com";
/// One for each percent.
pub const SOFT_SHARES: u32 = 100;
/// Far more than any chip has. Each takes an id, whatever the driver or the state file claims.
const MAX_CORES: u32 = 256;

/// How the node gives out its chips.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    /// Whole chips. Here and under both kinds of shares, a chip with partitions offers those instead.
    #[default]
    Chips,
    /// This many ids for each chip.
    Shares(u32),
    /// An id for each percent, and a lease to say which chip a pod's ids stand for.
    SoftShares,
    /// An id for each core, and a lease to say which chips or partition a pod's ids stand for.
    Cores,
    /// No ids: claims take leases.
    Claims { partitions: bool },
    /// Somebody else gives them out, if anybody does.
    Observed,
}

/// One id of kubelet's.
#[derive(Clone, Debug)]
pub struct Unit<'a> {
    pub id: DeviceId,
    /// The chip that the id stands for now, and whose health it has.
    pub chip: &'a ChipView,
    /// That of the chip which the id is named after, so it never changes.
    pub numa_node: Option<u32>,
    /// Set for a static partition.
    pub partition: Option<&'a PartitionView>,
    /// The lease that has this id.
    pub lease: Option<&'a Lease>,
}

impl Mode {
    /// How one device is given out on a node in this mode.
    pub fn of(self, device: &Device) -> Self {
        let divides = matches!(self, Self::Shares(_) | Self::SoftShares | Self::Cores);
        if divides && !Traits::of(device.backend).divisible { Self::Chips } else { self }
    }

    pub fn makes_partitions(self) -> bool {
        matches!(self, Self::Cores | Self::Claims { partitions: true })
    }

    /// Whether this mode gives leases to such an owner.
    pub(super) fn serves(self, owner: &Owner) -> bool {
        match owner {
            Owner::Pod { .. } => matches!(self, Self::Cores | Self::SoftShares),
            Owner::Claim { .. } => matches!(self, Self::Claims { .. }),
        }
    }
}

/// The cores that a chip can be split into.
pub fn cores(device: &Device) -> u32 {
    device.identity.splittable_cores.unwrap_or(0).min(MAX_CORES)
}

impl<'a> Unit<'a> {
    fn new(id: DeviceId, chip: &'a ChipView) -> Self {
        Self { id, chip, numa_node: chip.device.numa_node, partition: None, lease: None }
    }
}

impl Snapshot {
    /// What the device plugin registers. A resource whose chips are all split stays, with no units.
    pub fn resources(&self) -> BTreeSet<&str> {
        let whole = self.chips.iter().map(|chip| match self.mode.of(&chip.device) {
            Mode::Cores => CORE_RESOURCE,
            _ => chip.device.resource.as_str(),
        });
        match self.mode {
            Mode::Claims { .. } => BTreeSet::new(),
            Mode::Cores => whole.collect(),
            _ => whole
                .chain(self.static_partitions().map(|(_, it)| it.partition.resource.as_str()))
                .collect(),
        }
    }

    /// How the ids of one of [`Self::resources`] are given out.
    pub fn mode_of(&self, resource: &str) -> Mode {
        self.chips_of(resource).next().map_or(self.mode, |chip| self.mode.of(&chip.device))
    }

    /// Whether ids of this resource can name our chips in any mode. Pods outlive a change of mode.
    pub fn is_ours(&self, resource: &str) -> bool {
        let has = |chip: &ChipView| {
            chip.device.resource == resource
                || chip.partitions.iter().any(|it| it.partition.resource == resource)
        };
        resource == CORE_RESOURCE || self.awaited.contains(resource) || self.chips.iter().any(has)
    }

    /// Every id of one of [`Self::resources`].
    pub fn units<'a>(&'a self, resource: &str) -> impl Iterator<Item = Unit<'a>> + use<'a> {
        let unsplit =
            self.chips.iter().filter(|it| it.device.resource == resource && !it.is_split());
        let shares = |count| {
            let share = |chip: &'a ChipView, number| {
                Unit::new(DeviceId(format!("{}-{number}", chip.device.id)), chip)
            };
            unsplit.clone().flat_map(|chip| (0..count).map(move |n| share(chip, n))).collect()
        };
        let mut units = match self.mode_of(resource) {
            Mode::Cores if resource == CORE_RESOURCE => return self.core_units().into_iter(),
            Mode::Cores | Mode::Claims { .. } => return Vec::new().into_iter(),
            Mode::Chips | Mode::Observed => unsplit.map(|chip| self.whole_unit(chip)).collect(),
            Mode::Shares(count) => shares(count),
            Mode::SoftShares => self.follow_leases(shares(SOFT_SHARES)),
        };
        let partitions =
            self.static_partitions().filter(|(_, it)| it.partition.resource == resource);
        // The driver, or a damaged state, may list one twice.
        let mut listed = BTreeSet::new();
        let partitions = partitions.filter(|(_, it)| listed.insert(&it.partition.id));
        units.extend(partitions.map(|(chip, it)| Unit {
            partition: Some(it),
            ..Unit::new(it.partition.id.clone(), chip)
        }));
        units.into_iter()
    }

    /// One that we made is never offered: its lease may be live, and a later mode may destroy it.
    fn static_partitions(&self) -> impl Iterator<Item = (&ChipView, &PartitionView)> {
        let all =
            self.chips.iter().flat_map(|chip| chip.partitions.iter().map(move |it| (chip, it)));
        all.filter(|(_, partition)| !partition.made)
    }

    fn whole_unit<'a>(&'a self, own: &'a ChipView) -> Unit<'a> {
        let id = &own.device.id;
        let chip = self.chips.iter().find(|it| it.kubelet_id == *id).unwrap_or(own);
        Unit { chip, ..Unit::new(id.clone(), own) }
    }

    fn core_units(&self) -> Vec<Unit<'_>> {
        let homes = self.chips.iter().flat_map(|it| (0..cores(&it.device)).map(move |_| it));
        // Any core can stand for any chip, so a NUMA node would only mislead kubelet.
        let unit = |(number, chip)| Unit {
            numa_node: None,
            ..Unit::new(DeviceId(format!("npu-core-{number}")), chip)
        };
        self.follow_leases(homes.enumerate().map(unit).collect())
    }

    /// Points leased ids at their leases' chips, and as few free ids elsewhere as leaves each chip
    /// with its own number of them. So a sick chip takes its pods' ids and its free room with it.
    fn follow_leases<'a>(&'a self, mut units: Vec<Unit<'a>>) -> Vec<Unit<'a>> {
        let mut leased = BTreeMap::new();
        for lease in self.leases.values() {
            let Owner::Pod { ids, .. } = &lease.owner else { continue };
            for (index, id) in ids.iter().enumerate() {
                let part = lease.parts.get(index * lease.parts.len() / ids.len());
                let chip = part.and_then(|part| self.chip(&part.chip));
                leased.extend(chip.map(|chip| (id, (&**lease, chip))));
            }
        }
        // For each chip, how many ids it has lost, less those that it has gained.
        let mut owed = BTreeMap::<&DeviceId, i64>::new();
        for unit in &mut units {
            if let Some(&(lease, chip)) = leased.get(&unit.id) {
                *owed.entry(&unit.chip.device.id).or_default() += 1;
                *owed.entry(&chip.device.id).or_default() -= 1;
                (unit.lease, unit.chip) = (Some(lease), chip);
            }
        }
        let short = owed.clone().into_iter().flat_map(|(id, count)| (0..count).map(move |_| id));
        let mut short = short.filter_map(|id| self.chip(id));
        for unit in units.iter_mut().filter(|unit| unit.lease.is_none()) {
            if let Some(excess) = owed.get_mut(&unit.chip.device.id).filter(|it| **it < 0) {
                *excess += 1;
                unit.chip = short.next().unwrap_or(unit.chip);
            }
        }
        units
    }
}
