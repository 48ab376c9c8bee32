//! A state file that is damaged, deleted, or has values that this build does not know.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{STATE, crash_and_start, no_problems, stored};
use crate::node::*;

const SPARE: &str = "state/state.json.new";

type Damage = fn(&Path);

/// The contents of the files that the agent has set aside under this label.
fn kept(node: &Node, label: &str) -> Vec<Vec<u8>> {
    let files = fs::read_dir(node.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let prefix = format!("state.json.{label}-");
    let labelled = files.filter(|path| path.to_string_lossy().contains(&prefix));
    labelled.map(|path| fs::read(path).unwrap()).collect()
}

fn rewrite(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

/// The JSON stays valid: the cordon's note becomes "gan".
fn flip_a_bit(file: &Path) {
    rewrite(file, |bytes| {
        let note = bytes.windows(5).position(|window| window == b"\"fan\"").unwrap();
        bytes[note + 1] ^= 1;
    });
}

#[tokio::test]
async fn every_confirmed_cordon_survives_a_kill_and_any_damage_to_the_file() {
    // At this interval the spare would not catch up by itself before the kill.
    let flags = ["--poll-interval=4s"];
    let mut node = Node::running(SERVER, &flags).await;
    node.succeed("cordon 0 --note fan").await;
    let damages: [(&str, Damage); 5] = [
        ("it is cut short", |file| rewrite(file, |bytes| bytes.truncate(1000))),
        ("it is empty", |file| rewrite(file, Vec::clear)),
        ("its checksum does not match", flip_a_bit),
        ("the state was missing", |file| fs::remove_file(file).unwrap()),
        ("the state was unreadable", |file| {
            fs::remove_file(file).unwrap();
            fs::create_dir(file).unwrap();
        }),
    ];
    for (chip, (words, damage)) in (1..).zip(damages) {
        node.succeed(&format!("cordon {chip}")).await;
        node.stop(Signal::SIGKILL).await;
        damage(&node.path(STATE));
        node.start(&flags);
        node.unhealthy(&Vec::from_iter(0..=chip)).await;
        assert_eq!(node.history().len(), 1, "{words}");
        let status = node.status().await;
        let problems = status["problems"].to_string();
        assert!(problems.contains(words) && problems.contains("spare copy"), "{problems}");
        assert!(node.log().contains(words));
        assert_eq!(status["chips"][0]["reasons"][0]["meaning"], "fan");
    }
}

#[tokio::test]
async fn the_spare_catches_up_with_a_separation_and_deleting_the_kept_file_ends_the_notice() {
    let mut node = Node::running(SERVER, &[]).await;
    for _ in 0..2 {
        node.blip(3, "80E01801").await;
    }
    node.reasons(3, &["separation"]).await;
    let is_copy = || fs::read(node.path(SPARE)).ok() == fs::read(node.path(STATE)).ok();
    eventually("the spare", async || is_copy().then_some(())).await;
    node.stop(Signal::SIGKILL).await;
    fs::write(node.path(STATE), "{").unwrap();
    node.start(&[]);
    let status = node.reasons(3, &["separation"]).await;
    assert_eq!(kept(&node, "damaged"), [b"{"]);
    assert_eq!(node.metrics().await.node("npu_agent_state_recovered"), Some(0.0));

    let problems = status["problems"].to_string();
    let (_, named) = problems.split_once("is kept as ").unwrap();
    fs::remove_file(named.split_once(", ").unwrap().0).unwrap();
    no_problems(&node).await;
}

#[tokio::test]
async fn the_notice_of_a_missing_file_ends_by_itself() {
    let mut node = Node::running("atlas-300v", &[]).await;
    node.stop(Signal::SIGTERM).await;
    fs::remove_file(node.path(STATE)).unwrap();
    node.start(&["--poll-interval=10ms"]);
    let has_ended = || node.log().contains("problem over topic=LostState");
    eventually("its end", async || has_ended().then_some(())).await;
    assert!(node.log().contains("this notice ends 3s after the start"));
}

#[tokio::test]
async fn the_spare_never_wins_over_an_intact_file_and_two_damaged_files_lose_the_least() {
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 1 --note fan").await;
    let mut backup = stored(&node);
    node.succeed("cordon 2").await;
    node.stop(Signal::SIGTERM).await;
    // As an operator restores a backup, or as the first release writes it.
    backup.as_object_mut().unwrap().remove("checksum");
    fs::write(node.path(STATE), backup.to_string()).unwrap();
    node.start(&[]);
    node.unhealthy(&[1]).await;
    no_problems(&node).await;

    node.stop(Signal::SIGTERM).await;
    flip_a_bit(&node.path(STATE));
    fs::write(node.path(SPARE), "{").unwrap();
    node.start(&[]);
    node.unhealthy(&[1]).await;
    node.problem("what can be read is used and may be wrong").await;
    assert_eq!((kept(&node, "damaged").len(), kept(&node, "previous").len()), (1, 1));

    node.stop(Signal::SIGTERM).await;
    for file in [STATE, SPARE] {
        fs::remove_file(node.path(file)).unwrap();
    }
    node.start(&[]);
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn what_is_deleted_under_a_running_agent_comes_back_with_the_lock_and_the_socket() {
    let mut node = Node::new(SERVER);
    let socket = "--admin-socket=state/admin.sock";
    node.start(&[socket]);
    node.unhealthy(&[]).await;
    node.succeed(&format!("cordon 1 --note fan {socket}")).await;
    let both_are_whole = async || {
        let has_cordon =
            |file| fs::read_to_string(node.path(file)).is_ok_and(|text| text.contains("fan"));
        eventually("both files", async || (has_cordon(STATE) && has_cordon(SPARE)).then_some(()))
            .await;
    };
    for file in [STATE, SPARE] {
        fs::remove_file(node.path(file)).unwrap();
        both_are_whole().await;
        fs::write(node.path(file), "").unwrap();
        both_are_whole().await;
    }
    // The agent may put a file back while the directory is being emptied.
    eventually("its removal", async || fs::remove_dir_all(node.path("state")).ok()).await;
    both_are_whole().await;
    assert!(node.log().contains("the state directory was deleted"));
    let refusal = node.fail("cleanup --kubelet=false --cdi-dir=cdi --job-files-root=user").await;
    assert!(refusal.contains(&format!("PID {}", node.pid())), "{refusal}");
    eventually("the socket", async || node.path("state/admin.sock").exists().then_some(())).await;
    node.succeed(&format!("cordon 2 {socket}")).await;
    crash_and_start(&mut node).await;
    node.unhealthy(&[1, 2]).await;
}

#[tokio::test]
async fn a_drop_ins_state_moves_with_its_spare() {
    let mut node = Node::running(SERVER, &["--state-dir=old"]).await;
    node.succeed("cordon 1").await;
    node.stop(Signal::SIGTERM).await;
    let drop_in = node.path("plugins/npu-agent");
    fs::rename(node.path("old"), &drop_in).unwrap();
    fs::write(drop_in.join("state.json"), "{").unwrap();
    node.start(&[]);
    node.unhealthy(&[1]).await;
    node.problem("spare copy").await;
    assert!(!drop_in.join("state.json.new").exists());
}

#[tokio::test]
async fn cleanup_finds_the_vnpus_of_a_damaged_state_in_its_spare() {
    let node = Node::new(SERVER);
    let vnpu = json!({"chip": "Ascend910-0", "number": 100, "template": "vir02", "making": false});
    let written = json!({"boot_id": "", "uptime_ms": 0, "unix_ms": 0});
    let spare = json!({"version": 1, "written": written, "memory": {"books": {"made": [vnpu]}}});
    fs::create_dir(node.path("state")).unwrap();
    fs::write(node.path(STATE), "{").unwrap();
    fs::write(node.path(SPARE), spare.to_string()).unwrap();
    let refusal = node.fail("cleanup --kubelet=false --cdi-dir=cdi --job-files-root=user").await;
    assert!(refusal.contains("may still exist: 100 on Ascend910-0"), "{refusal}");
}

#[tokio::test]
async fn an_unknown_value_costs_only_itself_and_never_a_cordon_or_separation() {
    let mut node = Node::running(SERVER, &[]).await;
    for chip in 0..3 {
        node.succeed(&format!("cordon {chip} --note fan")).await;
    }
    node.stop(Signal::SIGTERM).await;
    let mut state = stored(&node);
    state.as_object_mut().unwrap().remove("checksum");
    let since = json!({"at": state["moment"], "unix_ms": state["written"]["unix_ms"]});
    let separation = json!({"since": since, "last_reached": "lately"});
    for (place, value) in [
        ("/0/doubts/boot", json!("hibernating")),
        ("/1/record/cordon/since", json!("Monday")),
        ("/2/record/cordon/note", json!(["fan"])),
        ("/3/record/offences/separated", json!({"80E01801": separation})),
        ("/4/record/holds/adopted", json!({"80E01801": ["Quarantine", since]})),
        ("/5/record/escalations/frequent", json!({"HBM": {"since": since}})),
        ("/6/device/id", json!(6)),
    ] {
        *state["memory"]["chips"].pointer_mut(place).unwrap() = value;
    }
    fs::write(node.path(STATE), state.to_string()).unwrap();
    node.start(&[]);
    node.unhealthy(&[0, 1, 2, 3, 4, 5]).await;
    let status = node.status().await;
    let meaning = |chip: usize| -> &Value { &status["chips"][chip]["reasons"][0]["meaning"] };
    assert_eq!([meaning(0), meaning(1)], ["fan", "fan"]);
    let places = "dropped: doubts.boot of Ascend910-0, record.cordon.since of Ascend910-1, \
        record.cordon.note of Ascend910-2, record.offences.separated.80E01801.last_reached of \
        Ascend910-3, record.holds.adopted.80E01801.0 of Ascend910-4, \
        record.escalations.frequent.HBM of Ascend910-5, memory.chips.6.device.id;";
    assert!(status["problems"].to_string().contains(places), "{}", status["problems"]);
    assert_eq!(kept(&node, "original"), [state.to_string().into_bytes()]);

    crash_and_start(&mut node).await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5]).await;
    no_problems(&node).await;
}
