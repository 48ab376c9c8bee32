//! The PCI backend on a simulated bus.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::PathBuf;

use npu_hal::CommonFault::{self, *};
use npu_hal::Quantity::*;
use npu_hal::pci::Pci;
use npu_hal::{Backend, Device, Group, Health, Host, PcieError, Slot};
use npu_hal_mock::{PciBus, PciCard};

const IDS: [u16; 4] = [0x10EE, 0x5001, 0x10EE, 0x000E];
const FIRST: Slot = Slot(0);

/// Two cards, of which `card` is the first.
struct Bench {
    root: tempfile::TempDir,
    bus: PciBus,
    card: PciCard,
}

impl Bench {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let bus = PciBus::new(root.path()).unwrap();
        let card = bus.plug("0000:3b:00.1", IDS).unwrap();
        card.bind("xocl", 128).unwrap();
        bus.plug("0000:d8:00.1", IDS).unwrap().bind("xocl", 129).unwrap();
        Self { root, bus, card }
    }

    fn open_with(&self, keys: &str) -> Pci {
        let rules = format!("[{{resource: a.com/b, vendor: 10ee, device: 5001, {keys}}}]");
        Pci::open(Host::new(self.root.path()), serde_saphyr::from_str(&rules).unwrap()).unwrap()
    }

    fn open(&self) -> Pci {
        self.open_with("driver: xocl, subsystem-device: 000e, nodes: [drm/renderD*]")
    }
}

fn devices(pci: &Pci) -> Vec<Device> {
    pci.list().slots.into_iter().map(|slot| pci.describe(slot).unwrap()).collect()
}

fn nodes(pci: &Pci) -> Vec<String> {
    let nodes = pci.describe(FIRST).unwrap().access.nodes;
    nodes.iter().map(|node| node.host.display().to_string()).collect()
}

fn faults(pci: &Pci) -> Vec<CommonFault> {
    let Ok(Health::Present { codes: Ok(codes), .. }) = pci.health(FIRST) else { panic!("absent") };
    codes.into_iter().map(|code| CommonFault::of(code).unwrap()).collect()
}

#[test]
fn only_matching_devices_are_listed_and_none_is_renamed_when_a_neighbour_leaves() {
    let bench = Bench::new();
    bench.bus.plug("0000:3b:00.0", [0x10EE, 0x5000, 0x10EE, 0x000E]).unwrap();
    bench.bus.plug("0000:5e:00.1", [0x10EE, 0x5001, 0x10EE, 0x0007]).unwrap();
    bench.card.set("numa_node", "-1").unwrap();
    let pci = bench.open();
    let before = devices(&pci);
    let seen = Vec::from_iter(before.iter().map(|device| (device.id.0.as_str(), device.numa_node)));
    assert_eq!(seen, [("pci-0000-3b-00-1", None), ("pci-0000-d8-00-1", Some(0))]);
    assert_eq!((before[0].physical.0, pci.outdated()), (0x1_3B01, None));

    bench.card.unplug().unwrap();
    assert_eq!(pci.health(FIRST), Ok(Health::Gone));
    assert!(pci.outdated().is_some());
    assert_eq!(devices(&bench.open()), before[1..]);
    bench.bus.plug("0000:3b:00.1", [0x8086, 0x1572, 0, 0]).unwrap();
    assert_eq!(pci.health(FIRST), Ok(Health::Gone));
}

#[test]
fn a_device_has_its_own_nodes_the_shared_ones_and_the_mounts_that_exist() {
    let bench = Bench::new();
    fs::create_dir_all(bench.root.path().join("opt/xrt")).unwrap();
    let keys = "nodes: ['*/renderD*'], shared-nodes: [/dev/ctl], mounts: [/opt/xrt, /opt/none]";
    assert_eq!(faults(&bench.open_with(keys)), [NoDeviceNode]);
    fs::write(bench.root.path().join("dev/ctl"), "").unwrap();
    bench.card.set("drm/renderD7/uevent", "DEVNAME=../opt/xrt").unwrap();
    let pci = bench.open_with(keys);
    assert_eq!(nodes(&pci), ["/dev/ctl", "/dev/dri/renderD128"]);
    assert_eq!(devices(&pci)[0].access.files, [PathBuf::from("/opt/xrt")]);
    assert_eq!(faults(&pci), []);
    let through_a_link = bench.open_with("nodes: [subsystem/devices/*/drm/renderD*]");
    assert_eq!((nodes(&through_a_link), faults(&through_a_link)), (vec![], vec![NoDeviceNode]));
}

#[test]
fn a_rebound_device_is_unfit_until_its_new_nodes_are_described() {
    let bench = Bench::new();
    let pci = bench.open();
    bench.card.unbind().unwrap();
    assert_eq!(faults(&pci), [NoDriver]);
    bench.card.bind("vfio-pci", 128).unwrap();
    assert_eq!(faults(&pci), [NoDriver]);
    bench.card.unbind().unwrap();
    bench.card.bind("xocl", 130).unwrap();
    assert_eq!(faults(&pci), [NoDeviceNode]);
    assert!(pci.outdated().is_some());
    let pci = bench.open();
    assert_eq!((faults(&pci), nodes(&pci)), (vec![], vec!["/dev/dri/renderD130".to_owned()]));
}

#[test]
fn a_fatal_error_outlasts_a_restart_and_even_with_silence_does_not_mean_gone() {
    let bench = Bench::new();
    let pci = bench.open();
    bench.card.set_errors(PcieError::Correctable, 900).unwrap();
    bench.card.set_errors(PcieError::NonFatal, 2).unwrap();
    assert_eq!(faults(&pci), []);
    bench.card.set_silent(true).unwrap();
    assert_eq!(faults(&pci), [SilentOnBus]);
    bench.card.set_errors(PcieError::Fatal, 1).unwrap();
    assert_eq!(faults(&pci), [SilentOnBus, FatalBusError]);
    bench.card.set_silent(false).unwrap();
    assert_eq!([faults(&pci), faults(&bench.open())], [[FatalBusError]; 2]);

    bench.card.unplug().unwrap();
    bench.bus.plug("0000:3b:00.1", IDS).unwrap().bind("xocl", 128).unwrap();
    assert_eq!(faults(&pci), []);
}

#[test]
fn what_cannot_be_read_is_neither_well_nor_gone() {
    let bench = Bench::new();
    let pci = bench.open();
    bench.card.set("aer_dev_fatal", "DLP 1").unwrap();
    assert_eq!(pci.health(FIRST).unwrap_err().call, "aer_dev_fatal");
    fs::remove_dir_all(bench.root.path().join("sys")).unwrap();
    assert!(pci.health(FIRST).is_err());
}

#[test]
fn readings_are_in_their_units_and_unknown_ones_are_left_out() {
    let bench = Bench::new();
    let pci = bench.open();
    let sensors = [(Celsius, 45.0), (Watts, 32.5), (Volts, 0.85), (DriverBound, 1.0)];
    assert_eq!(pci.sample(FIRST, Group::Sensors).values, sensors);
    bench.card.set("hwmon/hwmon0/temp2_input", "NaN").unwrap();
    let sample = pci.sample(FIRST, Group::Sensors);
    assert_eq!((sample.get(Celsius), sample.errors.len()), (Some(38.0), 1));

    bench.card.set("current_link_speed", "2.5 GT/s").unwrap();
    bench.card.set("current_link_width", "4").unwrap();
    bench.card.set_errors(PcieError::Correctable, 7).unwrap();
    let link = pci.sample(FIRST, Group::Pcie);
    let correctable = PcieErrors(PcieError::Correctable);
    let read = [PcieGigatransfers, PcieMaxGigatransfers, PcieLanes, PcieMaxLanes, correctable];
    assert_eq!(read.map(|metric| link.get(metric).unwrap()), [2.5, 8.0, 4.0, 16.0, 7.0]);

    bench.card.set("current_link_speed", "Unknown").unwrap();
    bench.card.set("current_link_width", "0").unwrap();
    for file in ["aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal"] {
        fs::remove_file(bench.card.folder().join(file)).unwrap();
    }
    let link = pci.sample(FIRST, Group::Pcie);
    assert_eq!(link.values, [(PcieMaxGigatransfers, 8.0), (PcieMaxLanes, 16.0)]);
    assert_eq!((link.errors, faults(&pci)), (vec![], vec![]));
}
