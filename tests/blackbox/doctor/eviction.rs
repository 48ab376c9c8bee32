//! The checks of the eviction slots and of the admission policy. A cluster test has a real policy.

use serde_json::json;

use super::{Report, doctor};
use crate::api_server::{ApiServer, Flaws};
use crate::node::*;

async fn with(node: &Node, flag: &str) -> Report {
    doctor(node, &["--node-name=node", "--driver-library=/dev/null", flag]).await
}

#[tokio::test]
async fn missing_slots_and_rights_without_a_policy_are_reported() {
    let node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    api.add_replica("web", |_| {});
    let add_slot = |number: u32| {
        let name = format!("npu-agent-eviction-{number}");
        api.objects().leases.insert(name.clone(), json!({"metadata": {"name": name}}));
    };
    (with(&node, "--evict-pods=false").await).has("eviction-slots", "skipped", &[]).has(
        "admission",
        "skipped",
        &[],
    );
    (with(&node, "--evict-pods").await)
        .has("eviction-slots", "fail", &["3 of the 3", "kube-system/npu-agent-eviction-0"])
        .has("admission", "warn", &["evict any pod", "status of any pod", "admissionPolicy"]);
    add_slot(0);
    with(&node, "--reset-when-busy=hold").await.has("eviction-slots", "warn", &["2 of the 3"]);
    add_slot(1);
    add_slot(2);
    with(&node, "--evict-pods=dry-run").await.has("eviction-slots", "pass", &["0 of the 3"]);

    let objects = api.objects();
    assert!(objects.evicted.is_empty());
    let is_write = |request: &&String| request.contains("/pods/");
    let writes: Vec<_> = objects.requests.iter().filter(is_write).collect();
    assert!(
        writes.len() == 4 && writes.iter().all(|path| path.contains("dryRun=All")),
        "{writes:?}"
    );
}

#[tokio::test]
async fn a_hold_needs_the_slots_and_no_right_to_evict() {
    let node = Node::new(SERVER);
    let denied = &[("update", "leases"), ("create", "pods")];
    ApiServer::flawed(&node, Flaws { denied, ..Flaws::default() }).await;
    with(&node, "--evict-pods").await.has(
        "rbac",
        "fail",
        &["create pods/eviction", "update leases"],
    );
    let report = with(&node, "--reset-when-busy=hold").await;
    report.has("rbac", "fail", &["update leases"]);
    assert!(!report.0.to_string().contains("pods/eviction"));
}
