//! The files that mirror a job's ConfigMaps.

use std::fs;

use serde_json::json;

use crate::api_server::ApiServer;
use crate::node::*;

#[tokio::test]
async fn a_pod_without_chips_gets_its_jobs_files_and_a_failed_write_is_repeated() {
    let mut node = Node::new(SERVER);
    let api = ApiServer::serve(&node).await;
    let metadata = json!({"name": "reset-config-train", "labels": {"reset": "true"}});
    let map = json!({"metadata": metadata, "data": {"reset.json": "{}"}});
    api.objects().config_maps.insert("reset-config-train".into(), map);
    api.change_pod("ADDED", "master", |pod| {
        let labels = json!({"training.kubeflow.org/job-name": "train"});
        pod["metadata"] = json!({"namespace": "team", "name": "master", "labels": labels});
        pod["spec"] = json!({"containers": [{"name": "main"}]});
    });
    let directory = node.path("jobs/restore/reset/team.reset-config-train");
    let file = directory.join("reset.json");
    fs::create_dir_all(&file).unwrap();
    node.start(&["--node-name=node", "--job-files-root=jobs"]);
    node.problem("cannot write the job files in team.reset-config-train").await;

    fs::remove_dir(&file).unwrap();
    assert_eq!(eventually("the file", async || fs::read_to_string(&file).ok()).await, "{}");
    node.status_when("no problem", |status| status["problems"] == json!([])).await;
    api.change_pod("DELETED", "master", |_| {});
    eventually("the files to go", async || (!directory.exists()).then_some(())).await;
}
