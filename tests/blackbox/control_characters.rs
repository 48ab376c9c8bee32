//! Text from outside cannot steer a terminal or reorder a page.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::api_server::ApiServer;
use crate::node::*;

const TRICKS: [char; 7] = ['\x1b', '\x07', '\r', '\x7f', '\u{9b}', '\u{202e}', '\u{2066}'];

fn tricky(word: &str) -> String {
    format!("{word}{}end", String::from_iter(TRICKS))
}

fn assert_clean(what: &str, shown: &str, word: &str) {
    assert!(shown.contains(word), "{what} lacks {word}: {shown}");
    // JSON's escapes count too, since `jq -r` undoes them.
    assert!(!shown.contains(TRICKS) && !shown.contains("\\u00"), "{what}: {shown:?}");
}

#[tokio::test]
async fn a_note_and_a_pods_name_are_cleaned_everywhere_and_after_a_restart() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    node.kubelet.record(&tricky("trainer"), ASCEND910, vec!["Ascend910-1".into()]);
    node.start(&["--node-name=node"]);
    node.unhealthy(&[]).await;
    node.succeed(&format!("cordon 0 --note={}", tricky("fan"))).await;
    let written = eventually("an Event and the condition", async || {
        let written = Value::from(api.objects().written.clone()).to_string();
        (written.matches("fan").count() >= 2).then_some(written)
    })
    .await;
    assert_clean("the API server", &written, "NPUWithheld");

    node.stop(Signal::SIGTERM).await;
    node.start(&[]);
    node.status_when("the pod", |status| status["chips"][1]["pods"][0].is_object()).await;
    for command in ["status", "status --json", "doctor", "doctor --json"] {
        let word = if command.starts_with("status") { "fan" } else { "Ascend910-0" };
        assert_clean(command, &text(&node.output(command).await.stdout), word);
    }
    assert_clean("the page", &node.get("/").await.1, "fan");
    assert_clean("the metrics", &node.get("/metrics").await.1, "trainer");
    assert_clean("the log", &node.log(), "fan");
}

#[tokio::test]
async fn the_json_log_has_no_escaped_control_characters_either() {
    let node = Node::running(SERVER, &["--log-format=json"]).await;
    node.succeed("cordon 3 --note a\u{1b}[2Jb").await;
    let log =
        eventually("the line", async || Some(node.log()).filter(|log| log.contains("2Jb"))).await;
    assert!(log.contains("a [2Jb") && !log.contains("u001b"), "{log}");
}
