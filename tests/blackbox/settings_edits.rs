//! What a running agent, its next start and its commands make of edited or unreadable files.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use serde_json::json;

use crate::node::*;

const CONFIG: [&str; 1] = ["--config=settings.yaml"];
const GOOD_POLICY: &str = "policy:\n  levels:\n    80E01801: PreSeparateNPU\n";

fn write_settings(node: &Node, text: &str) {
    fs::write(node.path("settings.yaml"), text).unwrap();
}

async fn running_with(settings: &str) -> Node {
    let mut node = Node::new(SERVER);
    write_settings(&node, settings);
    node.start(&CONFIG);
    node.unhealthy(&[]).await;
    node
}

async fn restart(node: &mut Node) {
    assert!(node.stop(Signal::SIGTERM).await.success());
    node.start(&CONFIG);
    node.unhealthy(&[]).await;
}

async fn no_problem(node: &Node) {
    node.status_when("no problem", |status| status["problems"] == json!([])).await;
}

async fn assert_level(node: &Node, level: &str) {
    let explanation = node.succeed("explain 80E01801").await;
    assert!(explanation.contains(&format!("Level {level}")), "{explanation}");
}

/// Opening a FIFO that has no writer blocks, as opening a file on a dead mount does.
fn make_stuck(path: &Path) {
    let fifo = path.with_extension("fifo");
    mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    fs::hard_link(&fifo, path.with_extension("new")).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

fn replace_stuck(path: &Path, text: &str) {
    fs::write(path.with_extension("new"), text).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
    fs::File::options().read(true).write(true).open(path.with_extension("fifo")).unwrap();
}

#[tokio::test]
async fn a_start_with_a_bad_policy_section_uses_the_last_good_one_or_none() {
    let misspelt = GOOD_POLICY.replace("PreSeparate", "PreSeperate");
    let mut node = running_with(&misspelt).await;
    node.problem("is refused, and the policy stays as it is without that file: line 3").await;
    assert_level(&node, "RestartBusiness").await;

    write_settings(&node, GOOD_POLICY);
    no_problem(&node).await;
    let with_tab = GOOD_POLICY.replace("    ", "\t");
    for (bad, words) in [(misspelt, "did you mean PreSeparateNPU?"), (with_tab, "no tab")] {
        write_settings(&node, &format!("{bad}driver-mounts: false\n"));
        restart(&mut node).await;
        node.problem(words).await;
        assert_eq!(node.status().await["problems"].as_array().unwrap().len(), 1);
        assert_eq!(node.metrics().await.node("npu_agent_policy_valid"), Some(0.0));
        assert_level(&node, "PreSeparateNPU").await;
    }
    let (_, response) = node.kubelet.admit("job", ASCEND910, 1).await.unwrap();
    assert!(response.mounts.is_empty(), "the settings after the bad section apply");

    write_settings(&node, "");
    restart(&mut node).await;
    assert_level(&node, "RestartBusiness").await;
}

#[tokio::test]
async fn an_edit_that_needs_a_restart_or_would_stop_one_shows_until_it_is_undone() {
    let settings = format!("node-labels: a=1.10,b=\nmetric-groups: hccs=off\n{GOOD_POLICY}");
    let node = running_with(&settings).await;
    // The same settings in other words, one default, and one that a variable overrides.
    let equivalent = format!(
        "node-labels: {{a: 1.10, b: }}\nmetric-groups: {{HCCS: false}}\ninject: auto\n\
         poll-interval: 2s\n{GOOD_POLICY}"
    );
    for (edit, words) in [
        (
            format!("{equivalent}hot-reset: on\nlog-level: debug"),
            "a restart: hot-reset, log-level\"",
        ),
        (GOOD_POLICY.to_owned(), "a restart: node-labels, metric-groups\""),
        (format!("{settings}volcano: true"), "would stop the agent's next start: volcano needs"),
        (settings.replace("policy", "polcy"), "next start: line 3: polcy: unknown key"),
    ] {
        write_settings(&node, &edit);
        node.problem(words).await;
        assert_level(&node, "PreSeparateNPU").await;
        write_settings(&node, &equivalent);
        no_problem(&node).await;
    }

    let metrics_file = node.path("metricConfiguration.json");
    fs::write(&metrics_file, "[").unwrap();
    node.problem("is ignored").await;
    fs::remove_file(metrics_file).unwrap();
    no_problem(&node).await;
}

#[tokio::test]
async fn commands_find_the_socket_however_broken_the_rest_of_the_file_is() {
    let node = Node::running(SERVER, &[]).await;
    // A command that misses the setting then tries this, and not the machine's default socket.
    fs::create_dir_all(node.path("plugins/npu-agent")).unwrap();
    fs::write(node.path("plugins/npu-agent/admin.sock"), "").unwrap();
    let socket = format!("admin-socket: {}\n", node.path("admin.sock").display());
    for (before, after, warning) in [
        ("", "answer-timeout: 1s", ""),
        ("", "policy: {levels: {80E01801: PreSeperateNPU}}", ""),
        ("volcnao: true\n", "", "did you mean volcano?"),
        ("taint: 'a\n", "\tdra: [", "a closing quote is missing"),
        ("pci: [\n", "---\n}", "admin.sock in spite of the settings in settings.yaml: line"),
    ] {
        write_settings(&node, &format!("{before}{socket}#\n{after}"));
        let mut status = node.command(&["status", CONFIG[0]]);
        let output = status.env_remove("NPU_AGENT_ADMIN_SOCKET").output().await.unwrap();
        assert!(text(&output.stdout).contains("8 of 8"), "{before}{after}: {output:?}");
        assert!(text(&output.stderr).contains(warning), "{output:?}");
    }
}

#[tokio::test]
async fn a_stuck_policy_file_freezes_neither_allocate_nor_the_stop_nor_the_start() {
    let mut node = running_with("").await;
    let levels = node.path("faultCode.json");
    fs::write(&levels, r#"{"SeparateNPUCodes": ["80E01801"], "Note": 1}"#).unwrap();
    node.problem("Note: unknown key").await;

    make_stuck(&levels);
    let stuck =
        "faultCode.json is refused, and the last good policy stays: the file system has not";
    node.problem(stuck).await;
    assert_eq!(node.admit("job", 1).await.len(), 1);
    restart(&mut node).await;
    node.problem(stuck).await;
    assert_level(&node, "SeparateNPU").await;

    replace_stuck(&levels, r#"{"RestartNPUCodes": ["80E01801"]}"#);
    no_problem(&node).await;
    assert_level(&node, "RestartNPU").await;
}

#[tokio::test]
async fn a_stuck_settings_file_is_reported_and_ends_a_start_with_its_cause() {
    let node = running_with(GOOD_POLICY).await;
    make_stuck(&node.path("settings.yaml"));
    let error = node.fail("run --config=settings.yaml").await;
    assert!(error.contains("settings.yaml: the file system has not answered"), "{error}");
    node.problem("would stop the agent's next start").await;
    assert_level(&node, "PreSeparateNPU").await;
}
