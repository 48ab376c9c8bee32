//! Claims for the dies of an A3.

use serde_json::json;

use super::{Cluster, claim};

const A3: &str = "atlas-900-a3";
const ALL: &str = "0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15";

#[tokio::test]
async fn a_claim_must_have_both_dies_of_each_card_while_single_die_mode_is_off() {
    let mut cluster = Cluster::new(A3).await;
    cluster.start(&[]).await;
    let dies = cluster.listed(ALL).await;
    let module = |die: usize| dies[die]["attributes"]["module"]["int"].as_i64().unwrap();
    for (one, other) in (0..16).flat_map(|one| (0..16).map(move |other| (one, other))) {
        assert_eq!(module(one) == module(other), one / 2 == other / 2, "{one} and {other}");
    }
    assert_eq!(dies[0]["attributes"]["needsPair"]["bool"], true);

    for (devices, words) in [
        (&["ascend910-3"][..], "Ascend910-3 without Ascend910-2"),
        (&["ascend910-1", "ascend910-2"], "matchAttribute: npu.huawei.com/module"),
        (&["ascend910-0", "ascend910-1", "ascend910-2"], "single-die=true"),
    ] {
        cluster.allocate("job", devices, json!([]));
        cluster.refused("job", words).await;
    }
    cluster.allocate(
        "job",
        &["ascend910-3", "ascend910-0", "ascend910-2", "ascend910-1"],
        json!([]),
    );
    assert_eq!(cluster.prepare(claim("job")).await.unwrap().len(), 4);

    cluster.node.succeed("cordon 15").await;
    cluster.listed(ALL.strip_suffix(" 14 15").unwrap()).await;
}

#[tokio::test]
async fn a_claim_may_have_one_die_in_single_die_mode() {
    let mut cluster = Cluster::new(A3).await;
    cluster.start(&["--single-die=true"]).await;
    cluster.listed(ALL).await;
    cluster.node.succeed("cordon 15").await;
    let dies = cluster.listed(ALL.strip_suffix(" 15").unwrap()).await;
    assert!(dies[0]["attributes"].get("needsPair").is_none());
    cluster.allocate("job", &["ascend910-14"], json!([]));
    assert_eq!(cluster.prepare(claim("job")).await.unwrap().len(), 1);
}
