//! A problem in `status` lasts exactly as long as its cause.

use serde_json::json;

use crate::api_server::ApiServer;
use crate::node::*;

async fn problem_ends(node: &Node, words: &str) {
    let over = format!("the end of {words}");
    node.status_when(&over, |status| !status["problems"].to_string().contains(words)).await;
}

fn add_job(api: &ApiServer, name: &str) {
    let pod = json!({
        "metadata": {
            "namespace": name, "name": name, "uid": name, "labels": {"volcano.sh/job-name": name},
        },
        "spec": {"containers": [{"name": "main", "resources": {"limits": {ASCEND910: "1"}}}]},
    });
    api.change_pod("ADDED", name, |object| *object = pod);
}

#[tokio::test]
async fn a_jobs_failure_outlasts_anothers_success_and_ends_with_the_job() {
    const PROBLEM: &str = "watch job ConfigMaps";
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    api.objects().forbidden.push("/namespaces/refused/configmaps");
    std::fs::create_dir_all(node.path("jobs/restore/reset")).unwrap();
    add_job(&api, "refused");
    node.start(&["--node-name=node", "--job-files-root=jobs"]);
    node.problem(PROBLEM).await;

    add_job(&api, "allowed");
    let refusals = api.objects().refused.len();
    eventually("two more attempts", async || {
        (api.objects().refused.len() > refusals + 1).then_some(())
    })
    .await;
    assert!(!node.log().contains("problem over"), "{}", node.log());
    api.change_pod("DELETED", "refused", |_| {});
    problem_ends(&node, PROBLEM).await;
}

#[tokio::test]
async fn a_failed_write_ends_when_its_pod_has_gone() {
    const PROBLEM: &str = "annotate pods";
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    api.objects().forbidden.push("/pods/refused");
    for (chip, name) in ["refused", "welcome"].into_iter().enumerate() {
        let pod = json!({
            "metadata": {"namespace": "default", "name": name, "uid": name},
            "spec": {"containers": [{"name": "main", "resources": {"limits": {ASCEND910: "1"}}}]},
            "status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z", "hostIP": "10.0.0.1"},
        });
        api.change_pod("ADDED", name, |object| *object = pod);
        node.kubelet.record(name, ASCEND910, vec![format!("Ascend910-{chip}")]);
    }
    node.start(&["--node-name=node"]);
    eventually("the other pod's annotations and a retry", async || {
        let objects = api.objects();
        let annotated = objects.pods["welcome"]["metadata"]["annotations"].is_object();
        (annotated && objects.refused.len() > 1).then_some(())
    })
    .await;
    node.problem(PROBLEM).await;
    assert!(!node.log().contains("problem over"), "{}", node.log());
    api.change_pod("DELETED", "refused", |_| {});
    problem_ends(&node, PROBLEM).await;
}
