//! An A3's switches and a 950's ports.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;

const A3: &str = "atlas-9000-a3";
const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
const LINK_DOWN: &str = "[0x08520003,na,npu,na]";

/// Waits until a chip's worst reason has this code and impact, and returns it.
async fn worst(node: &Node, chip: usize, code: &str, impact: &str) -> Value {
    let reason = |status: &Value| status["chips"][chip]["reasons"][0].clone();
    let found =
        |status: &Value| reason(status)["code"] == code && reason(status)["impact"] == impact;
    reason(&node.status_when(&format!("{code} to {impact}"), found).await)
}

#[tokio::test]
async fn a_switch_fault_withholds_every_chip_and_evicts_only_if_that_is_switched_on() {
    let mut node = Node::running(A3, &[]).await;
    node.mock(&format!("raise-switch {LINK_DOWN} --switch 2 --port 5")).await;
    node.unhealthy(&ALL).await;
    let reason = worst(&node, 7, LINK_DOWN, "withhold").await;
    assert_eq!(
        json!([reason["kind"], reason["level"], reason["meaning"]]),
        json!(["switch", "PreSeparateNPU", "a port is down, at switch 2 port 5"])
    );
    let labels = [("id", "3"), ("kind", "switch"), ("code", LINK_DOWN), ("impact", "withhold")];
    assert!(
        node.metrics().await.find("npu_agent_chip_reason_start_time_seconds", &labels).is_some()
    );

    node.stop(Signal::SIGTERM).await;
    node.start(&["--switch-eviction", "--backend=mock"]);
    let again = worst(&node, 7, LINK_DOWN, "evict").await;
    assert_eq!((&again["level"], &again["since"]), (&json!("SeparateNPU"), &reason["since"]));
    node.unhealthy(&ALL).await;
    assert!(node.history().iter().all(|list| *list == ALL), "{:?}", node.history());
    node.mock("mend").await;
    node.unhealthy(&NONE).await;
}

#[tokio::test]
async fn the_vendors_file_grades_switch_faults_and_a_bad_one_changes_nothing() {
    let node = Node::running(A3, &[]).await;
    let (file, unknown) = (node.path("SwitchFaultCode.json"), "[0x00abcdef,7,na,na]");
    node.mock(&format!("raise-switch {unknown}")).await;
    worst(&node, 0, unknown, "report").await;
    fs::write(&file, "\u{feff}{\r\n\"resetfaultcodes\": [\"[0xABCDEF, 7, NA, na]\"]}").unwrap();
    worst(&node, 0, unknown, "withhold").await;
    fs::write(&file, r#"{"NotHandleFaultCodes": ["[0x00abcdef,7,gpu,na]"]}"#).unwrap();
    node.problem("NotHandleFaultCodes[0]").await;
    node.unhealthy(&ALL).await;
    fs::remove_file(file).unwrap();
    node.unhealthy(&NONE).await;
}

#[tokio::test]
async fn a_switch_library_that_hangs_fails_or_crashes_costs_the_chips_nothing() {
    let node = Node::running(A3, &[QUICK_TIMEOUT]).await;
    for (chip, trouble, words) in [
        (1, "hang --call lq_dcmi", "no answer within 2s"),
        (2, "fail --call lq_dcmi", "failed (-8005)"),
        (3, "crash-switch", "SIGSEGV"),
    ] {
        node.mock(trouble).await;
        node.problem(words).await;
        node.mock(&format!("raise {chip} 80E18402 --no-event")).await;
        node.unhealthy(&[chip]).await;
        node.mock("mend").await;
    }
    node.mock(&format!("raise-switch {LINK_DOWN}")).await;
    worst(&node, 0, LINK_DOWN, "withhold").await;
    assert_eq!(node.metrics().await.node("npu_agent_probe_restarts_total"), Some(0.0));

    // The fault stands at first, and is forgotten when nothing has confirmed it for long.
    node.mock("crash-switch").await;
    node.problem("SIGSEGV").await;
    assert_eq!(node.status().await["chips"][0]["offered"], false);
    node.unhealthy(&NONE).await;
}

#[tokio::test]
async fn a_ub_port_takes_its_chip_out_unless_it_is_unwired_or_every_chip_has_one_down() {
    // Physical ids are not logical ones here, and the tool takes the logical.
    let node = Node::running("atlas-850", &[QUICK_TIMEOUT]).await;
    node.mock("port 0 1/8 unused").await;
    node.mock("port 1 1/8 down --no-fault").await;
    node.mock("port 2 1/8 down").await;
    assert_eq!(worst(&node, 2, "20001002", "evict").await["level"], "SeparateNPU");
    worst(&node, 1, "20001002", "withhold").await;
    node.unhealthy(&[1, 2]).await;
    for chip in ALL {
        node.mock(&format!("port {chip} 1/8 down")).await;
    }
    worst(&node, 2, "20000002", "report").await;
    node.unhealthy(&NONE).await;
    node.mock("mend").await;
    node.reasons(2, &[]).await;
}

#[tokio::test]
async fn uboe_ports_are_counted_and_speak_only_of_the_network() {
    let mut node = Node::bare(&machine_file("atlas-850").replace("0x21", "0x25"));
    node.kubelet.start().unwrap();
    node.start(&[]);
    node.reasons(6, &[]).await;
    node.mock("port 6 0/4 down").await;
    worst(&node, 6, "110000002", "report").await;
    node.mock("port 6 0/5 down").await;
    assert_eq!(worst(&node, 6, "110001024", "report").await["kind"], "network");
    let chips = &node.status().await["chips"];
    assert_eq!(
        (&chips[5]["network_healthy"], &chips[6]["network_healthy"]),
        (&json!(true), &json!(false))
    );
    node.mock("mend").await;
    node.reasons(6, &[]).await;
}

#[tokio::test]
async fn a_switch_fault_that_comes_with_a_chips_boot_evicts_nothing_until_the_boot_is_over() {
    let node = Node::running(A3, &["--switch-eviction", "--boot-grace=100ms"]).await;
    node.mock("drop 2").await;
    node.unhealthy(&[2]).await;
    node.mock(&format!("raise-switch {LINK_DOWN}")).await;
    worst(&node, 7, LINK_DOWN, "withhold").await;
    node.mock("mend 2").await;
    worst(&node, 7, LINK_DOWN, "evict").await;
}

#[tokio::test]
async fn a_bond_is_asked_for_by_its_slot_and_measured_briefly() {
    let mut node = Node::new("atlas-850");
    let tool = "/usr/local/Ascend/driver/tools/hccn_tool";
    let (real, runs) = (node.host_path(&format!("{tool}.real")), node.path("runs"));
    fs::rename(node.host_path(tool), &real).unwrap();
    node.install_script(tool, &format!("echo \"$*\" >>{runs:?}; exec {real:?} \"$@\""));
    node.start(&[]);
    // The chip in slot 1 has logical id 5.
    let port = [("id", "1"), ("port", "4")];
    node.metrics_when("a rate", |page| page.find("npu_chip_info_bandwidth_tx", &port).is_some())
        .await;
    let runs = fs::read_to_string(runs).unwrap();
    assert!(runs.contains("-g -bandwidth -i 5 -d bond1 -time 100\n"), "{runs}");
}
