//! `helm rollback` to the first release, and the upgrade after it.

use nix::sys::signal::Signal;

use super::{no_problems, stored};
use crate::node::*;

/// The path of a binary that was built from commit c195f74.
const RELEASED_BUILD: &str = "RELEASED_NPU_AGENT";

async fn separate(node: &Node, chip: usize) {
    for _ in 0..2 {
        node.blip(chip, "80E01801").await;
    }
    node.reasons(chip, &["separation"]).await;
}

#[tokio::test]
#[ignore = "needs the released build, which .ci/full makes"]
async fn cordons_and_separations_survive_a_rollback_and_the_next_upgrade() {
    let released = std::env::var(RELEASED_BUILD).expect(RELEASED_BUILD);
    let mut node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 1 --note fan").await;
    node.succeed("cordon 2").await;
    separate(&node, 3).await;
    separate(&node, 4).await;
    node.stop(Signal::SIGTERM).await;
    assert!(stored(&node)["checksum"].is_string());

    node.agent = Some(node.spawn(node.wrapped(&released).arg("run")));
    node.unhealthy(&[1, 2, 3, 4]).await;
    assert_eq!(node.history().len(), 1);
    let status = node.reasons(3, &["separation"]).await;
    no_problems(&node).await;
    assert_eq!(status["chips"][1]["reasons"][0]["meaning"], "fan");
    for command in ["uncordon 2", "release 4", "cordon 5"] {
        node.succeed(command).await;
    }
    separate(&node, 6).await;
    node.stop(Signal::SIGTERM).await;
    assert!(stored(&node)["checksum"].is_null(), "{released} is not the released build");

    node.start(&[]);
    node.unhealthy(&[1, 3, 5, 6]).await;
    assert_eq!(node.history().len(), 1);
    node.reasons(6, &["separation"]).await;
    no_problems(&node).await;
}
