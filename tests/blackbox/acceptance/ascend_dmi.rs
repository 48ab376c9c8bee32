//! `deploy/ascend-dmi-test`, against a simulated `ascend-dmi`. Its reports are made up from the
//! manual's description, since no real one has been seen.

use std::fs;

use tokio::process::Command;

use super::{TEST, last_test, testing};
use crate::node::*;

const WRAPPER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/ascend-dmi-test");
const SUMMARY: &str = "Summary:\n    Arch: aarch64\n    Mode: EP\n\n";

/// Like the real one, it is found only through the ToolBox's `set_env.sh`.
fn install(node: &Node) {
    let toolbox = node.host_path("/ascend/toolbox");
    let simulated =
        format!("cd {}\necho \"$@\" >arguments\ncat report\n. ./end", toolbox.display());
    node.install_script("/ascend/toolbox/bin/ascend-dmi", &simulated);
    let set_path = "export PATH=${BASH_SOURCE[0]%/*}/bin:$PATH";
    fs::write(toolbox.join("set_env.sh"), set_path).unwrap();
}

fn will_say(node: &Node, report: &str, end: &str) {
    fs::write(node.host_path("/ascend/toolbox/report"), format!("{SUMMARY}{report}")).unwrap();
    fs::write(node.host_path("/ascend/toolbox/end"), end).unwrap();
}

fn hardware(items: &[(&str, &str)]) -> String {
    let items = items.iter().map(|(name, verdict)| format!("    {name}:\n        {verdict}\n"));
    format!("Hardware:\n{}", items.collect::<String>())
}

fn arguments(node: &Node) -> Option<String> {
    fs::read_to_string(node.host_path("/ascend/toolbox/arguments")).ok()
}

async fn wrapper(node: &Node, logical_id: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(WRAPPER);
    command.args(arguments).env("ASCEND_ROOT", node.host_path("/ascend"));
    let output = command.env("NPU_LOGICAL_ID", logical_id).output().await.unwrap();
    (output.status.code(), text(&output.stdout) + &text(&output.stderr))
}

#[tokio::test]
async fn the_verdicts_decide_and_the_exit_status_does_not() {
    let node = Node::bare(machine_file(SERVER));
    install(&node);
    let aicore = |verdict| hardware(&[("aicore", verdict)]);
    let beside_a_pass = |verdict| hardware(&[("driver", "HEALTH"), ("hbm", verdict)]);
    let cases = [
        (aicore("PASS"), "exit 0", 0),
        (aicore("PASS"), "exit 1", 0),
        (aicore("PASS").replace('\n', " \r\n"), "exit 0", 0),
        (aicore("PASS").trim_end().to_owned(), "exit 0", 0),
        (beside_a_pass("GENERAL_WARN\n        *** 20 pages are isolated"), "exit 0", 0),
        (aicore("EMERGENCY_WARN"), "exit 0", 1),
        (beside_a_pass("EMERGENCY_WARN").replace('\n', "\r\n"), "exit 0", 1),
        (hardware(&[("hbm", "EMERGENCY_WARN"), ("aiflops", "FAIL"), ("a", "PASS")]), "exit 9", 1),
        (aicore("PASS\n        PASS\n        EMERGENCY_WARN"), "exit 0", 1),
        (aicore("GENERAL_WARN"), "exit 0", 2),
        (beside_a_pass("IMPORTANT_WARN"), "exit 0", 2),
        (beside_a_pass("FAIL"), "exit 1", 2),
        (beside_a_pass("SKIP"), "exit 0", 2),
        (beside_a_pass("PASSABLE"), "exit 0", 2),
        (beside_a_pass(""), "exit 0", 2),
        (aicore("PASS") + "    hbm: EMERGENCY_WARN\n", "exit 0", 2),
        (aicore("PASS") + "Software:\n    cann:\n        FAIL\n", "exit 0", 2),
        ("Software:\n    cann:\n        PASS\n".to_owned(), "exit 0", 2),
        (aicore("PASS"), "kill -KILL $$", 2),
        (String::new(), "exit 0", 2),
        ("Failed to load libascendcl.so\n".to_owned(), "exit 1", 2),
    ];
    for (report, end, expected) in cases {
        will_say(&node, &report, end);
        let (status, output) = wrapper(&node, "3", &[]).await;
        assert_eq!(status, Some(expected), "{end} after:\n{output}");
    }
}

#[tokio::test]
async fn only_the_named_chip_is_diagnosed() {
    let node = Node::bare(machine_file(SERVER));
    install(&node);
    will_say(&node, &hardware(&[("hbm", "PASS")]), "exit 0");
    for id in ["", "1,2", "-1"] {
        assert_eq!(wrapper(&node, id, &[]).await.0, Some(2));
        assert_eq!(arguments(&node), None);
    }
    wrapper(&node, "3", &[]).await;
    assert_eq!(arguments(&node).unwrap(), "-dg -i aicore -sc 3 -d 3 -q\n");
    wrapper(&node, "0", &["-i", "hbm"]).await;
    assert_eq!(arguments(&node).unwrap(), "-dg -i hbm -d 0 -q\n");
}

#[tokio::test]
async fn the_agent_has_a_chip_diagnosed_under_its_current_logical_id() {
    let node = testing("exit 0", &[]).await;
    install(&node);
    will_say(&node, &hardware(&[("aicore", "EMERGENCY_WARN")]), "exit 0");
    let root = node.host_path("/ascend");
    node.install_script(TEST, &format!("ASCEND_ROOT={} exec {WRAPPER}", root.display()));
    node.mock("rotate-ids 2").await;
    node.mock("raise 6 80E18000").await;
    node.status_when("the new ids", |status| status["chips"][6]["logical_id"] == 0).await;
    node.mock("clear 6").await;

    let test = last_test(&node, 6, "failed").await;
    assert!(test["output"].to_string().ends_with("the chip should be replaced\"]"), "{test}");
    assert_eq!(arguments(&node).unwrap(), "-dg -i aicore -sc 3 -d 0 -q\n");
}
