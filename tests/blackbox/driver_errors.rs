//! What the agent says when the library or a tool fails, and what becomes of the tool.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::doctor::doctor;
use crate::node::*;

const TOOL: &str = "/usr/local/Ascend/driver/tools/hccn_tool";

#[tokio::test]
async fn a_tool_that_cannot_start_is_shown_in_its_own_words() {
    const WORDS: &str = "error while loading shared libraries: libssl.so.1.1";
    let mut node = Node::new(SERVER);
    node.install_script(TOOL, &format!("printf '\\n{WORDS}\\033[2J\\nmore\\n' >&2; exit 127"));
    doctor(&node, &[]).await.has("driver-calls", "warn", &["all chips: hccn_tool", WORDS]);
    node.start(&[]);
    node.unhealthy(&[]).await;
    let on_all = |status: &Value| status["problems"].to_string().contains("all chips");
    let problems = node.status_when("the failure", on_all).await["problems"].to_string();
    assert!(problems.contains(WORDS) && !problems.contains("more"), "{problems}");
    assert!(!problems.contains("\\u001b"), "{problems}");
    assert!(node.log().contains(WORDS));
    assert_eq!(node.history(), [NONE]);
}

#[tokio::test]
async fn a_host_without_the_tool_is_named_by_doctor() {
    let node = Node::new(SERVER);
    node.remove_tool();
    doctor(&node, &[]).await.has("driver-calls", "pass", &["hccn_tool: not on this host"]);
}

#[tokio::test]
async fn a_failed_call_is_shown_with_the_first_line_that_the_library_logged_for_it() {
    let mut node = Node::new(SERVER);
    node.mock("fail --call init").await;
    doctor(&node, &[]).await.has("driver", "fail", &["simulated failure below dcmi_init"]);
    node.start(&[]);
    node.not_ready("simulated failure below dcmi_init").await;

    node.mock("mend").await;
    node.mock("fail 3 --call temperature").await;
    node.mock("fail 4 --call voltage").await;
    for (chip, call) in [(3, "temperature"), (4, "voltage")] {
        node.problem(&format!(
            "Ascend910-{chip}: dcmi_get_device_{call}: internal error, or no chip is visible \
             (-8005), logged as [mock.c,lower_layer,1]:simulated failure below dcmi_get_device_{call}"
        ))
        .await;
    }
    node.mock("mend").await;
    node.status_when("the readings", |status| status["problems"][0] == Value::Null).await;
}

#[tokio::test]
async fn firmware_that_answers_the_combined_load_call_with_zeros_still_shows_its_load() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("fail 2 --call multi_utilization --status -8255").await;
    node.mock("add-process 2 4242").await;
    node.metrics_when("the load", |page| page.chip("npu_chip_info_utilization", 2) > Some(10.0))
        .await;
}

fn runs(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn a_probes_tools_end_with_it_after_a_crash_or_a_killed_agent() {
    for kill_agent in [false, true] {
        let mut node = Node::new("atlas-300t-a2");
        let pids = node.path("pids");
        node.install_script(TOOL, &format!("sleep 100 & echo $! >>{}; wait", pids.display()));
        node.start(&[]);
        node.unhealthy(&[]).await;
        let first = async || Some(fs::read_to_string(&pids).ok()?.lines().next()?.to_owned());
        let tool = eventually("the tool", first).await;
        assert!(runs(&tool));
        match kill_agent {
            true => _ = node.stop(Signal::SIGKILL).await,
            false => node.mock("crash").await,
        }
        eventually("the tool's end", async || (!runs(&tool)).then_some(())).await;
    }
}
