//! Each way of giving chips out: only the faulty chip's pods go, and only once no scheduler counts it.

use serde_json::{Value, json};

use super::{Cluster, add_slot};
use crate::dra;
use crate::node::*;
use crate::vnpu::volcano::Volcano;
use crate::vnpu::{ASCEND310P, CARDS};

impl Cluster {
    /// Has kubelet admit a bare pod that opts in, with Volcano's choice in `annotations`.
    async fn admit(&self, name: &str, request: (&str, usize), mut annotations: Value) {
        annotations["npu-agent.io/evict"] = json!("true");
        Volcano(self.api.clone()).admit(&self.node, name, request, annotations).await.unwrap();
    }
}

#[tokio::test]
async fn shares() {
    let mut cluster = Cluster::new("atlas-300v").await;
    for (pod, id) in [("one", "0-0"), ("other", "0-2"), ("apart", "1-0")] {
        cluster.api.run_replica(&cluster.node, pod, ASCEND310P, &[&format!("Ascend310P-{id}")]);
    }
    cluster.api.set_allocatable(ASCEND310P, "6");
    cluster.start(&["--share-count=3"]).await;
    cluster.node.offers(ASCEND310P, 6).await;
    cluster.raise(0).await;
    cluster.api.has_evicted(&["one", "other"]).await;
    cluster.lowered_first(ASCEND310P, 3);
    assert!(cluster.requests_for("apart").is_empty());
}

#[tokio::test]
async fn static_vnpus() {
    const VNPU: &str = "huawei.com/Ascend310P-2c";
    let mut cluster = Cluster::new(CARDS).await;
    for chip in [0, 0, 2] {
        cluster.node.mock(&format!("make-vnpu {chip} vir02")).await;
    }
    for (pod, id) in [("web", "Ascend310P-2c-100-0"), ("apart", "Ascend310P-2c-132-2")] {
        cluster.api.run_replica(&cluster.node, pod, VNPU, &[id]);
    }
    cluster.api.set_allocatable(VNPU, "3");
    cluster.start(&[]).await;
    cluster.node.offers(VNPU, 3).await;
    cluster.raise(0).await;
    cluster.api.has_evicted(&["web"]).await;
    cluster.lowered_first(VNPU, 1);
    assert!(cluster.requests_for("apart").is_empty());
}

#[tokio::test]
async fn dynamic_vnpus() {
    const CORES: &str = "huawei.com/npu-core";
    let mut cluster = Cluster::new(CARDS).await;
    cluster.api.set_allocatable(CORES, "32");
    cluster.start(&["--volcano", "--dynamic-vnpu"]).await;
    cluster.node.offers(CORES, 32).await;
    cluster.admit("apart", (CORES, 2), json!({CORES: "2-vir02"})).await;
    cluster.admit("web", (CORES, 2), json!({CORES: "0-vir02"})).await;
    cluster.raise(0).await;
    cluster.api.has_evicted(&["web"]).await;
    cluster.lowered_first(CORES, 24);
    assert!(cluster.requests_for("apart").is_empty());
}

#[tokio::test]
async fn under_volcano_an_eviction_also_waits_for_the_device_info() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.api.set_allocatable(ASCEND910, "8");
    cluster.start(&["--volcano"]).await;
    cluster.node.unhealthy(&[]).await;
    cluster.admit("apart", (ASCEND910, 1), json!({ASCEND910: "Ascend910-0"})).await;
    cluster.admit("web", (ASCEND910, 1), json!({ASCEND910: "Ascend910-5"})).await;
    cluster.api.objects().forbidden.push("/configmaps");
    cluster.raise(5).await;
    cluster.has_asked("web", 1).await;
    cluster.node.polls(10).await;
    assert!(cluster.api.objects().evicted.is_empty());
    cluster.api.objects().forbidden.clear();
    cluster.api.has_evicted(&["web"]).await;
    cluster.lowered_first(ASCEND910, 7);
    assert!(cluster.requests_for("apart").is_empty());
}

#[tokio::test]
async fn the_busy_ids_of_a_group_that_is_emptied_are_unhealthy_before_its_pods_go() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.start(&["--hot-reset", "--reset-when-busy=evict"]).await;
    cluster.node.unhealthy(&[]).await;
    // The chip is idle, and its reset would hit the whole server.
    cluster.node.mock("raise 3 80E18000").await;
    cluster.api.has_evicted(&["web", "witness"]).await;
    cluster.lowered_first(ASCEND910, 0);
    cluster.told("web", "NPUEvicted", "Ascend910-3 needs a reset").await;
}

#[tokio::test]
async fn claims_wait_for_the_slices_and_a_claim_that_a_replacement_would_share_is_spared() {
    let mut claims = dra::Cluster::new(SERVER).await;
    add_slot(&claims.api);
    claims.start(&["--evict-pods", "--evict-delay=100ms"]).await;
    for (name, device, source) in [
        ("web", "ascend910-0", "resourceClaimTemplateName"),
        ("named", "ascend910-1", "resourceClaimName"),
        ("apart", "ascend910-2", "resourceClaimTemplateName"),
    ] {
        claims.allocate(name, &[device], json!([]));
        claims.prepare(dra::claim(name)).await.unwrap();
        claims.node.kubelet.record_claim(name, "npu.huawei.com", "node", &[device]);
        claims.api.add_replica(name, |pod| {
            pod["spec"]["resourceClaims"] = json!([{"name": "npu", source: name}]);
        });
    }
    claims.listed("0 1 2 3 4 5 6 7").await;
    let cluster = Cluster { node: claims.node, api: claims.api };
    cluster.api.objects().forbidden.push("/resourceslices/");
    cluster.raise(1).await;
    cluster.raise(0).await;
    cluster.has_asked("web", 1).await;
    cluster.node.polls(5).await;
    assert!(cluster.api.objects().evicted.is_empty());
    cluster.api.objects().forbidden.clear();
    cluster.api.has_evicted(&["web"]).await;
    cluster.told("named", "NPUEvictionHeld", "(named-claim)").await;
    assert!(cluster.requests_for("named").is_empty() && cluster.requests_for("apart").is_empty());
}
