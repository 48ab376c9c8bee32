mod damage;
mod rollback;
mod writes;

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;

const STATE: &str = "state/state.json";

fn stored(node: &Node) -> Value {
    serde_json::from_slice(&fs::read(node.path(STATE)).unwrap()).unwrap()
}

async fn no_problems(node: &Node) {
    node.status_when("no problems", |status| status["problems"] == json!([])).await;
}

async fn crash_and_start(node: &mut Node) {
    node.stop(Signal::SIGKILL).await;
    node.start(&[]);
}

#[tokio::test]
async fn h2_counts_and_separations_survive_kills_and_a_reboot_from_the_first_list_on() {
    let mut node = Node::running(SERVER, &[]).await;
    node.mock("raise 3 80E01801").await;
    node.reasons(3, &["fault"]).await;
    crash_and_start(&mut node).await;
    node.unhealthy(&[3]).await;
    node.mock("clear 3").await;
    node.unhealthy(&[]).await;
    node.status().await;
    crash_and_start(&mut node).await;
    node.unhealthy(&[]).await;
    node.blip(3, "80E01801").await;
    node.reasons(3, &["separation"]).await;

    node.mock("boot-time 0s").await;
    node.stop(Signal::SIGKILL).await;
    node.mock("reboot").await;
    node.start(&[]);
    node.unhealthy(&[3]).await;
    assert_eq!(node.history(), [[3]]);
    assert_eq!(
        node.succeed("release 3").await,
        "Ascend910-3 is released, and its counts are cleared.\n"
    );
    crash_and_start(&mut node).await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn faults_at_boot_count_for_nothing() {
    let mut node = Node::running(SERVER, &[]).await;
    node.mock("boot-time 0s").await;
    for _ in 0..3 {
        node.stop(Signal::SIGTERM).await;
        node.mock("reboot").await;
        node.start(&[]);
        node.unhealthy(&[]).await;
        node.blip(0, "80E01801").await;
    }
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_confirmed_command_survives_a_kill_in_a_storm_of_writes() {
    let mut node = Node::running(SERVER, &[]).await;
    for chip in 0..6 {
        for code in 1..200 {
            node.machine
                .emit(7, code, npu_hal::Severity::Minor, npu_hal::Assertion::OneOff)
                .unwrap();
        }
        node.succeed(&format!("cordon {chip}")).await;
        node.machine.emit(7, 999, npu_hal::Severity::Minor, npu_hal::Assertion::OneOff).unwrap();
        crash_and_start(&mut node).await;
        node.unhealthy(&Vec::from_iter(0..=chip)).await;
        assert_eq!(node.history().len(), 1);
    }
}

#[tokio::test]
async fn a_chip_that_is_gone_at_start_stays_listed_until_it_is_forgotten() {
    let mut node = Node::running("atlas-350", &[]).await;
    node.stop(Signal::SIGTERM).await;
    node.mock("drop 5 --as unlisted").await;
    node.start(&[]);
    node.reasons(5, &["missing"]).await;
    node.unhealthy(&[5]).await;
    assert!(node.succeed("release npu-5").await.contains("is forgotten"));
    node.kubelet_sees("7 chips", |view| {
        view.plugins.values().any(|plugin| plugin.devices.len() == 7)
    })
    .await;
}

#[tokio::test]
async fn a_damaged_state_is_kept_aside_and_reported() {
    let mut node = Node::new(SERVER);
    fs::create_dir(node.path("state")).unwrap();
    fs::write(node.path("state/state.json"), r#"{"version": 1, "mem"#).unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    node.problem("the state was damaged").await;
    node.succeed("cordon 1").await;
    let files = fs::read_dir(node.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let aside: Vec<_> = files
        .filter(|path| path.to_string_lossy().contains("damaged"))
        .map(|path| fs::read(path).unwrap())
        .collect();
    assert_eq!(aside, [br#"{"version": 1, "mem"#]);
}

#[tokio::test]
async fn a_state_of_a_newer_version_is_honoured_and_never_overwritten() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 1").await;
    node.stop(Signal::SIGTERM).await;
    let file = node.path("state/state.json");
    let mut state: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    state["version"] = json!(2);
    for (newer, unhealthy) in
        [(state.to_string(), vec![1]), (r#"{"version": 9, "memory": 4}"#.into(), vec![])]
    {
        fs::write(&file, &newer).unwrap();
        node.start(&[]);
        node.unhealthy(&unhealthy).await;
        assert!(node.fail("cordon 2").await.contains("is of a newer version"));
        node.stop(Signal::SIGTERM).await;
        assert_eq!(fs::read_to_string(&file).unwrap(), newer);
    }
}

#[tokio::test]
async fn a_full_disk_stops_nothing_confirms_nothing_and_loses_nothing() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 0").await;
    node.stop(Signal::SIGTERM).await;
    // Not even the room that the agent keeps is left, as on a file system that never overwrites.
    fs::remove_file(node.path("state/state.json.new")).unwrap();
    symlink("/dev/full", node.path("state/state.json.new")).unwrap();
    node.start(&[]);
    node.mock("raise 4 80E18402").await;
    node.unhealthy(&[0, 4]).await;
    node.ready().await;
    let error = node.fail("cordon 1").await;
    assert!(error.contains("not stored") && error.contains("No space left"), "{error}");
    assert_eq!(node.metrics().await.node("npu_agent_state_stored"), Some(0.0));

    fs::remove_file(node.path("state/state.json.new")).unwrap();
    no_problems(&node).await;
    crash_and_start(&mut node).await;
    node.unhealthy(&[0, 1, 4]).await;
}

#[tokio::test]
async fn a_second_agent_names_the_holder_touches_nothing_and_takes_over() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 6").await;
    let (holder, mut first) = (node.pid(), node.agent.take().unwrap());
    node.start(&["--listen=127.0.0.9:0"]);
    let address = eventually("its address", async || {
        let log = node.log();
        log.contains("another agent is running")
            .then(|| log.rsplit_once("http=").unwrap().1.lines().next().unwrap().to_owned())
    })
    .await;

    assert_eq!(get(&address, "/healthz").await.0, 200);
    let (status, why) = get(&address, "/readyz").await;
    assert!(status == 503 && why.contains(&format!("the agent with PID {holder} on")), "{why}");
    assert_eq!((node.probes().len(), node.kubelet.view().borrow().registrations), (0, 1));
    assert_ne!(node.status().await["http_address"], address);

    first.kill().await.unwrap();
    node.status_when("the second agent", |status| {
        status["http_address"] == address && status["ready"] == true
    })
    .await;
    node.unhealthy(&[6]).await;
}

/// The file is as version 1 wrote it, and must never be edited to make this pass.
#[tokio::test]
async fn a_state_of_version_1_opens_whole() {
    // The mock's die ids follow the board id, and these are the chips that the file knows.
    let mut node = Node::bare(&machine_file("atlas-300t-a2").replace("0x12", "0x11"));
    node.kubelet.start().unwrap();
    fs::create_dir(node.path("state")).unwrap();
    fs::write(node.path("state/state.json"), include_str!("../../agent/testdata/state-v1.json"))
        .unwrap();
    node.mock("boot-time 0s").await;
    node.mock("reboot").await;
    // Repeat offenders are off under Volcano but for the stored document, whose file is now bad.
    fs::write(node.path("manually_separate_policy.conf"), "enabled: perhaps").unwrap();
    node.start(&VOLCANO);
    node.reasons(0, &["separation", "separation"]).await;
    let status = node.reasons(1, &["cordon"]).await;
    assert_eq!(status["chips"][1]["reasons"][0]["meaning"], "new fan on order");
    assert!(!status["problems"].to_string().contains("state"));
}

#[tokio::test]
async fn a_state_folder_that_could_not_be_made_at_start_is_used_once_it_can() {
    let mut node = Node::new(SERVER);
    fs::write(node.path("state"), "").unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    assert!(node.fail("cordon 1").await.contains("not stored"));
    fs::remove_file(node.path("state")).unwrap();
    no_problems(&node).await;
    crash_and_start(&mut node).await;
    node.unhealthy(&[1]).await;
}
