use nix::sys::signal::Signal;
use npu_hal_mock::Reset;
use serde_json::Value;

use crate::allocation::allocate;
use crate::node::*;

pub const QUICK: [&str; 2] = ["--hot-reset", "--reset-idle=500ms"];

pub async fn repairing(machine: &str, flags: &[&str]) -> Node {
    let mut node = Node::new(machine);
    node.remove_tool();
    node.start(flags);
    node.unhealthy(&[]).await;
    node.mock("boot-time 400ms").await;
    node
}

pub fn resets(node: &Node) -> Vec<Reset> {
    node.machine.state().unwrap().resets
}

pub async fn outcome(node: &Node, chip: u32, outcome: &str) {
    let labels = [("id", &*chip.to_string()), ("outcome", outcome)];
    let counted = |metrics: &crate::page::Page| {
        metrics
            .find("npu_agent_chip_resets_total", &labels)
            .is_some_and(|series| series.value > 0.0)
    };
    node.metrics_when(outcome, counted).await;
}

pub async fn waits_because(node: &Node, chip: usize, words: &str) {
    node.status_when(words, |status: &Value| {
        status["chips"][chip]["reasons"].to_string().contains(words)
    })
    .await;
}

#[tokio::test]
async fn exactly_the_chips_that_a_reset_hits_are_withheld_for_it() {
    let cases: [(&str, u32, &[u32]); 7] = [
        (SERVER, 3, &[0, 1, 2, 3, 4, 5, 6, 7]),
        ("atlas-800i-a2", 3, &[3]),
        ("atlas-800-9000", 5, &[4, 5, 6, 7]),
        ("atlas-300i-duo", 3, &[2, 3]),
        ("atlas-900-a3", 3, &[2, 3, 10, 11]),
        ("atlas-9000-a3", 3, &[2, 3]),
        ("atlas-850", 1, &[1]),
    ];
    for (machine, chip, group) in cases {
        let node = repairing(machine, &QUICK).await;
        node.mock(&format!("raise {chip} 80E18000")).await;
        outcome(&node, chip, "succeeded").await;
        node.unhealthy(&[]).await;

        assert_eq!(
            resets(&node),
            [Reset { chips: group.to_vec(), out_of_band: false, victims: vec![] }],
            "{machine}"
        );
        let history = node.history();
        assert!(
            history.contains(&group.to_vec())
                && history.concat().iter().all(|chip| group.contains(chip)),
            "{machine}"
        );
        assert!(
            node.metrics().await.node("npu_agent_probe_restarts_total") >= Some(1.0),
            "ids are found afresh"
        );
    }
}

#[tokio::test]
async fn a_long_job_delays_the_reset_and_costs_the_node_nothing_more() {
    let node = repairing(SERVER, &QUICK).await;
    node.admit("job", 1).await;
    node.mock("raise 7 80E18000").await;
    waits_because(&node, 7, "Ascend910-0 is held by pod default/job").await;
    node.polls(30).await;
    assert_eq!(node.history(), [vec![], vec![7]]);
    assert!(node.fail("reset 7").await.contains("its reset group is not idle"));

    node.kubelet.remove("job");
    outcome(&node, 7, "succeeded").await;
}

#[tokio::test]
async fn an_init_container_that_kubelet_does_not_list_is_not_reset() {
    let node = repairing(SERVER, &["--hot-reset", "--reset-idle=1s"]).await;
    allocate(&node, &["Ascend910-2"]).await.unwrap();
    node.mock("raise 7 80E18000").await;
    waits_because(&node, 7, "Ascend910-2 was allocated lately").await;
    node.mock("add-process 2 4242").await;
    waits_because(&node, 7, "Ascend910-2 runs process 4242").await;
    assert_eq!(resets(&node), []);

    node.mock("end-process 2").await;
    outcome(&node, 7, "succeeded").await;
    assert!(resets(&node)[0].victims.is_empty());
}

#[tokio::test]
async fn an_allocate_at_the_same_moment_is_either_refused_or_calls_the_reset_off() {
    // Allocate first, both together, and the fault first.
    for order in [Some(true), None, None, None, Some(false)] {
        let node = repairing(SERVER, &["--hot-reset", "--reset-idle=1s"]).await;
        let sampled = |chip: &Value| chip["readings"]["pids"].is_array();
        let idle = |status: &Value| {
            status["problems"][0].is_null()
                && status["chips"].as_array().unwrap().iter().all(sampled)
        };
        node.status_when("an idle node", idle).await;
        let raise =
            async || node.machine.raise(7, 0x80E1_8000, npu_hal::Severity::Major, true).unwrap();
        let ask = async || allocate(&node, &["Ascend910-2"]).await.is_ok();
        let granted = match order {
            Some(true) => (ask().await, raise().await).0,
            None => tokio::join!(ask(), raise()).0,
            Some(false) => {
                (raise().await, node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await, ask().await).2
            }
        };
        assert!(order.is_none_or(|first| first == granted));
        if granted {
            // The container has not started: for over an idle period, only the grant protects it.
            node.polls(30).await;
            assert_eq!(resets(&node), []);
            node.unhealthy(&[7]).await;
        } else {
            outcome(&node, 7, "succeeded").await;
        }
    }
}

#[tokio::test]
async fn a_draining_group_refuses_allocate_and_returns_when_work_shows_up() {
    let node = repairing(SERVER, &["--hot-reset", "--reset-idle=1h"]).await;
    node.mock("raise 7 80E18000").await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    let refusal = allocate(&node, &["Ascend910-2"]).await.unwrap_err();
    assert_eq!(
        refusal.message(),
        "Ascend910-2 is unfit: to repair Ascend910-7: waiting for its group to stay idle"
    );
    node.mock("add-process 2 4242").await;
    node.unhealthy(&[7]).await;
    outcome(&node, 7, "called_off").await;
}

#[tokio::test]
async fn a_restart_in_mid_reset_offers_no_chip_that_is_still_booting() {
    let mut node = repairing("atlas-800-9000", &QUICK).await;
    node.mock("boot-time 1h").await;
    node.mock("raise 0 80E18000").await;
    eventually("the reset", async || resets(&node).pop()).await;
    node.stop(Signal::SIGKILL).await;
    // The health call now answers, and the boot is not over.
    node.mock("boot-time 24h").await;
    node.start(&QUICK);
    node.reasons(1, &["resetting"]).await;
    node.unhealthy(&[0, 1, 2, 3]).await;
    node.polls(20).await;
    assert_eq!(node.history(), [[0, 1, 2, 3]]);

    node.machine
        .update(|state| state.chips.values_mut().for_each(|chip| chip.booting_until = None))
        .unwrap();
    node.unhealthy(&[]).await;
    assert_eq!(resets(&node).len(), 1);
}

#[tokio::test]
async fn a_reset_that_the_driver_refuses_is_given_up_visibly() {
    let node = repairing(SERVER, &["--hot-reset", "--reset-idle=100ms"]).await;
    node.mock("fail --call reset --status -8002").await;
    node.mock("raise 1 80E18000").await;
    waits_because(
        &node,
        1,
        "gave up after 3 resets; the last reset failed: dcmi_set_device_reset: not permitted",
    )
    .await;
    node.unhealthy(&[1]).await;
}

#[tokio::test]
async fn an_operator_can_reset_without_hot_reset() {
    let node = repairing("atlas-300i-pro", &["--reset-idle=200ms"]).await;
    let accepted =
        async || Some(node.output("reset 5").await).filter(|output| output.status.success());
    let said = text(&eventually("the node to be known idle", accepted).await.stdout);
    assert!(said.starts_with("The reset group of Ascend310P-5 (1 in all) is withheld"), "{said}");
    outcome(&node, 5, "succeeded").await;
    assert_eq!(resets(&node)[0].chips, [5]);
}
