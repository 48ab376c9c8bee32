//! What an acceptance test's processes get, and that none of them is left behind.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{FLAGS, install_test, last_test, request_test, testing};
use crate::node::*;

/// Starts an orphan in a session of its own, and a child. Both ignore SIGTERM.
const SPAWN: &str = "trap '' TERM
(setsid sleep 120 & echo $! >pids.new)
sleep 120 & echo $! $$ >>pids.new
echo started
mv pids.new pids";

/// Waits until [`SPAWN`] has run, and returns the orphan, the child and the script.
async fn spawned(node: &Node) -> Vec<u32> {
    let pids = eventually("the test", async || fs::read_to_string(node.path("pids")).ok()).await;
    fs::remove_file(node.path("pids")).unwrap();
    pids.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn are_gone(pids: &[u32]) -> bool {
    pids.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists())
}

async fn with_endless_test(flags: &[&str]) -> (Node, Vec<u32>) {
    let node = testing(&format!("{SPAWN}\nwait"), flags).await;
    request_test(&node, 4).await;
    let pids = spawned(&node).await;
    (node, pids)
}

#[tokio::test]
async fn the_program_gets_its_chip_and_nothing_else_of_the_agents() {
    let mut node = Node::new(SERVER);
    let script = "tr '\\0' '\\n' </proc/$$/environ | sort; cat /proc/self/oom_score_adj
grep SigBlk /proc/self/status; [ ! -e /proc/self/fd/9 ]";
    install_test(&node, script);
    // The chart's mock starts the agent with a lock in this descriptor.
    let mut shell = node.wrapped("sh");
    shell.args(["-c", "exec \"$@\" 9</dev/null", "sh", BINARY, "run"]).args(FLAGS);
    node.agent = Some(node.spawn(&mut shell));
    request_test(&node, 4).await;
    let test = last_test(&node, 4, "outcome").await;
    assert_eq!(test["outcome"], "passed");
    let expected = [
        "NPU_DEVICE_ID=Ascend910-4",
        "NPU_LOGICAL_ID=4",
        "NPU_PHYSICAL_ID=4",
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "1000",
        "SigBlk: 0000000000000000",
    ];
    assert_eq!(test["output"], json!(expected));
}

#[tokio::test]
async fn a_program_that_floods_and_leaves_processes_behind_still_ends() {
    let node = testing(&format!("{SPAWN}\nyes | head -n 1000000; echo done"), &[]).await;
    request_test(&node, 4).await;
    let test = last_test(&node, 4, "passed").await;
    assert!(are_gone(&spawned(&node).await));
    let lines = test["output"].as_array().unwrap();
    assert!(lines.len() <= 2048 && lines.ends_with(&[json!("y"), json!("done")]), "{test}");
}

#[tokio::test]
async fn a_time_out_kills_every_process_and_keeps_the_output() {
    let (node, pids) = with_endless_test(&["--acceptance-timeout=3s"]).await;
    let test = last_test(&node, 4, "it reached acceptance-timeout (3s)").await;
    assert!(are_gone(&pids));
    assert_eq!((&test["outcome"], &test["output"]), (&"inconclusive".into(), &json!(["started"])));
}

#[tokio::test]
async fn every_process_dies_with_the_agent_and_the_next_agent_knows_of_the_test() {
    for how in [Signal::SIGKILL, Signal::SIGTERM] {
        let (mut node, pids) = with_endless_test(&[]).await;
        node.stop(how).await;
        eventually("the test to die", async || are_gone(&pids).then_some(())).await;
        node.start(&FLAGS);
        last_test(&node, 4, "the agent stopped during the test").await;
    }
}

#[tokio::test]
async fn the_program_is_killed_even_if_its_keeper_is() {
    let node = testing("echo $$ $PPID >pids.new; mv pids.new pids; exec sleep 120", &[]).await;
    request_test(&node, 4).await;
    let [program, keeper] = spawned(&node).await[..] else { panic!("two PIDs") };
    node.polls(2).await;
    signal(keeper, Signal::SIGKILL);
    assert_eq!(last_test(&node, 4, "keeper ended").await["outcome"], "inconclusive");
    // The host's first process may be slow to collect it, and until then it has an empty command.
    let command = || fs::read(format!("/proc/{program}/cmdline")).unwrap_or_default();
    eventually("the program to die", async || command().is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_pause_and_a_release_each_stop_the_test() {
    let (node, pids) = with_endless_test(&[]).await;
    node.succeed("pause").await;
    assert!(are_gone(&pids), "the driver is not closed while a test has it open");

    node.succeed("resume").await;
    let pids = spawned(&node).await;
    node.unhealthy(&[4]).await;
    node.succeed("release 4").await;
    node.unhealthy(&[]).await;
    assert!(are_gone(&pids));
}

#[tokio::test]
async fn its_own_processes_are_not_stray_and_any_other_stops_it() {
    let (node, pids) = with_endless_test(&["--process-grace=10ms"]).await;
    node.mock(&format!("add-process 4 {}", pids[0])).await;
    node.mock(&format!("add-process 5 {}", pids[0])).await;
    node.reasons(5, &["stray-process"]).await;
    node.polls(12).await;
    node.reasons(4, &["testing"]).await;

    let other = std::process::id();
    node.mock(&format!("add-process 4 {other}")).await;
    last_test(&node, 4, &format!("process {other}, which is not the test's")).await;
    assert!(are_gone(&pids));
}
