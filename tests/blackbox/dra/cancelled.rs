//! A prepare call that kubelet gives up on.

use super::*;

fn leases(status: &Value) -> Vec<&str> {
    let chips = status["chips"].as_array().unwrap().iter();
    let all = chips.filter_map(|chip| chip["leases"].as_array()).flatten();
    all.map(|lease| lease["uid"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_cancelled_prepare_ends_its_new_leases_and_not_that_of_a_running_pod() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.start(&["--dynamic-vnpu", "--answer-timeout=1m"]).await;
    cluster.allocate("running", &["ascend910-0"], json!([]));
    cluster.allocate("ready", &["ascend910-1"], json!([]));
    cluster.allocate("slow", &["ascend910-2"], parameters(json!({"template": "vir05_1c_16g"})));
    cluster.prepare(claim("running")).await.unwrap();
    let node = &cluster.node;
    node.mock("hang 2 --call create_vdevice").await;

    let mut client = DraPluginClient::new(cluster.dial().await);
    let claims = ["running", "ready", "slow"].map(claim).into();
    tokio::select! {
        reply = client.node_prepare_resources(Claims { claims }) => panic!("{reply:?}"),
        _ = node.status_when("three leases", |status| leases(status).len() == 3) => {}
    }
    node.status_when("one lease", |status| leases(status) == ["uid-running"]).await;
    let devices = cluster.prepare(claim("ready")).await.unwrap();
    assert_eq!(cluster.resolve(&devices), ["/dev/davinci1"]);
    assert_eq!(leases(&node.status().await), ["uid-running", "uid-ready"]);
}
