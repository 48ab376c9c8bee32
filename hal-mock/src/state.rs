//! A machine's changing state: its injected failures, processes and vNPUs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use npu_hal::{Severity, Throttle};
use serde::{Deserialize, Serialize};

use crate::bmc::Bmc;
use crate::cards::Belongings;
use crate::defaults::is_default;
use crate::fabric::Fabric;
use crate::link_state::{LinkCounters, LinkState};
use crate::wear::Wear;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// By physical id.
    pub chips: BTreeMap<u32, ChipState>,
    pub troubles: Vec<Trouble>,
    /// Added to every call that does more than read the chip table.
    pub latency: Duration,
    /// If this exceeds `latency`, each call takes a random time between the two.
    #[serde(default)]
    pub longest_latency: Duration,
    /// Calls hold a global lock during their latency, so their delays add up.
    #[serde(default)]
    pub one_lock: bool,
    /// Rotates the logical ids: each chip takes the id of the chip this many places after it.
    #[serde(default)]
    pub id_rotation: usize,
    pub crash: Crash,
    /// The multi-die policy of an A3.
    pub dies_independent: bool,
    /// The driver's recovery is on, so vNPUs come back after a reboot.
    #[serde(default)]
    pub keeps_vnpus: bool,
    /// Two threads have changed vNPUs at once, so none comes back after a reboot.
    #[serde(default)]
    pub vnpu_record_damaged: bool,
    /// A directory such as `/dev`, in which each vNPU also gets a real device node that can be
    /// opened.
    #[serde(default)]
    pub dev_folder: Option<PathBuf>,
    /// How long a chip takes to boot after a reset.
    pub boot_time: Duration,
    pub boots: u32,
    /// Every reset so far.
    pub resets: Vec<Reset>,
    #[serde(default)]
    pub fabric: Fabric,
    #[serde(default)]
    pub bmc: Bmc,
    /// The mount namespace in which the machine was created. Like the real driver, the library
    /// treats callers in it as administrators.
    pub(crate) host_namespace: u64,
    /// The number in the die id of each slot's chip, where that is not the slot's physical id.
    #[serde(default)]
    pub(crate) dies: BTreeMap<u32, u32>,
    #[serde(default)]
    pub(crate) spares_used: u32,
    /// The chips that were taken out, by the number in their die id.
    #[serde(default)]
    pub(crate) removed_chips: BTreeMap<u32, Belongings>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChipState {
    pub presence: Presence,
    pub faults: BTreeMap<u32, Severity>,
    /// The faults of a 950's MCU. They send no event, and only calls that ask the MCU show them.
    #[serde(default)]
    pub mcu_faults: BTreeMap<u32, Severity>,
    pub processes: Vec<Process>,
    /// Which kind of reset clears the faults.
    pub cure: Cure,
    pub booting_until: Option<SystemTime>,
    #[serde(default)]
    pub not_ready_until: Option<SystemTime>,
    /// A pre-reset has taken it off the bus. Only a rescan or a reboot brings it back.
    #[serde(default)]
    pub off_bus: bool,
    pub link_down: bool,
    #[serde(default)]
    pub held: Held,
    /// The chip's vNPUs, by number.
    #[serde(default)]
    pub vnpus: BTreeMap<u32, Vnpu>,
    /// Several containers may open the chip at once.
    #[serde(default)]
    pub shared: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub throttle: Option<Throttling>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wear: Wear,
    #[serde(default, skip_serializing_if = "is_default")]
    pub links: LinkState,
    /// The firmware's version, if it is not the usual one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub firmware: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Throttling {
    /// The highest clock that the chip reaches.
    pub megahertz: f64,
    pub causes: Vec<Throttle>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vnpu {
    pub template: String,
    pub cores: u32,
    pub cpus: u32,
    pub memory_mb: u64,
    pub group: u32,
    /// A container computes on it, so it cannot be destroyed.
    pub in_use: bool,
}

/// Fixed readings, which override those computed from the chip's processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Held {
    /// In percent.
    #[serde(skip_serializing_if = "is_default")]
    pub utilization: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub celsius: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub watts: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub volts: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub megahertz: Option<f64>,
    /// This and `total_memory_mb` describe the memory that holds models: HBM if the chip has it,
    /// otherwise DDR.
    #[serde(skip_serializing_if = "is_default")]
    pub used_memory_mb: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub total_memory_mb: Option<u64>,
    /// In order: whether ECC is enabled; single-bit and double-bit errors since boot; the same two
    /// over the lifetime; pages retired for single-bit and for double-bit errors.
    #[serde(skip_serializing_if = "is_default")]
    pub ecc: Option<[u32; 7]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Cure {
    #[default]
    AnyReset,
    OutOfBand,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reset {
    pub chips: Vec<u32>,
    pub out_of_band: bool,
    /// The processes that it destroyed.
    pub victims: Vec<i32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    #[default]
    Up,
    /// Calls to the chip return -8012, and a chip table built in this state omits it.
    NotReady,
    /// Its health call succeeds, with the value that means "no such chip".
    Absent,
    /// Not ready, and without a device node or a logical id, as if the kernel had never found it.
    Unlisted,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub memory_mb: u64,
    /// It computes, rather than only holding memory.
    pub busy: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Crash {
    /// Each process that has the driver open segfaults at its first call after this is incremented.
    pub count: u64,
    /// Every call segfaults.
    pub always: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trouble {
    /// The physical id of the affected chip. `None` affects the whole driver.
    pub chip: Option<u32>,
    /// Affects the functions whose name contains this. `None` affects every function.
    pub call: Option<String>,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// The call blocks until the trouble is removed.
    Hang,
    /// The call returns this status.
    Fail(i32),
    /// The call succeeds, with the value that means "read failed".
    Sentinel,
    /// Like `Hang`, but only after the call has taken effect. This applies to calls that split or
    /// share a chip, and to an A3's in-band reset once its dies are off the bus. Other calls run as
    /// usual.
    HangAfter,
    /// Like `Fail`, at the same point as `HangAfter`.
    FailAfter(i32),
}

/// One line of the machine's event log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    pub chip: u32,
    pub code: u32,
    pub severity: Severity,
    pub assertion: npu_hal::Assertion,
}

impl ChipState {
    /// Takes the RoCE link down or up, and counts an outage.
    pub fn set_link_down(&mut self, down: bool) {
        if down && !self.link_down {
            self.links.counters.downs = self.links.counters.downs.saturating_add(1);
        }
        self.link_down = down;
    }

    /// Forgets what is counted only since the chip booted.
    pub(crate) fn restart_counters(&mut self) {
        self.links.counters = LinkCounters::ZERO;
        self.wear.since_boot = [0; 2];
    }

    pub(crate) fn is_temporarily_not_ready(&self) -> bool {
        self.not_ready_until.is_some_and(|until| SystemTime::now() < until)
    }
}

impl Trouble {
    pub(crate) fn applies(&self, call: &str, chip: Option<u32>) -> bool {
        (self.chip.is_none() || self.chip == chip)
            && self.call.as_ref().is_none_or(|part| call.contains(part))
    }
}

impl State {
    pub(crate) fn die(&self, slot: u32) -> u32 {
        self.dies.get(&slot).copied().unwrap_or(slot)
    }

    pub(crate) fn effect(&self, call: &str, chip: Option<u32>) -> Option<Effect> {
        let latest = self.troubles.iter().rfind(|trouble| trouble.applies(call, chip));
        latest.map(|trouble| trouble.effect)
    }

    pub(crate) fn presence(&self, chip: u8) -> Presence {
        let Some(now) = self.chips.get(&chip.into()) else { return Presence::Up };
        // The health call starts to answer in the last quarter of the boot. This catches callers
        // that take an answer to mean that the boot is over.
        let booting = self.boot_left(chip) > self.boot_time / 4;
        match now.presence {
            Presence::Up if now.off_bus || now.is_temporarily_not_ready() || booting => {
                Presence::NotReady
            }
            presence => presence,
        }
    }

    pub(crate) fn boot_left(&self, chip: u8) -> Duration {
        let until = self.chips.get(&chip.into()).and_then(|chip| chip.booting_until);
        until.and_then(|at| at.duration_since(SystemTime::now()).ok()).unwrap_or_default()
    }
}
