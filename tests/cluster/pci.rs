//! The PCI backend, on a real kubelet and on this host's real sysfs.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use npu_hal::pci::Pci;
use npu_hal::{Backend, CommonFault, Group, Health, Host, PcieError, Quantity};
use npu_hal_mock::PciBus;
use serde_json::{Value, json};

use crate::lab::{Lab, REPOSITORY, stdout};
use crate::node::{ASCEND910, BINARY, SERVER};

const F3: &str = "xilinx.com/fpga-aliyun-f3";

#[test]
fn the_f3_example_runs_on_the_sound_card_of_two_beside_ascend_chips() {
    let lab = Lab::up();
    let bus = PciBus::new(lab.scratch("host")).unwrap();
    let [first, _] = [("0000:00:08.0", 128), ("0000:00:09.0", 129)].map(|(address, minor)| {
        let card = bus.plug(address, [0x10EE, 0x6A90, 0x10EE, 0x4350]).unwrap();
        card.bind("xocl", minor).unwrap();
        card
    });
    let example = format!("{REPOSITORY}/deploy/examples/fpga/aliyun-f3");
    let rendered = lab.sh(&format!(
        "mkdir /dev/dri
         for minor in 128 129; do mknod -m 666 /dev/dri/renderD$minor c 1 5; done
         ctr images tag localhost/busybox:lab docker.io/library/busybox:1.37 >/dev/null
         '{BINARY}' mock --dir machine create {SERVER} >/dev/null
         helm template '{REPOSITORY}/deploy/helm/npu-agent' -f '{example}-values.yaml' -s templates/settings.yaml"
    ));
    let config_map: Value = serde_saphyr::from_str(&rendered).unwrap();
    let settings = config_map["data"]["config.yaml"].as_str().unwrap();
    fs::write(lab.scratch("config.yaml"), settings).unwrap();
    let _agent = lab.background(&format!(
        "'{BINARY}' run --config config.yaml --backend mock --mock-dir machine --host-root host --node-name lab"
    ));
    let offered = |cards: &str| {
        lab.until("node/lab", &format!("{cards} cards and 8 chips"), |node| {
            let allocatable = &node["status"]["allocatable"];
            allocatable[F3] == cards && allocatable[ASCEND910] == "8"
        })
    };
    offered("2");
    first.set_errors(PcieError::Fatal, 1).unwrap();
    assert_eq!(offered("1")["status"]["capacity"][F3], "2");

    lab.sh(&format!("kubectl apply --validate=strict -f '{example}-job.yaml'"));
    lab.until("job/fpga-job", "its end", |job| job["status"]["succeeded"] == 1);
    assert_eq!(
        lab.sh("kubectl logs job/fpga-job"),
        "PCI_DEVICE_0000_00_09_0=0000:00:09.0\n/dev/dri/renderD129"
    );
}

fn lspci(flags: &[&str]) -> String {
    stdout(Command::new("lspci").args(flags).output().expect("lspci, from pciutils")).unwrap()
}

/// The number after `word` on lspci's line for a link register. Only root is shown those.
fn link_figure(details: &str, register: &str, word: &str) -> Option<f64> {
    let line = details.lines().find(|line| line.trim_start().starts_with(register))?;
    let mut figures = line.split_once(word)?.1.split(|c: char| !c.is_ascii_digit() && c != '.');
    figures.next()?.parse().ok().filter(|figure| ![0.0, 63.0].contains(figure))
}

#[test]
fn this_hosts_sysfs_reads_as_lspci_reads_it() {
    let listing = lspci(&["-Dvmmnk"]);
    let records = listing.split("\n\n").map(|record| {
        BTreeMap::from_iter(record.lines().filter_map(|line| line.split_once(":\t")))
    });
    let records: Vec<_> =
        records.filter(|record| record.get("Slot").is_some_and(|slot| slot.len() == 12)).collect();
    assert!(!records.is_empty(), "this test needs a host with a PCI device");
    let rule = |record: &BTreeMap<&str, &str>| {
        json!({
            "resource": "example.com/any",
            "vendor": record["Vendor"],
            "device": record["Device"],
        })
    };
    let rules = serde_json::from_value(records.iter().map(rule).collect()).unwrap();
    let pci = Pci::open(Host::new("/"), rules).unwrap();
    let slots = pci.list().slots;
    assert_eq!(slots.len(), records.len());

    for (slot, record) in slots.into_iter().zip(records) {
        let (device, address) = (pci.describe(slot).unwrap(), record["Slot"]);
        let pair = |a, b| [a, b].map(|key| *record.get(key).unwrap_or(&"0000")).join(":");
        assert_eq!(device.identity.pci_address.as_deref(), Some(address));
        assert_eq!(device.identity.name, pair("Vendor", "Device"), "{address}");
        // lspci leaves out a subsystem whose vendor is 0000 or ffff.
        let board = device.identity.board.filter(|board| !["0000", "ffff"].contains(&&board[..4]));
        assert_eq!(board, record.get("SVendor").map(|_| pair("SVendor", "SDevice")), "{address}");
        let numa_node = record.get("NUMANode").map(|node| node.parse().unwrap());
        assert_eq!(device.numa_node, numa_node, "{address}");

        let Ok(Health::Present { codes: Ok(codes), .. }) = pci.health(slot) else {
            panic!("{address} is not present");
        };
        let driverless = codes.contains(&CommonFault::NoDriver.code());
        assert_eq!(driverless, !record.contains_key("Driver"), "{address}");
        assert!(!codes.contains(&CommonFault::SilentOnBus.code()), "{address}");

        // The present speed is left out, since power saving changes it between two looks.
        let (link, details) = (pci.sample(slot, Group::Pcie), lspci(&["-vvn", "-s", address]));
        for (quantity, register, word) in [
            (Quantity::PcieMaxGigatransfers, "LnkCap:", "Speed "),
            (Quantity::PcieMaxLanes, "LnkCap:", "Width x"),
            (Quantity::PcieLanes, "LnkSta:", "Width x"),
        ] {
            if !details.contains("<access denied>") {
                let expected = link_figure(&details, register, word);
                assert_eq!(link.get(quantity), expected, "{address}: {quantity:?}");
            }
        }
    }
}
