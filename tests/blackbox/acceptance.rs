//! The acceptance test: which chips get one, and what its outcome does to them.

mod ascend_dmi;
mod processes;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::api_server::ApiServer;
use crate::doctor::doctor;
use crate::node::*;

const TEST: &str = "/opt/accept";
const FLAGS: [&str; 2] = ["--acceptance-test=/opt/accept", "--boot-grace=10ms"];
/// A fault that makes work leave, and has no frequency rule.
const FAULT: &str = "80E18000";

/// The script runs in the node's folder, and first adds its chip to the file `tested` there.
fn install_test(node: &Node, script: &str) {
    let folder = node.path("");
    let start = format!("cd {}\necho $NPU_PHYSICAL_ID >>tested", folder.display());
    node.install_script(TEST, &format!("{start}\n{script}"));
}

async fn testing(script: &str, flags: &[&str]) -> Node {
    let mut node = Node::new(SERVER);
    node.remove_tool();
    install_test(&node, script);
    node.start(&[&FLAGS, flags].concat());
    node.unhealthy(&[]).await;
    node
}

fn tested(node: &Node) -> Vec<u32> {
    let chips = fs::read_to_string(node.path("tested")).unwrap_or_default();
    chips.lines().map(|chip| chip.parse().unwrap()).collect()
}

/// Asks until the chip is known to be idle.
async fn request_test(node: &Node, chip: usize) {
    let accepted =
        async || node.output(&format!("test {chip}")).await.status.success().then_some(());
    eventually("the test to be accepted", accepted).await;
}

/// Waits until the chip's last test has these words in its outcome, summary or output.
async fn last_test(node: &Node, chip: usize, words: &str) -> Value {
    let has_words = |status: &Value| status["chips"][chip]["last_test"].to_string().contains(words);
    node.status_when(words, has_words).await["chips"][chip]["last_test"].take()
}

#[tokio::test]
async fn a_recovered_chip_is_withheld_until_its_pod_has_gone_and_it_has_passed() {
    let node = testing("until [ -e go ]; do sleep 0.05; done", &[]).await;
    let chip = node.admit("job", 1).await[0];
    let index = chip as usize;
    node.blip(index, FAULT).await;
    crate::repair::waits_because(&node, index, "waits because it is held by pod default/job").await;
    assert_eq!(node.reasons(index, &["untested"]).await["chips"][index]["must_leave"], false);
    assert!(node.fail(&format!("test {chip}")).await.contains("is held by pod default/job"));
    assert_eq!(tested(&node), NONE);

    node.kubelet.remove("job");
    node.reasons(index, &["testing"]).await;
    node.unhealthy(&[chip]).await;
    assert!(node.succeed("status").await.contains("TESTING"));
    fs::write(node.path("go"), "").unwrap();
    node.unhealthy(&[]).await;

    assert_eq!(tested(&node), [chip]);
    let labels = [("id", &*chip.to_string()), ("outcome", "passed")];
    let page = node.metrics().await;
    assert_eq!(page.find("npu_agent_chip_tests_total", &labels).unwrap().value, 1.0);
}

#[tokio::test]
async fn a_failure_and_its_output_outlast_a_restart_until_a_test_passes() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    install_test(&node, "printf 'core 7 \\033[31mis wrong\\n' >&2; exit 1");
    let flags = [&FLAGS[..], &["--node-name=node"]].concat();
    node.start(&flags);
    request_test(&node, 2).await;
    node.reasons(2, &["test-failed"]).await;
    eventually("an Event", async || {
        let written = &api.objects().written;
        let event = written.iter().find(|event| event["reason"] == "NPUTestFailed")?;
        assert_eq!(event["type"], "Warning");
        Some(())
    })
    .await;

    node.stop(Signal::SIGTERM).await;
    node.start(&flags);
    node.unhealthy(&[2]).await;
    assert_eq!(last_test(&node, 2, "failed").await["output"], json!(["core 7  [31mis wrong"]));
    assert!(node.succeed("status").await.contains("    | core 7  [31mis wrong\n"));

    install_test(&node, "exit 0");
    request_test(&node, 2).await;
    node.unhealthy(&[]).await;
    assert_eq!(tested(&node), [2, 2]);
}

#[tokio::test]
async fn an_inconclusive_test_neither_releases_a_chip_nor_condemns_it() {
    let node = testing("exit 2", &[]).await;
    node.blip(1, FAULT).await;
    last_test(&node, 1, "the program exited with 2").await;
    crate::repair::waits_because(&node, 1, "the last one was inconclusive").await;

    install_test(&node, "kill -SEGV $$");
    request_test(&node, 2).await;
    assert_eq!(last_test(&node, 2, "SIGSEGV").await["outcome"], "inconclusive");
    fs::remove_file(node.host_path(TEST)).unwrap();
    request_test(&node, 3).await;
    assert_eq!(last_test(&node, 3, "/opt/accept does not exist").await["outcome"], "inconclusive");
    node.unhealthy(&[1]).await;

    assert!(node.succeed("release 1").await.contains("without passing the acceptance test"));
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn a_new_card_is_never_offered_before_its_test_and_the_first_ones_need_none() {
    let mut node = testing("exit 1", &[]).await;
    node.stop(Signal::SIGTERM).await;
    node.mock("replace 3").await;
    node.start(&FLAGS);
    node.reasons(3, &["test-failed"]).await;
    node.unhealthy(&[3]).await;
    assert_eq!(node.history(), [[3]]);
    assert_eq!(tested(&node), [3]);
}

#[tokio::test]
async fn every_chip_of_a_reset_group_is_tested_and_one_at_a_time() {
    let script = "mkdir alone || exit 1; sleep 0.05; rmdir alone";
    let node = testing(script, &crate::repair::QUICK).await;
    node.mock("boot-time 400ms").await;
    node.mock(&format!("raise 5 {FAULT}")).await;
    crate::repair::outcome(&node, 5, "succeeded").await;
    node.unhealthy(&[]).await;
    let mut chips = tested(&node);
    chips.sort();
    chips.dedup();
    assert_eq!(chips, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn doctor_and_the_command_say_why_there_can_be_no_test() {
    let node = Node::running(SERVER, &[]).await;
    assert!(node.fail("test 0").await.contains("acceptance-test names no program"));
    assert!(node.fail("run --acceptance-test=accept").await.contains("needs an absolute path"));
    doctor(&node, &FLAGS).await.has("acceptance", "fail", &["the host has no /opt/accept"]);
    install_test(&node, "exit 0");
    doctor(&node, &FLAGS).await.has("acceptance", "pass", &[]);
    fs::set_permissions(node.host_path(TEST), fs::Permissions::from_mode(0o644)).unwrap();
    doctor(&node, &FLAGS).await.has("acceptance", "fail", &["not an executable"]);
    assert_eq!(tested(&node), NONE);
}
