//! The BMC's alarms. They come through the real ioctls, which `tests/ipmi_device.c` answers.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use npu_hal_mock::{BmcMood, HostAlarm};
use serde_json::{Value, json};

use crate::node::*;

const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
const ON: &str = "--host-health";
const SEPARATE: &str = "2C000031";

fn with_bmc() -> Node {
    let node = Node::new(SERVER);
    let compiled = std::process::Command::new("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"])
        .arg(node.path("ipmi.so"))
        .arg(format!("-DMOCK_LIBRARY={:?}", mock_library()))
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/ipmi_device.c"), "-ldl"])
        .status();
    assert!(compiled.unwrap().success());
    nix::unistd::mkfifo(&node.host_path("/dev/ipmi0"), Mode::S_IRWXU).unwrap();
    node
}

fn start(node: &mut Node, flags: &[&str]) {
    let mut command = node.command(&["run"]);
    command.args(flags).env("LD_PRELOAD", node.path("ipmi.so"));
    node.agent = Some(node.spawn(command.env("NPU_MOCK_DIR", node.machine.dir())));
}

/// Waits until the host's reasons have these impacts, and returns the status.
async fn impacts(node: &Node, expected: &[&str]) -> Value {
    node.status_when(&format!("the host to have {expected:?}"), |status| {
        let reasons = status["host"]["reasons"].as_array();
        reasons.is_some_and(|all| {
            all.iter().map(|reason| &reason["impact"]).eq(expected.iter().copied())
        })
    })
    .await
}

fn requests(node: &Node) -> BTreeSet<String> {
    node.calls().iter().filter_map(|call| Some(call.strip_prefix("ipmi ")?.to_owned())).collect()
}

#[tokio::test]
async fn an_alarm_withholds_every_chip_and_evicts_only_if_that_is_switched_on() {
    let mut node = with_bmc();
    start(&mut node, &[ON]);
    node.unhealthy(&NONE).await;
    // The serious one is on the second page.
    let harmless = (0..3).map(|number| HostAlarm { code: 0x0300_0009, number });
    node.machine.update(|state| state.bmc.alarms.extend(harmless)).unwrap();
    node.mock(&format!("raise-host {SEPARATE} --number 4")).await;
    let status = impacts(&node, &["withhold", "report", "report", "report"]).await;
    node.unhealthy(&ALL).await;
    let reason = &status["chips"][7]["reasons"][0];
    assert_eq!(
        json!([reason["kind"], reason["code"], reason["level"], reason["meaning"]]),
        json!([
            "host",
            SEPARATE,
            "PreSeparateNPU",
            "the BMC has an alarm of severity 2, at System 4"
        ])
    );
    assert!(node.succeed("status").await.contains("The host MOCK0000001 has alarms:\n  host 2C0"));
    assert!(node.succeed("explain 0x2c000031").await.contains("leave.\nNow at System 4."));
    assert_eq!(
        Vec::from_iter(requests(&node)),
        [
            "[06, 01]",
            "[30, 90, 05, 00, 03, 04, 00, ff]",
            "[30, 94, db, 07, 00, 40, 00, 00, 00, 0e, ff]",
            "[30, 94, db, 07, 00, 40, 00, 03, 00, 0e, ff]",
        ]
    );

    node.stop(Signal::SIGTERM).await;
    start(&mut node, &[ON, "--host-eviction", "--backend=mock"]);
    let again = impacts(&node, &["evict", "report", "report", "report"]).await;
    assert_eq!(again["host"]["reasons"][0]["since"], reason["since"]);
    node.unhealthy(&ALL).await;
    assert!(node.history().iter().all(|list| *list == ALL), "{:?}", node.history());
    node.mock(&format!("clear-host {SEPARATE}")).await;
    node.unhealthy(&NONE).await;

    // A stored alarm does not outlast the setting, and nothing is asked without it.
    node.mock(&format!("raise-host {SEPARATE}")).await;
    node.unhealthy(&ALL).await;
    node.stop(Signal::SIGTERM).await;
    fs::remove_file(node.path("calls")).unwrap();
    start(&mut node, &[]);
    node.unhealthy(&NONE).await;
    node.polls(3).await;
    assert_eq!((requests(&node).len(), &node.status().await["host"]), (0, &Value::Null));
}

#[tokio::test]
async fn the_vendors_file_grades_alarms_and_a_bad_one_changes_nothing() {
    let node = Node::running(SERVER, &[ON, "--backend=mock"]).await;
    let file = node.path("NodeDConfiguration.json");
    node.mock("raise-host 04ABCDEF").await;
    impacts(&node, &["report"]).await;
    let typed = "\u{feff}{\"faulttypecode\":\r\n{\"preseparatefaultcodes\": [\"0x4abcdef\"]}}";
    fs::write(&file, typed).unwrap();
    impacts(&node, &["withhold"]).await;
    for (lists, words) in [
        (json!({"NotHandleFaultCodes": ["04ABCDEG"]}), "FaultTypeCode.NotHandleFaultCodes[0]"),
        (json!({"NotHandleFaultCodes": ["1"], "SeparateFaultCodes": ["01"]}), "another list"),
        (json!({"SeparateCodes": []}), "no FaultTypeCode with a list"),
    ] {
        fs::write(&file, json!({"FaultTypeCode": lists}).to_string()).unwrap();
        node.problem(words).await;
        assert_eq!(node.status().await["chips"][0]["offered"], false);
    }
    fs::remove_file(file).unwrap();
    node.unhealthy(&NONE).await;
}

#[tokio::test]
async fn a_bmc_that_hangs_or_fails_costs_the_chips_nothing_and_clears_no_alarm() {
    let mut node = with_bmc();
    node.mock("raise-host 03000009").await;
    start(&mut node, &[ON, QUICK_TIMEOUT]);
    impacts(&node, &["report"]).await;
    for (chip, trouble, words) in [
        (1, "hang-bmc", "the BMC cannot be read: no answer within 2s"),
        (2, "fail-bmc", "completion code 0xc3"),
    ] {
        node.mock(trouble).await;
        node.problem(words).await;
        node.mock(&format!("raise {chip} 80E18402 --no-event")).await;
        node.unhealthy(&Vec::from_iter(1..=chip)).await;
    }
    impacts(&node, &["report"]).await;
    let page = node.metrics().await;
    assert_eq!(page.node("npu_agent_bmc_up"), Some(0.0));
    assert_eq!(page.node("npu_agent_probe_restarts_total"), Some(0.0));
    node.mock("mend").await;
    assert_eq!(impacts(&node, &[]).await["problems"], json!([]));
}

#[tokio::test]
async fn a_host_without_chips_shows_its_alarms() {
    let mut node = with_bmc();
    fs::create_dir(node.path("root")).unwrap();
    fs::rename(node.host_path("/dev/ipmi0"), node.path("root/bmc")).unwrap();
    node.mock("raise-host 01000017 --number 9").await;
    start(&mut node, &[ON, "--host-root=root", "--ipmi-device=/bmc"]);
    assert_eq!(impacts(&node, &["withhold"]).await["chips"], json!([]));
    let page = node.metrics().await;
    let labels = [("code", "01000017"), ("part", "Memory 9"), ("impact", "withhold")];
    assert!(page.find("npu_agent_host_alarm_start_time_seconds", &labels).is_some());
    assert_eq!(page.node("npu_agent_host_healthy"), Some(0.0));
    assert!(node.get("/").await.1.contains("at Memory 9"));
}

#[tokio::test]
async fn a_host_with_no_bmc_of_huaweis_says_so_once_and_sends_it_nothing_of_huaweis() {
    let mut node = with_bmc();
    node.machine.update(|state| state.bmc.mood = BmcMood::Foreign).unwrap();
    fs::rename(node.host_path("/dev/ipmi0"), node.path("later")).unwrap();
    start(&mut node, &[ON]);
    let says = async |words: &str| {
        node.status_when(words, |status| status["host"]["no_bmc"].to_string().contains(words)).await
    };
    says("no BMC at /dev/ipmi0").await;
    node.unhealthy(&NONE).await;
    fs::rename(node.path("later"), node.host_path("/dev/ipmi0")).unwrap();
    assert_eq!(says("IANA number 32473").await["problems"], json!([]));
    assert_eq!(Vec::from_iter(requests(&node)), ["[06, 01]"]);
    assert_eq!(node.log().matches("BMC").count(), 1, "{}", node.log());
    assert_eq!(node.metrics().await.node("npu_agent_bmc_up"), None);
}

#[tokio::test]
async fn the_bmc_is_left_alone_for_60_polls_after_a_read_and_after_a_failure() {
    let mut node = with_bmc();
    start(&mut node, &[ON]);
    // The time spans a whole pause, and a slow machine can only lengthen it.
    let pause_before_next = async |request: &str| {
        let count = || node.calls().iter().filter(|call| call.contains(request)).count();
        let (started, before) = (Instant::now(), count());
        eventually("two more requests", async || (count() >= before + 2).then_some(())).await;
        started.elapsed()
    };
    let sixty_polls = Duration::from_secs(3);
    assert!(pause_before_next("ipmi [30, 94").await >= sixty_polls);
    node.mock("fail-bmc").await;
    assert!(pause_before_next("ipmi [06, 01]").await >= sixty_polls);
}
