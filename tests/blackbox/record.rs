use std::fs;

use npu_hal_mock::CATALOGUE;
use serde_json::{Value, json};

use crate::node::*;

/// The mock's serial numbers, UUIDs and addresses, and the folder that stands for the host.
const SECRETS: [&str; 5] = ["MOCK0", "5EED", "192.0.2.", "0000:", "/tmp"];

/// Starts the agent and returns its settled status, without the fields that vary over time.
async fn shown(node: &mut Node, count: usize, read: impl Fn(&Value) -> bool) -> Value {
    node.start(&[]);
    let settled = |status: &Value| {
        status["chips"].as_array().is_some_and(|all| all.len() == count && all.iter().all(&read))
    };
    let mut status = node.status_when("settled chips", settled).await;
    for chip in status["chips"].as_array_mut().unwrap() {
        let reasons = chip["reasons"].as_array().unwrap().iter();
        chip["reasons"] = reasons
            .map(|reason| json!([reason["kind"], reason["code"], reason["level"]]))
            .collect();
        // A recording numbers the buses anew.
        chip["pci_address"] = chip["pci_address"].is_null().into();
        for drifting in ["celsius", "watts", "utilization_percent"] {
            chip["readings"][drifting] = chip["readings"][drifting].is_null().into();
        }
    }
    json!([status["driver_version"], status["chips"]])
}

fn has_readings(chip: &Value) -> bool {
    chip["readings"]["pids"].is_array() && chip["readings"]["memory_total_mib"].is_number()
}

#[tokio::test]
async fn every_shipped_machine_replays_as_it_was_and_keeps_its_secrets() {
    for (name, yaml) in CATALOGUE {
        let mut real = Node::bare(yaml);
        let count = real.machine.spec().chips.len();
        let expected = shown(&mut real, count, has_readings).await;
        let recording = real.succeed("mock record").await;
        real.agent = None;
        for secret in SECRETS {
            assert!(!recording.contains(secret), "{name} gives away {secret}:\n{recording}");
        }
        assert!(
            !recording.contains("unsupported") && !recording.contains("Not replayed"),
            "{recording}"
        );
        assert!(real.calls().iter().all(|call| !call.contains("set_") && !call.contains("rescan")));

        let mut replay = Node::bare(&recording);
        assert_eq!(replay.succeed("mock record").await, recording, "{name}");
        assert_eq!(shown(&mut replay, count, has_readings).await, expected, "{name}");
    }
}

#[tokio::test]
async fn a_broken_machine_replays_broken() {
    // A 950's driver does not count a chip that it does not list.
    for (machine, unlisted) in [(SERVER, "unlisted: 2"), ("atlas-850", "")] {
        let mut real = Node::bare(&(machine_file(machine).to_owned() + unlisted));
        for change in [
            "raise 0 80E01801 --severity critical",
            "drop 1",
            "drop 2 --as unlisted",
            "drop 3 --as absent",
            "fail 4 --call temperature --status -8255",
            "fail 4 --call voltage --status -8006",
            "fail 5 --call power --sentinel",
            "add-process 6 4242 --memory-mb 1000",
            "link 7 down",
            "fail --call subscribe --status -8020",
        ] {
            real.mock(change).await;
        }
        let recording = real.succeed("mock record").await;
        for part in [unlisted, "80E01801", "-8006", "-8020", "temperature: unsupported"] {
            assert!(recording.contains(part), "no {part} in\n{recording}");
        }
        assert_eq!(recording.matches("lost: true").count(), 2, "{recording}");
        let mut replay = Node::bare(&recording);
        assert_eq!(replay.succeed("mock record").await, recording);
        assert_eq!(recording.contains("link-down: true"), machine == SERVER);
        // The agent's verdict on a link takes too long to wait for.
        real.mock("link 7 up").await;
        replay.mock("link 7 up").await;

        let read = |chip: &Value| match chip["physical_id"].as_u64() {
            Some(1 | 3) => chip["reasons"][0]["kind"] == "missing",
            _ => has_readings(chip),
        };
        let expected = shown(&mut real, 7, read).await;
        assert!(expected.to_string().contains("80E01801"));
        assert_eq!(shown(&mut replay, 7, read).await, expected, "{machine}");
    }
}

#[tokio::test]
async fn vnpus_products_and_the_die_mode_are_recorded() {
    let mixed = machine_file("atlas-300i-pro").to_owned() + "products: { 3: Atlas 300V }\n";
    let apart = machine_file("atlas-900-a3").to_owned() + "single-die: true\n";
    for (machine, template) in [(mixed, "VIR02_1c"), (apart, "vir06_1c_16g")] {
        let real = Node::bare(&machine);
        real.mock(&format!("make-vnpu 2 {template}")).await;
        real.mock(&format!("make-vnpu 2 {template} 140")).await;
        real.mock(&format!("make-vnpu 0 {template}")).await;
        real.mock("destroy-vnpu 0 100").await;
        assert!(real.fail("mock make-vnpu 0 vir99").await.contains(&template.to_lowercase()));
        let replay = Node::bare(&real.succeed("mock record").await);
        let [real, replay] = [real, replay].map(|node| {
            let state = node.machine.state().unwrap();
            let vnpus: Vec<_> = state.chips.into_values().flat_map(|chip| chip.vnpus).collect();
            (vnpus, state.dies_independent, node.machine.spec().products.clone())
        });
        assert_eq!((replay.0.len(), replay), (2, real));
    }
}

#[tokio::test]
async fn a_hung_call_is_recorded_and_a_dead_driver_is_named() {
    let real = Node::bare(machine_file("atlas-300i-pro"));
    real.mock("hang 0").await;
    real.mock("hang 5 --call temperature").await;
    let recording = real.succeed("mock record --timeout=4s").await;
    assert!(recording.starts_with("# Cut short: the driver did not answer"), "{recording}");
    let troubles = Node::bare(&recording).machine.state().unwrap().troubles;
    let troubles: Vec<_> = troubles
        .iter()
        .map(|trouble| json!([trouble.chip, trouble.call, trouble.effect]))
        .collect();
    assert_eq!(troubles, [json!([0, null, "Hang"]), json!([5, "temperature", "Hang"])]);

    real.mock("crash --always").await;
    assert!(real.fail("mock record").await.contains("SIGSEGV"));
}

#[tokio::test]
async fn a_recording_survives_the_post_and_a_wrong_one_is_refused() {
    let node = Node::bare(machine_file(SERVER));
    let recording = node.succeed("mock record").await;
    let windows = format!("\u{feff}{}", recording.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(node.path("sent.yaml"), utf16).unwrap();
    node.mock("--dir copy create sent.yaml").await;
    assert_eq!(node.succeed("mock record --backend=mock --mock-dir=copy").await, recording);

    fs::write(node.path("sent.yaml"), recording.replace("chip: 7", "chip: 9")).unwrap();
    let refusal = node.fail("mock --dir wrong create sent.yaml").await;
    assert!(refusal.contains("names chip 9") && !node.path("wrong").exists(), "{refusal}");
}
