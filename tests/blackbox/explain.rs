//! `explain`, and the advice that it and `status` give.

use serde_json::Value;

use crate::node::*;
use crate::page::Page;

const A3: &str = "atlas-9000-a3";
const UNCORRECTABLE: &str = "80E01801: HBM: uncorrectable ECC, page still in use\n";

/// Asks with no agent running. Each of `words` must be in the answer.
async fn explains(code: &str, words: &[&str]) {
    let said = Node::new(SERVER).succeed(&format!("explain {code}")).await;
    assert!(words.iter().all(|words| said.contains(words)), "{code}: {said}");
}

/// Waits until the chip's reason of this kind has this remedy, and returns its advice.
async fn advice(node: &Node, chip: usize, kind: &str, remedy: &str) -> String {
    let find = |status: &Value| {
        let mut reasons = status["chips"][chip]["reasons"].as_array()?.iter();
        let reason = reasons.find(|reason| reason["kind"] == kind && reason["remedy"] == remedy)?;
        Some(reason["advice"].as_str()?.to_owned())
    };
    find(&node.status_when(remedy, |status| find(status).is_some()).await).unwrap()
}

#[tokio::test]
async fn the_value_of_the_error_code_metric_is_explained() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 3 80E01801").await;
    let value = |page: &Page| page.chip("npu_chip_info_error_code", 3);
    let page = node.metrics_when("the code", |page| value(page).is_some()).await;
    let shown = value(&page).unwrap().to_string();
    for text in [&shown, "2.162169857e+09", "2,162,169,857"] {
        let said = node.succeed(&format!("explain {text}")).await;
        let start = format!("{text} is decimal for 80E01801.\n{UNCORRECTABLE}");
        assert!(said.starts_with(&start) && said.contains("Now on Ascend910-3."), "{said}");
    }
}

#[tokio::test]
async fn a_number_that_could_mean_two_things_is_settled_by_the_table_or_called_ambiguous() {
    let link_down = Node::new(SERVER).succeed("explain 81078603").await;
    assert!(link_down.starts_with("81078603: RoCE link down\n"), "{link_down}");
    explains("536875010", &["is decimal for 20001002", "UB port down"]).await;
    explains("2162169858", &["is ambiguous", "\n80E01802: no description"]).await;
    explains("12345678", &["is ambiguous", "00BC614E", "\n12345678: no description"]).await;
    explains("2.16e+09", &["may have been rounded"]).await;
    assert!(Node::new(SERVER).fail("explain 2.16Bil").await.contains("not a fault code"));
}

#[tokio::test]
async fn a_rule_that_counts_only_long_faults_says_how_long() {
    explains(
        "81078603",
        &["5 times within 24h, each for over 20s, it is", "To do: check the link's cable"],
    )
    .await;
    explains("80E01801", &["2 times within 24h, it is"]).await;
}

#[tokio::test]
async fn switch_and_bmc_codes_are_explained_without_an_agent() {
    let port_down =
        ["[0x08520003,na,npu,na]: ", "a port is down", "switch-eviction would", "cable"];
    explains("[0x08520003,na,npu,na]", &port_down).await;
    explains("8520003,NA,npu,na", &port_down).await;
    explains("[0x1,2,cpu,na]", &["no description is known", "Level NotHandleFault"]).await;
    explains("all-uplinks", &["every port", "Level SeparateNPU"]).await;
    explains("01000017", &["BMC: memory: uncorrectable", "Level PreSeparateNPU", "To do: read"])
        .await;
    explains("56000005", &["BMC: NPU: unreachable", "stay in service"]).await;
    explains("03000009", &["BMC, about this kind of part: PSU"]).await;
    explains("04000099", &["From the host's BMC", "part: Fan"]).await;
}

#[tokio::test]
async fn an_active_switch_fault_is_explained_with_its_place() {
    let node = Node::running(A3, &["--switch-eviction"]).await;
    node.mock("raise-switch [0x08520003,na,npu,na] --switch 2 --port 5").await;
    advice(&node, 0, "switch", "check-cable").await;
    let said = node.succeed("explain [0x08520003,na,npu,na]").await;
    assert!(
        said.contains("must leave.\nNow at switch 2 port 5.\nTo do: restart the job"),
        "{said}"
    );
}

#[tokio::test]
async fn status_says_what_to_do_about_each_reason() {
    let node = Node::running(SERVER, &[]).await;
    for fault in ["0 80E18000", "1 80E18402", "2 80E0020B", "3 81078603", "4 80A18006"] {
        node.mock(&format!("raise {fault}")).await;
    }
    let reset = advice(&node, 0, "fault", "reset").await;
    advice(&node, 1, "fault", "replace-card").await;
    advice(&node, 2, "fault", "check-cooling").await;
    advice(&node, 3, "network", "check-cable").await;
    advice(&node, 4, "fault", "none").await;
    assert!(reset.contains("`npu-agent reset`"), "{reset}");
    assert!(node.succeed("status").await.contains(&format!("\n    to do: {reset}\n")));
}

#[tokio::test]
async fn nobody_is_asked_for_a_reset_that_the_agent_will_make() {
    let node = Node::running(SERVER, &["--hot-reset", "--reset-idle=1h"]).await;
    assert!(node.succeed("explain 80E18000").await.contains("wait for the agent to reset"));
    node.mock("raise 0 80E18000").await;
    advice(&node, 0, "fault", "wait").await;
    node.succeed("cordon 0").await;
    advice(&node, 0, "fault", "reset").await;
}

#[tokio::test]
async fn the_drivers_words_are_shown_where_the_table_has_only_the_component() {
    let partial = "A6060001: task scheduler: kind of fault not public";
    explains("A6060001", &[partial]).await;
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 0 A6060001 --no-event").await;
    let described =
        |status: &Value| status["chips"][0]["reasons"].to_string().contains("simulated");
    node.status_when("the driver's words", described).await;
    assert!(node.succeed("explain A6060001").await.starts_with("A6060001: simulated fault"));
}
