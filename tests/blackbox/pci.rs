//! FPGAs on a simulated sysfs. They get every feature from the code that serves Ascend chips.

mod beside_ascend;

use std::fs;

use nix::sys::signal::Signal;
use npu_hal::PcieError;
use npu_hal_mock::{PciBus, PciCard};
use serde_json::{Value, json};

use crate::doctor::doctor;
use crate::dra::{Cluster, claim};
use crate::node::*;

const FPGA: &str = "example.com/fpga";
/// The first two are numbered 0 and 1, as Ascend chips are.
const ADDRESSES: [&str; 3] = ["0000:00:00.0", "0000:00:00.1", "0000:3b:00.0"];
const IDS: [&str; 3] = ["pci-0000-00-00-0", "pci-0000-00-00-1", "pci-0000-3b-00-0"];
const RULES: &str = "--config=rules.yaml";
const ALONE: [&str; 2] = [RULES, "--backend=pci"];

fn write_rules(node: &Node) -> PciBus {
    let rule = json!({
        "resource": FPGA, "vendor": "10ee", "device": "6a90", "driver": "xocl",
        "labels": {"example.com/board": "f3"}, "nodes": ["drm/renderD*"], "mounts": ["/opt/xrt"],
    });
    fs::write(node.path("rules.yaml"), json!({"pci": [rule]}).to_string()).unwrap();
    fs::create_dir_all(node.host_path("/opt/xrt")).unwrap();
    PciBus::new(node.machine.host_root()).unwrap()
}

fn plug(bus: &PciBus, index: usize) -> PciCard {
    let card = bus.plug(ADDRESSES[index], [0x10ee, 0x6a90, 0x10ee, 0x4351]).unwrap();
    card.bind("xocl", 128 + index as u32).unwrap();
    card
}

fn equip(node: &Node) -> [PciCard; 3] {
    let bus = write_rules(node);
    [0, 1, 2].map(|index| plug(&bus, index))
}

async fn fpgas(flags: &[&str]) -> (Node, [PciCard; 3]) {
    let mut node = Node::new(SERVER);
    let cards = equip(&node);
    cards[2].set("numa_node", "1").unwrap();
    node.start(&[&ALONE, flags].concat());
    assert_eq!(node.offers(FPGA, 3).await, IDS);
    (node, cards)
}

#[tokio::test]
async fn rules_that_are_larger_than_a_sockets_buffer_reach_the_probe() {
    let mut node = Node::new(SERVER);
    equip(&node);
    let mounts = Vec::from_iter((0..16).map(|index| format!("/opt/{}/{index}", "x".repeat(200))));
    let rule = |index: u32| {
        json!({
            "resource": FPGA, "vendor": "10ee", "device": format!("{:x}", 0x6a90 + index),
            "nodes": ["drm/renderD*"], "mounts": if index == 0 { &[][..] } else { &mounts },
        })
    };
    let rules = json!({"pci": Vec::from_iter((0..256).map(rule))}).to_string();
    assert!(rules.len() > 800_000);
    fs::write(node.path("rules.yaml"), rules).unwrap();
    node.start(&ALONE);
    assert_eq!(node.offers(FPGA, 3).await, IDS);
}

#[tokio::test]
async fn a_device_is_placed_given_cordoned_and_shown() {
    let (mut node, cards) = fpgas(&["--inject=runtime", "--metric-groups=pcie=1s"]).await;
    let listed = node.kubelet.view().borrow().plugins[FPGA].devices.clone();
    let numa = listed.iter().map(|device| device.topology.as_ref().unwrap().nodes[0].id);
    assert_eq!(Vec::from_iter(numa), [0, 0, 1]);
    node.succeed(&format!("cordon {}", IDS[0].to_uppercase())).await;
    node.offers(FPGA, 2).await;
    let (ids, given) = node.kubelet.admit("job", FPGA, 1).await.unwrap();
    assert_eq!(ids, [IDS[1]]);
    assert_eq!(
        Vec::from_iter(given.devices.iter().map(|device| &device.host_path)),
        ["/dev/dri/renderD129"]
    );
    assert_eq!(given.mounts[0].host_path, "/opt/xrt", "no runtime mounts it for us");

    cards[1].set("current_link_width", "8").unwrap();
    cards[1].set_errors(PcieError::Correctable, 7).unwrap();
    let shown = |status: &Value| {
        let (chip, readings) = (&status["chips"][1], &status["chips"][1]["readings"]);
        readings["pcie"]["correctable_errors"] == 7.0
            && readings["pcie"]["lanes"] == 8.0
            && readings["celsius"] == 45.0
            && chip["pods"][0]["pod"] == "job"
    };
    let status = node.status_when("the readings and the pod", shown).await;
    let chip = &status["chips"][1];
    assert_eq!([&chip["backend"], &chip["pci_address"]], ["pci", ADDRESSES[1]]);
    assert_eq!((&status["ready"], &chip["reasons"]), (&json!(true), &json!([])));
    let table = node.succeed("status").await;
    assert!(
        ["CORDONED", "45 C", "8/8 GT/s  8/16"].iter().all(|word| table.contains(word)),
        "{table}"
    );
    let page = node.metrics().await;
    for (name, label, value) in [
        ("temperature_celsius", None, 45.0),
        ("power_watts", None, 32.5),
        ("voltage_volts", None, 0.85),
        ("pcie_transfers_per_second", None, 8e9),
        ("pcie_lanes", None, 8.0),
        ("pcie_max_lanes", None, 16.0),
        ("pcie_errors_total", Some(("severity", "correctable")), 7.0),
        ("info", Some(("pod_name", "job")), 1.0),
        ("offered", None, 1.0),
    ] {
        let labels = Vec::from_iter(label.into_iter().chain([("chip", IDS[1])]));
        let series = page.find(&format!("npu_agent_chip_{name}"), &labels);
        assert_eq!(series.map(|series| series.value), Some(value), "{name}");
    }
    assert!(
        page.0
            .iter()
            .all(|series| !series.name.starts_with("npu_chip")
                && !series.name.starts_with("machine"))
    );

    node.stop(Signal::SIGKILL).await;
    node.start(&ALONE);
    node.reasons(0, &["cordon"]).await;
    assert!(node.fail(&format!("reset {}", IDS[2])).await.contains("what a reset would hit"));
    assert!(node.calls().is_empty(), "the Ascend driver was opened");
}

#[tokio::test]
async fn a_device_that_leaves_the_bus_loses_its_driver_or_logs_a_fatal_error_is_unhealthy() {
    let (node, cards) = fpgas(&[]).await;
    cards[0].unplug().unwrap();
    assert_eq!(node.offers(FPGA, 2).await, IDS[1..]);
    cards[1].unbind().unwrap();
    assert_eq!(node.offers(FPGA, 1).await, IDS[2..]);
    cards[2].set_errors(PcieError::Fatal, 1).unwrap();
    node.offers(FPGA, 0).await;
    let says = |status: &Value, chip: usize, words| {
        status["chips"][chip]["reasons"].to_string().contains(words)
    };
    node.status_when("each one's reason, and readiness all the same", |status| {
        (says(status, 0, "gone") || says(status, 0, "no longer lists"))
            && says(status, 1, "kernel driver")
            && says(status, 2, "fatal PCIe error")
            && status["ready"] == true
    })
    .await;

    plug(&write_rules(&node), 0);
    cards[1].bind("xocl", 140).unwrap();
    assert_eq!(node.offers(FPGA, 2).await, IDS[..2]);
    let given = crate::allocation::allocate(&node, &[IDS[1]]).await.unwrap();
    assert_eq!(given.devices[0].host_path, "/dev/dri/renderD140");
}

#[tokio::test]
async fn repeated_fatal_errors_separate_a_device_until_it_is_released() {
    let (node, cards) = fpgas(&[]).await;
    for round in 1..=3 {
        cards[2].set_errors(PcieError::Fatal, 1).unwrap();
        node.offers(FPGA, 2).await;
        cards[2].set_errors(PcieError::Fatal, 0).unwrap();
        if round < 3 {
            node.offers(FPGA, 3).await;
        }
    }
    node.reasons(2, &["separation"]).await;
    node.succeed(&format!("release {}", IDS[2])).await;
    let history = crate::history::history_says(&node, IDS[2], "lifted the separation").await;
    assert!(history.contains("this is the slot's history"), "{history}");
    node.offers(FPGA, 3).await;
}

#[tokio::test]
async fn a_node_where_no_rule_matches_idles_until_a_device_appears() {
    let mut node = Node::new(SERVER);
    let bus = write_rules(&node);
    bus.plug("0000:00:1f.0", [0x8086, 0x6a90, 0, 0]).unwrap();
    node.start(&ALONE);
    let status = node.status_when("idleness", |status| status["idle"] == true).await;
    assert_eq!((&status["ready"], node.probes().len()), (&json!(true), 0));
    plug(&bus, 0);
    node.offers(FPGA, 1).await;
    assert_eq!(node.status().await["idle"], false);
}

#[tokio::test]
async fn cdi_doctor_and_cleanup_know_the_rules() {
    let (mut node, cards) = fpgas(&["--inject=cdi", "--cdi-dir=cdi"]).await;
    let (_, given) = node.kubelet.admit("job", FPGA, 1).await.unwrap();
    assert_eq!(given.cdi_devices[0].name, format!("{FPGA}={}", IDS[0]));
    let kept = fs::read_to_string(node.path("cdi/npu-agent-example.com-fpga.json")).unwrap();
    assert_eq!(node.succeed(&format!("cdi --print {RULES} --backend=pci")).await, kept);
    let spec: Value = serde_json::from_str(&kept).unwrap();
    assert_eq!([&spec["kind"], &spec["devices"][0]["name"]], [FPGA, IDS[0]]);
    assert_eq!(
        spec["devices"][0]["containerEdits"]["deviceNodes"][0]["path"],
        "/dev/dri/renderD128"
    );

    cards[2].unbind().unwrap();
    doctor(&node, &ALONE)
        .await
        .has("privileges", "skipped", &[])
        .has("driver", "pass", &["sysfs"])
        .has("chips", "fail", &["3 x 10ee:6a90 as example.com/fpga", IDS[2], "kernel driver"])
        .has("device-nodes", "pass", &["all 2"]);

    node.stop(Signal::SIGKILL).await;
    let cleanup = format!("cleanup {RULES} --cdi-dir=cdi --job-files-root=user --kubelet=false");
    assert!(node.fail(&cleanup).await.contains("default/job"));
    node.kubelet.remove("job");
    let removed = node.succeed(&cleanup).await;
    assert!(removed.contains("plugins/fpga-") && removed.contains("-fpga.json"), "{removed}");
}

#[tokio::test]
async fn a_claim_gets_a_device_that_the_class_of_chips_does_not_select() {
    let mut cluster = Cluster::new("atlas-300t-a2").await;
    let cards = equip(&cluster.node);
    cluster.start(&ALONE).await;
    let listed = cluster.listed("0000-00-00-0 0000-00-00-1 0000-3b-00-0").await;
    let attribute = |name: &str| &listed[0]["attributes"][name]["string"];
    assert_eq!(["type", "resource", "model"].map(attribute), ["pci", FPGA, "10ee:6a90"]);
    cluster.allocate("job", &[IDS[2]], json!([]));
    let prepared = cluster.prepare(claim("job")).await.unwrap();
    assert_eq!(cluster.resolve(&prepared), ["/dev/dri/renderD130"]);
    cards[0].unbind().unwrap();
    cluster.listed("0000-00-00-1 0000-3b-00-0").await;
}

#[tokio::test]
async fn a_reloaded_driver_awaits_no_operator_and_a_node_whose_cards_are_released_idles() {
    let (node, cards) = fpgas(&["--auto-stowing=false"]).await;
    cards[1].unbind().unwrap();
    node.offers(FPGA, 2).await;
    cards[1].bind("xocl", 129).unwrap();
    node.offers(FPGA, 3).await;

    cards.iter().for_each(|card| card.unplug().unwrap());
    for id in IDS {
        let forgotten = async || node.succeed(&format!("release {id}")).await.contains("forgotten");
        eventually(id, async || forgotten().await.then_some(())).await;
    }
    node.status_when("idleness", |status| status["idle"] == true && status["ready"] == true).await;
    eventually("the probe's end", async || node.probes().is_empty().then_some(())).await;
    plug(&write_rules(&node), 2);
    assert_eq!(node.offers(FPGA, 1).await, IDS[2..]);
}
