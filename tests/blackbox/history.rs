//! What the agent remembers of each chip, and how near it says a chip is to separation.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use npu_hal::{Assertion, Severity};
use serde_json::Value;

use crate::node::*;

const TWO_STRIKES: &str = "80E01801";

/// Waits until the chip's history has these words, and returns all of it.
pub async fn history_says(node: &Node, chip: &str, words: &str) -> String {
    eventually(&format!("{words:?} in the history of {chip}"), async || {
        let shown = text(&node.output(&format!("history {chip}")).await.stdout);
        shown.contains(words).then_some(shown)
    })
    .await
}

async fn history(node: &Node, chip: &str) -> Value {
    let report: Value =
        serde_json::from_str(&node.succeed(&format!("history {chip} --json")).await).unwrap();
    report["chips"][0].clone()
}

fn named<'a>(history: &'a Value, name: &str) -> Vec<&'a Value> {
    let entries = history["entries"].as_array().unwrap().iter();
    entries.filter(|entry| entry["name"] == name || entry["kind"] == name).collect()
}

/// Waits until a history file has these words.
async fn file_with(node: &Node, words: &str) -> PathBuf {
    eventually(&format!("{words:?} on disk"), async || {
        let mut files =
            fs::read_dir(node.path("state/history")).ok()?.flatten().map(|it| it.path());
        files.find(|path| fs::read_to_string(path).is_ok_and(|text| text.contains(words)))
    })
    .await
}

async fn restart(node: &mut Node, how: Signal, unhealthy: &[u32]) {
    node.stop(how).await;
    node.start(&[]);
    node.unhealthy(unhealthy).await;
}

#[tokio::test]
async fn after_a_reboot_a_fault_still_has_its_pod_its_readings_and_its_count() {
    let mut node = Node::running(SERVER, &[]).await;
    let index = node.admit("job", 1).await[0] as usize;
    let chip = index.to_string();
    history_says(&node, &chip, "default/job; ongoing").await;
    node.status_when("readings", |status| {
        status["chips"][index]["readings"]["celsius"].is_number()
    })
    .await;
    node.blip(index, TWO_STRIKES).await;
    node.stop(Signal::SIGTERM).await;
    node.kubelet.remove("job");
    node.mock("boot-time 0s").await;
    node.mock("reboot").await;
    node.start(&[]);

    let shown = history_says(&node, &chip, "default/job; for at most").await;
    let line = shown.lines().find(|line| line.contains("fault 80E01801")).unwrap();
    assert!(line.contains("HBM") && line.contains("pod default/job; for "), "{shown}");
    let history = history(&node, &chip).await;
    let [fault] = named(&history, "fault")[..] else { panic!("{history}") };
    let last = fault["readings"].as_array().unwrap().last().unwrap();
    assert!(last["celsius"].is_number() && last["megahertz"].is_number(), "{last}");
    assert_eq!(named(&history, "driver").len(), 1);
    assert!(!node.succeed(&format!("history {chip} --since 0s")).await.contains(TWO_STRIKES));

    let near = "1 of 2 in 24 h: one more 80E01801 separates it for good";
    assert_eq!(node.status().await["chips"][index]["fault_counts"][0]["text"], near);
    let status = node.succeed("status").await;
    assert!(status.contains(&format!("Ascend910-{chip}: {near}\n")), "{status}");
    assert!(node.fail("history 99").await.contains("no history of a chip \"99\""));
}

#[tokio::test]
async fn a_separation_is_one_entry_through_a_crash_a_move_and_the_cards_removal() {
    let mut node = Node::running(SERVER, &[]).await;
    node.blip(2, TWO_STRIKES).await;
    node.blip(2, TWO_STRIKES).await;
    file_with(&node, r#""name":"separation""#).await;
    node.status().await;
    restart(&mut node, Signal::SIGKILL, &[2]).await;
    node.mock("swap 2 3").await;
    restart(&mut node, Signal::SIGTERM, &[3]).await;
    history_says(&node, "3", "moved from Ascend910-2 to Ascend910-3").await;
    let moved = history(&node, "3").await;
    assert_eq!(
        (named(&moved, "separation").len(), named(&moved, "fault").len()),
        (1, 2),
        "{moved}"
    );
    assert_eq!(named(&moved, "separation")[0]["ongoing"], true);
    assert!(!node.succeed("history 2").await.contains(TWO_STRIKES));

    node.mock("replace 3").await;
    restart(&mut node, Signal::SIGTERM, &[]).await;
    let die_id = moved["chip"]["die_id"].as_str().unwrap();
    let shown = history_says(&node, die_id, "no longer in the node").await;
    assert!(shown.starts_with("Formerly Ascend910-3") && !shown.contains("ongoing"), "{shown}");
    let successor = node.succeed("history 3").await;
    assert!(successor.contains(&format!("see `history {die_id}`")), "{successor}");
    assert!(!successor.contains(TWO_STRIKES));
    assert!(node.succeed("history").await.contains("Formerly Ascend910-3"));
}

#[tokio::test]
async fn commands_resets_and_tests_are_recorded_in_printable_text() {
    let mut node = Node::new(SERVER);
    node.remove_tool();
    node.install_script("/opt/accept", "true");
    node.mock("boot-time 0s").await;
    node.start(&["--acceptance-test=/opt/accept", "--reset-idle=100ms", "--boot-grace=10ms"]);
    node.unhealthy(&[]).await;
    node.succeed("cordon 1 --note fan\x1b[2J").await;
    node.succeed("uncordon 1").await;
    eventually("a reset", async || node.output("reset 1").await.status.success().then_some(()))
        .await;
    let shown = history_says(&node, "1", "passed after").await;
    for words in ["fan [2J", "uncordoned", "asked for a reset", "was issued", "reset succeeded"] {
        assert!(shown.contains(words), "{words}: {shown}");
    }
}

#[tokio::test]
async fn a_code_that_flaps_between_two_polls_is_counted() {
    let node = Node::running(SERVER, &["--poll-interval=1s", "--recovery-delay=1m"]).await;
    // Once this has been seen, the probe is receiving events.
    node.mock("raise 2 80818200").await;
    node.reasons(2, &["fault"]).await;
    for assertion in [Assertion::Raised, Assertion::Recovered].repeat(100) {
        node.machine.emit(3, 0x8081_8200, Severity::Minor, assertion).unwrap();
    }
    history_says(&node, "3", "100 times").await;
}

#[tokio::test]
async fn a_storm_of_codes_takes_few_entries_and_little_space() {
    let node = Node::running(SERVER, &[]).await;
    node.blip(3, TWO_STRIKES).await;
    for code in 0x7000_0000..0x7000_0100 {
        for assertion in [Assertion::Raised, Assertion::Recovered] {
            node.machine.emit(3, code, Severity::Minor, assertion).unwrap();
        }
    }
    let shown = history_says(&node, "3", "too many to list").await;
    assert!(shown.lines().count() < 50 && shown.contains(TWO_STRIKES), "{shown}");
    assert!(file_with(&node, TWO_STRIKES).await.metadata().unwrap().len() < 64 << 10);
}

#[tokio::test]
async fn a_history_that_cannot_be_written_or_is_torn_shows_in_status_and_holds_up_nothing() {
    let mut node = Node::new(SERVER);
    fs::create_dir(node.path("state")).unwrap();
    fs::write(node.path("state/history"), "").unwrap();
    node.start(&[]);
    node.problem("history is not being stored").await;
    node.blip(1, TWO_STRIKES).await;
    node.succeed("cordon 1 --note fan").await;
    history_says(&node, "1", "fan").await;

    fs::remove_file(node.path("state/history")).unwrap();
    let file = file_with(&node, "fan").await;
    node.status_when("no problem", |status| !status["problems"].to_string().contains("history"))
        .await;
    node.stop(Signal::SIGTERM).await;
    fs::write(&file, fs::read_to_string(&file).unwrap() + r#"{"crc":"0"#).unwrap();
    node.start(&[]);
    node.problem("the history was damaged").await;
    let shown = history_says(&node, "1", "Lines lost to damage: 1").await;
    assert!(shown.contains(TWO_STRIKES) && shown.contains("fan; ongoing"), "{shown}");
}

#[tokio::test]
async fn a_drop_ins_history_joins_the_agents_and_cleanup_removes_it() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 1 --note earlier").await;
    node.stop(Signal::SIGTERM).await;
    node.start(&["--state-dir=old"]);
    node.unhealthy(&[]).await;
    node.succeed("cordon 1 --note later").await;
    node.stop(Signal::SIGTERM).await;
    fs::rename(node.path("old"), node.path("plugins/npu-agent")).unwrap();
    node.start(&[]);
    let shown = history_says(&node, "1", "earlier; for at most").await;
    assert!(shown.contains("later; ongoing"), "{shown}");
    assert!(!node.path("plugins/npu-agent/history").exists());

    node.stop(Signal::SIGTERM).await;
    node.succeed("cleanup --kubelet=false --cdi-dir=cdi --job-files-root=user").await;
    assert!(!node.path("state").exists());
}
