//! Records what the real backend reads from a simulated machine in each of several situations.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use npu_hal::{Backend, Device, DeviceId, Group, Sample, Slot, Throttle};
use npu_hal_mock::{ChipState, LinkCounters, Machine, Process, Throttling, open_backend};
use serde::{Deserialize, Serialize};

use crate::node::machine_file;

const DIRECTORY: &str = "NPU_TEST_SCENES_DIR";
const GROUPS: [Group; 7] = [
    Group::Utilization,
    Group::Sensors,
    Group::Ecc,
    Group::Network,
    Group::LinkHealth,
    Group::EccRecords,
    Group::Optical,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scene {
    Idle,
    Busy,
    /// A job has begun, and the clock has not risen yet.
    Starting,
    /// The chip is idle, and its PCIe link saves power.
    Asleep,
    /// The links have not got all their lanes yet.
    Training,
    Hot,
    NearWrap,
    Wrapped,
    /// As many errors as a healthy chip may have in a while, and one drop of the link.
    FewErrors,
    CountersRestarted,
    NoCable,
    NoModule,
    Flapped,
    Worn,
}

impl Scene {
    const ALL: [Self; 14] = [
        Self::Idle,
        Self::Busy,
        Self::Starting,
        Self::Asleep,
        Self::Training,
        Self::Hot,
        Self::NearWrap,
        Self::Wrapped,
        Self::FewErrors,
        Self::CountersRestarted,
        Self::NoCable,
        Self::NoModule,
        Self::Flapped,
        Self::Worn,
    ];

    fn apply(self, chip: &mut ChipState) {
        *chip = ChipState::default();
        if !matches!(self, Self::Idle | Self::Asleep | Self::Training) {
            chip.processes.push(Process { pid: 10, memory_mb: 1000, busy: true });
        }
        let slow = |cause| Some(Throttling { megahertz: 500.0, causes: vec![cause] });
        let (damage, counters) = (&mut chip.links.damage, &mut chip.links.counters);
        match self {
            Self::Idle | Self::Busy => {}
            Self::Starting => chip.throttle = slow(Throttle::Idle),
            Self::Hot => chip.throttle = slow(Throttle::Heat),
            Self::Asleep => damage.pcie_gigatransfers = Some(2.5),
            Self::Training => {
                damage.hccs_lanes.extend([(1, 0), (2, 2)]);
                damage.pcie_lanes = Some(1);
            }
            Self::NearWrap => counters.set_near_wrap(),
            Self::Wrapped => (counters.hccs_crc_errors, counters.pcie_errors) = ([2; 8], 2),
            Self::FewErrors => {
                counters.hccs_crc_errors = [30; 8];
                counters.pcie_errors = 20;
                counters.fec_corrected += 1_000_000_000;
                counters.fec_uncorrected += 3;
                counters.downs += 1;
                chip.wear.add_single_bit_errors(40);
                chip.wear.retire_pages(3, None);
            }
            Self::CountersRestarted => *counters = LinkCounters::ZERO,
            Self::NoCable => {
                chip.link_down = true;
                damage.received_milliwatts.extend((0..4).map(|lane| (lane, 0.0)));
            }
            Self::NoModule => (chip.link_down, damage.no_optical_module) = (true, true),
            Self::Flapped => counters.downs += 8,
            Self::Worn => chip.wear.retire_pages(60, None),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub devices: Vec<Device>,
    /// Every chip when idle and when busy, and the last chip in every scene.
    pub scenes: BTreeMap<Scene, Vec<(DeviceId, Group, Sample)>>,
}

/// A process can open only one machine, so each is recorded by another run of this test program.
pub struct Recorder {
    directory: tempfile::TempDir,
    process: Child,
}

impl Recorder {
    pub fn start(machine: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Machine::create(&directory.path().join("machine"), machine_file(machine)).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "--nocapture", "degradation::scenes::record"]);
        let process = command.env(DIRECTORY, directory.path()).stdout(Stdio::null()).spawn();
        Self { directory, process: process.unwrap() }
    }

    pub fn finish(mut self) -> Recording {
        assert!(self.process.wait().unwrap().success());
        let json = std::fs::read(self.directory.path().join("scenes.json")).unwrap();
        serde_json::from_slice(&json).unwrap()
    }
}

/// On a loaded machine `hccn_tool` can time out.
fn sample(backend: &dyn Backend, slot: Slot, group: Group) -> Sample {
    let mut attempts = (0..5).map(|_| backend.sample(slot, group));
    attempts.find(|sample| sample.errors.is_empty()).unwrap_or_else(|| backend.sample(slot, group))
}

#[test]
#[ignore = "a part of the tests in month.rs"]
fn record() {
    let Some(directory) = std::env::var_os(DIRECTORY) else { return };
    let directory = Path::new(&directory);
    let machine = Machine::open(&directory.join("machine")).unwrap();
    let backend = open_backend(machine.dir(), Default::default()).unwrap();
    let describe = |slot: Slot| (slot, backend.describe(slot).unwrap());
    let chips: Vec<_> = backend.list().slots.into_iter().map(describe).collect();
    let mut scenes = BTreeMap::new();
    for scene in Scene::ALL {
        machine
            .update(|state| state.chips.values_mut().for_each(|chip| scene.apply(chip)))
            .unwrap();
        let first = if scene <= Scene::Busy { 0 } else { chips.len() - 1 };
        let mut samples = Vec::new();
        for (slot, device) in &chips[first..] {
            let read = |group| (device.id.clone(), group, sample(&*backend, *slot, group));
            samples.extend(GROUPS.map(read));
        }
        scenes.insert(scene, samples);
    }
    let devices = chips.into_iter().map(|(_, device)| device).collect();
    let json = serde_json::to_vec(&Recording { devices, scenes }).unwrap();
    std::fs::write(directory.join("scenes.json"), json).unwrap();
}
