//! Chips are counted, and not kubelet's ids, however they are given out.

use std::fs;

use npu_hal_mock::PciBus;

use super::*;
use crate::dra::{self, claim};
use crate::vnpu::{ASCEND310P, CARDS};

const FPGA: &str = "example.com/fpga";

impl Served {
    /// Cordons chip 0, and checks the counts with and without the summary.
    async fn counts(&self, chips: usize, free: usize) {
        self.node.ready().await;
        self.node.succeed("cordon 0").await;
        self.shows(json!({"chips": chips, "fit": chips - 1, "free": free, "held": [{}]})).await;
        self.released_shows(json!({"chips": chips, "fit": chips - 1, "held": [{}]})).await;
    }
}

#[tokio::test]
async fn a_hundred_shares_are_one_chip() {
    let served = Served::start(Node::new(CARDS), &["--share-count=100"]).await;
    served.node.offers(ASCEND310P, 400).await;
    served.node.kubelet.record("small", ASCEND310P, vec!["Ascend310P-2-7".into()]);
    served.counts(4, 2).await;
}

#[tokio::test]
async fn soft_shares_are_counted_as_chips() {
    let node = Node::new("atlas-300t-a2");
    let folder = format!("--soft-share-dir={}", node.path("soft").display());
    Served::start(node, &["--volcano", "--share-count=100", &folder]).await.counts(2, 1).await;
}

#[tokio::test]
async fn a_chip_with_static_vnpus_is_one_chip_and_is_not_free() {
    let node = Node::new(CARDS);
    node.mock("make-vnpu 2 vir02").await;
    node.mock("make-vnpu 2 vir02").await;
    let served = Served::start(node, &[]).await;
    served.node.offers("huawei.com/Ascend310P-2c", 2).await;
    served.counts(4, 2).await;
}

#[tokio::test]
async fn cores_for_dynamic_vnpus_are_counted_as_chips() {
    Served::start(Node::new(CARDS), &["--volcano", "--dynamic-vnpu"]).await.counts(4, 3).await;
}

#[tokio::test]
async fn mixed_insert_has_a_row_for_each_kind_of_card() {
    let mut node = Node::bare(&format!("{}products: {{2: Atlas 300V Pro}}\n", machine_file(CARDS)));
    node.kubelet.start().unwrap();
    let served = Served::start(node, &["--mixed-insert"]).await;
    served.counts(4, 3).await;
    let text = words(&served.shows(json!({"fit": 3})).await.text("").await);
    assert!(text.contains("Ascend310P-IPro 2/3 2 Ascend310P-VPro 1/1 1"), "{text}");
}

#[tokio::test]
async fn under_dra_chips_are_counted_and_slices_show_an_agent_that_has_no_pod() {
    let mut driver = dra::Cluster::new(SERVER).await;
    let api = ApiServer::serve(&driver.node).await;
    driver.start(&[]).await;
    let result = json!({"request": "npu", "driver": "npu.huawei.com", "pool": "node", "device": "ascend910-3"});
    let allocated = json!({
        "metadata": {"name": "job", "uid": claim("job").uid},
        "spec": {},
        "status": {"allocation": {"devices": {"results": [result]}}},
    });
    api.objects().claims.insert("job".into(), allocated);
    driver.prepare(claim("job")).await.unwrap();
    let served = Served { node: driver.node, api };
    served.counts(8, 6).await;

    let mut cluster = served.cluster();
    cluster.pods.clear();
    assert_eq!(cluster.json("").await["nodes"][0]["agent"]["state"], "NoPod");
    cluster.slices.push(json!({"spec": {"nodeName": "node"}}));
    assert_eq!(cluster.json("").await["nodes"][0]["fit"], 7);
}

async fn with_two_fpgas(flags: &[&str]) -> Served {
    let node = Node::new(SERVER);
    let rule =
        json!({"resource": FPGA, "vendor": "10ee", "device": "6a90", "nodes": ["drm/renderD*"]});
    fs::write(node.path("rules.yaml"), json!({"pci": [rule]}).to_string()).unwrap();
    let bus = PciBus::new(node.machine.host_root()).unwrap();
    for (address, minor) in [("0000:3b:00.0", 128), ("0000:3c:00.0", 129)] {
        bus.plug(address, [0x10ee, 0x6a90, 0, 0]).unwrap().bind("xocl", minor).unwrap();
    }
    let served = Served::start(node, &[&["--config=rules.yaml"], flags].concat()).await;
    served.node.offers(FPGA, 2).await;
    served.node.succeed("cordon pci-0000-3c-00-0").await;
    served
}

#[tokio::test]
async fn a_node_with_only_fpgas_is_shown() {
    let served = with_two_fpgas(&["--backend=pci"]).await;
    served.shows(json!({"chips": 2, "fit": 1, "free": 1, "resources": [{"name": FPGA}]})).await;
    served.released_shows(json!({"chips": 2, "fit": 1, "held": ["pci-0000-3c-00-0"]})).await;
}

#[tokio::test]
async fn fpgas_beside_chips_are_counted_apart() {
    let served = with_two_fpgas(&[]).await;
    let resources = json!([{"name": ASCEND910, "fit": 8}, {"name": FPGA, "chips": 2, "fit": 1}]);
    served.shows(json!({"chips": 8, "fit": 8, "resources": resources, "trouble": true})).await;
    served.released_shows(json!({"chips": 8, "fit": 8, "trouble": true})).await;
}
