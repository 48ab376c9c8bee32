//! `npu-agent report`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;
use crate::repair::{QUICK, repairing};

/// It makes the slow readings, ECC among them, come every 1.2 s.
const FAST_POLL: &str = "--poll-interval=20ms";

/// Waits until the chip's report has all of these words, and returns it.
async fn report_says(node: &Node, chip: &str, all: &[&str]) -> String {
    eventually(&format!("{all:?} in the report"), async || {
        let report = text(&node.output(&format!("report {chip}")).await.stdout);
        all.iter().all(|words| report.contains(words)).then_some(report)
    })
    .await
}

async fn document(node: &Node, chip: &str) -> Value {
    serde_json::from_str(&node.succeed(&format!("report {chip} --json")).await).unwrap()
}

/// Waits until the chip has been described in full, and has readings.
async fn identified(node: &Node, chip: &str) -> Value {
    eventually("the chip's identity and readings", async || {
        let report = document(node, chip).await;
        let read = ["/chip/die_id", "/chip/serial_number", "/chip/firmware_version", "/ecc/counts"];
        read.iter().all(|key| report.pointer(key) != Some(&Value::Null)).then_some(report)
    })
    .await
}

#[tokio::test]
async fn a_report_has_the_identity_the_wear_the_faults_and_what_was_tried() {
    let node = repairing("atlas-800i-a2", &[QUICK[0], QUICK[1], FAST_POLL]).await;
    let chip = identified(&node, "3").await["chip"].clone();
    // The mock's chip 3 starts with three single-bit errors.
    let clean =
        report_says(&node, "3", &["ECC counts\n", "ECC addresses: 3\n", "State: healthy"]).await;
    for key in ["die_id", "serial_number", "pci_address", "driver_version", "firmware_version"] {
        assert!(clean.contains(chip[key].as_str().unwrap()), "no {key} in {clean}");
    }
    assert!(clean.contains("none recorded") && clean.contains("Tried: nothing"), "{clean}");

    node.mock("retire-pages 3 7").await;
    node.mock("raise 3 80E18000").await;
    report_says(&node, "3", &["the reset succeeded"]).await;
    node.succeed("cordon 3 --note a\x1b[2Jb").await;
    let expected = [
        "State: cordoned",
        "retired pages: 7",
        "ECC addresses: 10\n",
        "and 5 more",
        "fault 80E18000 (",
        "once, at 20",
        "operator: cordoned",
    ];
    let page = report_says(&node, "Ascend910-3", &expected).await;
    assert!(page.lines().count() <= 60 && !page.contains('\x1b'), "{page}");

    let report = document(&node, "3").await;
    assert_eq!(report["ecc"]["addresses"].as_array().unwrap().len(), 10);
    assert_eq!(report["history"]["tried_counts"]["reset succeeded"], 1);
    let fault = &report["history"]["faults"][0];
    assert_eq!((&fault["code"], &fault["count"]), (&json!("80E18000"), &json!(1)));
    assert!(fault["readings_before"]["celsius"]["highest"].as_f64().unwrap() > 30.0, "{fault}");
    assert_eq!(document(&node, "2").await["history"]["faults"], json!([]));
    assert!(node.fail("report 99").await.contains("99"));
}

#[tokio::test]
async fn a_chip_is_not_blamed_for_what_its_neighbours_reset_did_to_it() {
    let node = repairing(SERVER, &QUICK).await;
    node.mock("raise 3 80E18000").await;
    report_says(&node, "3", &["the reset succeeded", "fault 80E18000"]).await;
    let expected = ["State: healthy", "to repair Ascend910-3", "none recorded", "during a reset"];
    report_says(&node, "2", &expected).await;
}

#[tokio::test]
async fn what_cannot_be_read_is_said_to_be_so_and_is_never_zero() {
    let mut node = Node::new(SERVER);
    node.remove_tool();
    node.mock("fail 1 --call ecc").await;
    node.start(&[FAST_POLL]);
    let page = report_says(&node, "1", &["ECC counts: not read: ", "-8005"]).await;
    assert!(!page.contains("since boot"), "{page}");
    assert_eq!(document(&node, "1").await["ecc"]["counts"], Value::Null);

    let before = identified(&node, "2").await;
    node.mock("drop 2").await;
    report_says(&node, "2", &["State: faulty", "  lost: ", "not read", "gone or not ready"]).await;
    let lost = document(&node, "2").await;
    assert_eq!(
        (&lost["chip"], &lost["history"]["faults"][0]["count"]),
        (&before["chip"], &json!(1))
    );

    identified(&node, "4").await;
    node.succeed("pause").await;
    let last_counts = ["State: paused", "ECC counts as of 20", "not read now: the node is paused"];
    report_says(&node, "4", &last_counts).await;

    // This agent has never seen the driver, so all that it knows is from its files.
    node.stop(Signal::SIGTERM).await;
    node.start(&[FAST_POLL]);
    let known = ["serial_number", "die_id"].map(|key| before["chip"][key].as_str().unwrap());
    report_says(&node, "2", &[known[0], known[1], "  lost: "]).await;
}

#[tokio::test]
async fn a_report_follows_a_chip_to_another_slot_and_out_of_the_node() {
    let mut node = Node::new(SERVER);
    node.remove_tool();
    node.start(&["--node-name=npu-07"]);
    node.unhealthy(&[]).await;
    let chip = identified(&node, "2").await["chip"].clone();
    let (die_id, serial) =
        (chip["die_id"].as_str().unwrap(), chip["serial_number"].as_str().unwrap());
    node.blip(2, "80E01801").await;
    let fault = ["npu-07", die_id, serial, "fault 80E01801", "as Ascend910-2"];

    for (change, name, words) in [
        ("swap 2 3", "3", "Slot           Ascend910-3"),
        ("replace 3", die_id, "State: the chip has left this node"),
    ] {
        node.stop(Signal::SIGTERM).await;
        node.mock(change).await;
        node.start(&["--node-name=npu-07"]);
        report_says(&node, name, &[&fault[..], &[words]].concat()).await;
    }
    let left = document(&node, die_id).await;
    let changes = left["history"]["changes"].as_array().unwrap();
    assert!(changes.iter().any(|change| change["name"] == "moved"), "{left}");
    assert_eq!((&left["state"], &left["ecc"]["addresses"]), (&json!("left"), &Value::Null));
    assert_eq!(left["ecc"]["counts"]["multi_bit"], 0, "the fault's recording has the counts");
    assert_eq!(left["ecc"]["counts"]["multi_bit_retired_pages"], Value::Null);

    let successor = report_says(&node, "3", &["another chip before", "none recorded"]).await;
    assert!(!successor.contains(serial), "{successor}");
}
