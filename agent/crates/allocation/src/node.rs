//! The allocation of all of the node's chips.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_model::{
    Activity, BackendKind, ChipView, ContainerRef, IdMapping, IdMappings, InventoryChange,
    KubeletId, Lease, LeaseError, LeaseRefusal, LeasedDevice, Leases, Mode, Moment, Observation,
    PartitionCommand, PodEnd, PodFacts, PodName, Policy, Reason, StorageStatus, Timestamp, Timing,
    VnpuId,
};
use npu_agent_state::{PersistedChip, PersistedState, allocation as stored};
use npu_hal::{DeviceId, Group};

use crate::attribution::{Attribution, named_by};
use crate::chip::{Chip, Chips};
use crate::id_map::DeviceIdMap;
use crate::lease_table::LeaseTable;
use crate::leasing::{Fitness, Leasing, failed, under_way};
use crate::partitions::{ManagedVnpu, ManagedVnpus};
use crate::usage::UsageContext;
use crate::users::ChipUsers;

pub struct Allocations {
    mode: Mode,
    timing: Timing,
    chips: Chips,
    id_map: DeviceIdMap,
    leases: LeaseTable,
    vnpus: ManagedVnpus,
    last_saved: SavedAllocation,
    /// Why it is not known which pod holds which chip.
    no_attribution: Option<String>,
    /// Every container that uses a claim, with the claim's name.
    claimants: Vec<(String, ContainerRef)>,
    /// See [`PodFacts`].
    arriving: Option<PodName>,
    admitted: Option<BTreeSet<PodName>>,
    /// A pod that has cores and no lease, as from the vendor's plugin. It may be on any chip.
    unplaced: Option<PodName>,
}

/// Leases and vNPU records must be on disk before anything acts on them. This is their last
/// version that was handed out to be written.
struct SavedAllocation {
    leases: Leases,
    vnpus: Vec<ManagedVnpu>,
    stored: Arc<stored::AllocationState>,
    revision: u64,
}

impl Allocations {
    pub fn restore(mode: Mode, timing: Timing, stored: &PersistedState, now: Moment) -> Self {
        let stored::AllocationState { leases, vnpus } = (*stored.allocation).clone();
        let leases: Leases =
            leases.into_iter().map(|(key, lease)| (key, Arc::new(lease.into()))).collect();
        let vnpus: Vec<_> = vnpus
            .into_iter()
            .map(|stored::ManagedVnpu { chip, number, template, creating }| ManagedVnpu {
                id: VnpuId { chip, number },
                template,
                creating,
            })
            .collect();
        let chips = stored.chips.iter().map(|chip| (chip.device.id.clone(), Chip::restore(chip)));
        Self {
            mode,
            timing,
            chips: chips.collect(),
            id_map: DeviceIdMap::restore(&stored.id_mappings),
            leases: LeaseTable::new(leases.clone()),
            vnpus: ManagedVnpus::restore(vnpus.clone(), timing, now),
            last_saved: SavedAllocation {
                leases,
                vnpus,
                stored: stored.allocation.clone(),
                revision: 0,
            },
            no_attribution: Some("kubelet has not been asked yet".to_owned()),
            claimants: Vec::new(),
            arriving: None,
            admitted: Some(BTreeSet::new()),
            unplaced: None,
        }
    }

    /// Fills in this part of the node, and of each chip that `stored` lists.
    pub fn save(&mut self, stored: &mut PersistedState, storage: &StorageStatus) {
        if self.has_unsaved_changes() {
            let (leases, vnpus) = (self.leases.all().clone(), self.vnpus.records().to_vec());
            let stored = Arc::new(stored_form(&leases, &vnpus));
            let revision = storage.next_revision();
            self.last_saved = SavedAllocation { leases, vnpus, stored, revision };
        }
        stored.allocation = self.last_saved.stored.clone();
        stored.id_mappings = self.id_map.save();
        for stored_chip in &mut stored.chips {
            if let Some(chip) = self.chips.get(&stored_chip.device.id) {
                chip.save(stored_chip);
            }
        }
    }

    fn has_unsaved_changes(&self) -> bool {
        *self.leases.all() != self.last_saved.leases
            || self.vnpus.records() != self.last_saved.vnpus
    }

    fn is_on_disk(&self, storage: &StorageStatus) -> bool {
        !self.has_unsaved_changes() && storage.is_stored(self.last_saved.revision)
    }

    pub fn apply(&mut self, change: &InventoryChange) {
        match change {
            InventoryChange::Added(device) => {
                let chip = Chip::restore(&PersistedChip::new(device.clone()));
                self.chips.insert(device.id.clone(), chip);
            }
            InventoryChange::Updated(device) | InventoryChange::Replaced(device) => {
                if let Some(chip) = self.chips.get_mut(&device.id) {
                    chip.device = device.clone();
                }
            }
            InventoryChange::Renamed { from, to } => {
                if let Some(chip) = self.chips.remove(from) {
                    self.chips.insert(to.clone(), chip);
                }
            }
            InventoryChange::Removed(id) => {
                self.chips.remove(id);
            }
        }
    }

    /// Who has a chip.
    pub fn users(&self, id: &DeviceId) -> Option<ChipUsers<'_>> {
        self.chips.get(id).map(|chip| self.users_of(chip))
    }

    fn users_of<'a>(&'a self, chip: &'a Chip) -> ChipUsers<'a> {
        ChipUsers { chip, leases: &self.leases, vnpus: &self.vnpus }
    }

    /// The other chips of the pods that have this one.
    pub fn pod_peers(&self, id: &DeviceId) -> Vec<DeviceId> {
        let pods = self.users(id).map(ChipUsers::pods).unwrap_or_default();
        let peers = self.chips.iter().filter(|(other, chip)| {
            *other != id && self.users_of(chip).pods().iter().any(|pod| pods.contains(pod))
        });
        peers.map(|(other, _)| other.clone()).collect()
    }

    /// Whether some pod may be using a chip that cannot be named.
    pub fn unattributed_activity(&self) -> Activity {
        let arriving =
            self.arriving.iter().map(|pod| format!("pod {pod} is starting on this node"));
        let unplaced = self.unplaced.iter().map(|pod| format!("pod {pod} has cores on some chip"));
        if let Some(why) = arriving.chain(unplaced).max() {
            return Activity::Busy(why);
        }
        // A kubelet that restarts while the API server is away lists none of its running pods.
        let Some(admitted) = &self.admitted else {
            return Activity::Unknown("the API server has not named this node's pods".to_owned());
        };
        match self.id_map.listed.as_ref().and_then(|listed| admitted.difference(listed).next()) {
            Some(pod) => Activity::Unknown(format!("kubelet does not list pod {pod}")),
            None => Activity::Idle,
        }
    }

    pub fn observe(&mut self, observation: &Observation, now: Timestamp) {
        match observation {
            Observation::Sample(id, Group::Processes, sample, _) => {
                if let Some(chip) = self.chips.get_mut(id) {
                    chip.usage.set_processes(sample.processes.as_deref(), now.at);
                }
            }
            Observation::Partitions(id, listed) => {
                if let Some(chip) = self.chips.get_mut(id) {
                    chip.set_vnpus(listed, now);
                }
                self.vnpus.update_records(&self.chips, &self.leases, now.at);
            }
            Observation::PartitionDone(command, outcome) => {
                self.vnpus.command_done(command, outcome, &self.chips, &self.leases, now.at);
            }
            _ => {}
        }
    }

    /// The driver's probe has gone. The next one will list all vNPUs again.
    pub fn driver_closed(&mut self, driver: BackendKind) {
        for (id, chip) in self.chips.iter_mut().filter(|(_, chip)| chip.device.backend == driver) {
            self.vnpus.stop_waiting(id);
            chip.vnpus_unknown = Some("the driver is not open".to_owned());
        }
    }

    pub fn set_pod_facts(&mut self, facts: PodFacts) {
        match facts {
            PodFacts::Arriving(pod) => self.arriving = pod,
            PodFacts::Admitted(pods) => self.admitted = pods,
        }
    }

    pub fn map_ids(&mut self, mappings: Vec<(KubeletId, Option<IdMapping>)>) {
        for (id, mapping) in mappings {
            self.id_map.record(id, mapping);
        }
    }

    pub fn note_allocation(&mut self, ids: &[KubeletId], now: Moment) {
        for id in ids {
            if let Some((chip, _)) = named_by(id, &self.chips)
                && let Some(chip) = self.chips.get_mut(&chip)
            {
                chip.usage.note_allocation(now);
            }
        }
    }

    pub fn set_listed_pods(&mut self, pods: BTreeSet<PodName>) {
        self.id_map.listed = Some(pods);
    }

    pub fn set_claimants(&mut self, claimants: Vec<(String, ContainerRef)>) {
        self.claimants = claimants;
    }

    pub fn set_holders(&mut self, listed: &[(KubeletId, ContainerRef)], now: Moment) {
        self.no_attribution = None;
        self.leases.end_deleted(listed);
        let unplaced = listed.iter().find(|(id, _)| id.is_core() && !self.leases.has_id(id));
        self.unplaced = unplaced.map(|(_, container)| container.pod_name());
        let Self { mode, chips, leases, id_map, claimants, .. } = &*self;
        let mut uses = Attribution { mode: *mode, chips, leases, id_map, claimants }.uses(listed);
        for (id, chip) in &mut self.chips {
            chip.usage.set_holders(Some(uses.remove(id).unwrap_or_default()), now);
        }
    }

    /// Kubelet could not be asked for its pods.
    pub fn lose_holders(&mut self, why: String, now: Moment) {
        self.no_attribution = Some(why);
        self.unplaced = None;
        for chip in self.chips.values_mut() {
            chip.usage.set_holders(None, now);
        }
    }

    fn leasing(&self) -> Leasing<'_> {
        let Self { mode, chips, leases, vnpus, claimants, .. } = self;
        Leasing { mode: *mode, chips, leases, vnpus, claimants }
    }

    /// Takes the lease if it is new, and returns its devices once they are ready. Ask again after a
    /// refusal that can pass, and call [`Self::abandon_lease`] on giving up.
    pub fn lease(
        &mut self,
        asked: Lease,
        fitness: &BTreeMap<DeviceId, Fitness>,
        storage: &StorageStatus,
    ) -> Result<Vec<LeasedDevice>, LeaseRefusal> {
        let key = asked.key.clone();
        self.record_lease(asked, fitness)?;
        if !self.is_on_disk(storage) {
            return Err(match &storage.error {
                Some(error) => failed(format!("it cannot be recorded: {error}")),
                None => under_way("it cannot be recorded: the disk does not answer".to_owned()),
            });
        }
        let items = self.leases.all().get(&key).into_iter().flat_map(|lease| &lease.items);
        let devices = items.map(|item| self.leasing().device(item)).collect::<Result<_, _>>()?;
        self.leases.mark_answered(&key);
        Ok(devices)
    }

    fn record_lease(
        &mut self,
        mut asked: Lease,
        fitness: &BTreeMap<DeviceId, Fitness>,
    ) -> Result<(), LeaseRefusal> {
        self.leases.end_superseded(&asked.owner);
        let known = self.leases.all().get(&asked.key);
        if known.is_some_and(|known| self.vnpus.lost_a_number(known, &self.chips)) {
            self.leases.abandon(&asked.key);
        }
        if let Some(known) = self.leases.all().get(&asked.key) {
            if !is_same_request(known, &asked) {
                let why = format!("{} has a lease already, and for something else", known.owner);
                return Err(LeaseRefusal::Final(LeaseError::Unavailable(why)));
            }
            self.leases.add_ids(&asked.key, asked.owner);
            return Ok(());
        }
        // Each item is checked against those before it, so they are put back one by one.
        for mut item in std::mem::take(&mut asked.items) {
            let fitness = fitness.get(&item.chip).unwrap_or(&Fitness::UnknownChip);
            item.number = self.leasing().find_room(&asked, &item, fitness)?;
            asked.items.push(item);
        }
        self.vnpus.forget_failures(&asked);
        self.leases.insert(asked);
        Ok(())
    }

    pub fn end_lease(&mut self, key: &str) {
        self.leases.end(key);
    }

    pub fn abandon_lease(&mut self, key: &str) {
        self.leases.abandon(key);
    }

    pub fn pod_ended(&mut self, uid: String, how: PodEnd) {
        self.leases.pod_ended(uid, how);
    }

    /// Ends a chip's unused leases from another mode. Once the node no longer serves claims, for
    /// example, nothing else would end a claim's lease.
    pub fn release_from_other_mode(&mut self, id: &DeviceId) {
        if self.no_attribution.is_some() {
            return;
        }
        let is_unheld = |id| self.users(id).is_none_or(|users| users.containers().is_empty());
        let unused = self.leases.on_chip(id).filter(|lease| {
            !self.mode.serves(&lease.owner) && lease.items.iter().all(|item| is_unheld(&item.chip))
        });
        let keys: Vec<_> = unused.map(|lease| lease.key.clone()).collect();
        for key in keys {
            self.leases.end(&key);
            if let Some(chip) = self.chips.get_mut(id) {
                chip.other_mode = None;
            }
        }
    }

    /// Applies all that is due by `now`, and returns the commands to execute. `reachable` says
    /// whether the probe can change a chip's vNPUs now.
    pub fn advance(
        &mut self,
        reachable: impl Fn(&DeviceId) -> bool,
        storage: &StorageStatus,
        now: Timestamp,
    ) -> Vec<PartitionCommand> {
        self.vnpus.expire_commands(now.at);
        self.vnpus.update_records(&self.chips, &self.leases, now.at);
        let mut commands = Vec::new();
        if self.mode.makes_partitions() && self.is_on_disk(storage) {
            for (_, chip) in self.chips.iter().filter(|(id, _)| reachable(id)) {
                commands.extend(self.vnpus.next_command(chip, &self.chips, &self.leases, now.at));
            }
        }
        self.advance_usage(now);
        commands
    }

    fn advance_usage(&mut self, now: Timestamp) {
        for chip in self.chips.values_mut() {
            let users = ChipUsers { chip, leases: &self.leases, vnpus: &self.vnpus };
            let shares = matches!(self.mode.of(&chip.device), Mode::Shares(_) | Mode::SoftShares);
            let more_leases_than_containers = users.leases().count() > users.containers().len();
            let context = UsageContext {
                divided: shares || !chip.vnpus.is_empty(),
                unlisted_user: more_leases_than_containers || self.unplaced.is_some(),
            };
            let other_mode_user = users.user_from_other_mode(self.mode);
            chip.usage.advance(context, &self.timing, now);
            let since = chip.other_mode.take().map_or(now, |(_, since)| since);
            chip.other_mode = other_mode_user.map(|user| (user, since));
        }
    }

    /// `answers` says whether the chip answers its health polls. If it does not, that is the
    /// reason, and a failure to list its vNPUs is not another.
    pub fn reasons(
        &self,
        id: &DeviceId,
        answers: bool,
        policy: &Policy,
        now: Moment,
    ) -> Vec<Reason> {
        let Some(chip) = self.chips.get(id) else { return Vec::new() };
        let mut reasons = chip.usage.reasons(policy, &self.timing, now);
        reasons.extend(chip.other_mode_reason());
        reasons.extend(chip.maybe_split_reason().filter(|_| answers));
        reasons
    }

    /// Gives each chip the id under which kubelet must see its health.
    pub fn assign_kubelet_ids(&self, chips: &mut [ChipView]) {
        self.id_map.assign_ids(chips);
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn id_mappings(&self) -> &IdMappings {
        self.id_map.mappings()
    }

    pub fn leases(&self) -> &Leases {
        self.leases.all()
    }

    /// Every pod that kubelet last listed. `None` until it has.
    pub fn listed_pods(&self) -> Option<&BTreeSet<PodName>> {
        self.id_map.listed.as_ref()
    }

    pub fn no_attribution(&self) -> Option<&String> {
        self.no_attribution.as_ref()
    }

    pub fn vnpu_problems(&self) -> Vec<String> {
        self.vnpus.problems(self.mode, &self.chips, &self.leases)
    }
}

fn is_same_request(known: &Lease, asked: &Lease) -> bool {
    let known_items = known.items.iter().map(|item| (&item.chip, &item.extent));
    let asked_items = asked.items.iter().map(|item| (&item.chip, &item.extent));
    known.owner.uid() == asked.owner.uid() && known_items.eq(asked_items)
}

fn stored_form(leases: &Leases, vnpus: &[ManagedVnpu]) -> stored::AllocationState {
    let leases = leases.iter().map(|(key, lease)| (key.clone(), Lease::clone(lease).into()));
    let vnpus = vnpus.iter().cloned().map(|ManagedVnpu { id, template, creating }| {
        stored::ManagedVnpu { chip: id.chip, number: id.number, template, creating }
    });
    stored::AllocationState { leases: leases.collect(), vnpus: vnpus.collect() }
}
