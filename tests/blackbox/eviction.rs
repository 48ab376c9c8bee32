//! Evictions, on a simulated API server.
//!
//! To show that a pod stays, a test gives a later fault to the chip of the pod `witness`, and waits
//! until that pod alone has been evicted.

mod failures;
mod gate;
mod modes;
mod outputs;

use serde_json::{Value, json};

use crate::api_server::ApiServer;
use crate::api_server::pods::Refusal;
use crate::node::*;
use crate::vnpu::ASCEND310P;

pub const FATAL: &str = "80E18402";
pub const EVICTING: [&str; 3] = ["--node-name=node", "--evict-pods", "--evict-delay=100ms"];
const WITNESS: &str = "witness";

pub struct Cluster {
    pub node: Node,
    pub api: ApiServer,
}

/// Creates the Lease that an agent must hold to evict.
pub fn add_slot(api: &ApiServer) {
    let name = "npu-agent-eviction-0";
    let metadata = json!({"namespace": "kube-system", "name": name, "resourceVersion": "1"});
    api.objects().leases.insert(name.to_owned(), json!({"metadata": metadata, "spec": {}}));
}

impl Cluster {
    pub async fn new(machine: &str) -> Self {
        let node = Node::new(machine);
        let api = ApiServer::serve(&node).await;
        add_slot(&api);
        Self { node, api }
    }

    /// A server with one of these pods on each chip from the first, and the witness on the last.
    pub async fn with_pods(pods: &[&str]) -> Self {
        let cluster = Self::new(SERVER).await;
        for (chip, pod) in pods.iter().enumerate().chain([(7, &WITNESS)]) {
            cluster.api.run_replica(&cluster.node, pod, ASCEND910, &[&format!("Ascend910-{chip}")]);
        }
        cluster.api.set_allocatable(ASCEND910, "8");
        cluster
    }

    /// `flags` replace those of [`EVICTING`] that have the same name.
    pub async fn start(&mut self, flags: &[&str]) {
        let is_replaced = |usual: &str| {
            flags.iter().any(|flag| flag.split('=').next() == usual.split('=').next())
        };
        let usual = EVICTING.into_iter().filter(|usual| !is_replaced(usual));
        self.node.start(&usual.chain(flags.iter().copied()).collect::<Vec<_>>());
        self.node.ready().await;
    }

    pub async fn raise(&self, chip: usize) {
        self.node.mock(&format!("raise {chip} {FATAL}")).await;
    }

    async fn evicts_only_the_witness(&self) {
        self.raise(7).await;
        self.api.has_evicted(&[WITNESS]).await;
    }

    /// Every Eviction that was sent for this name, dry runs included.
    fn requests_for(&self, pod: &str) -> Vec<Value> {
        let mut all = self.api.objects().evictions.clone();
        all.retain(|eviction| eviction["metadata"]["name"] == pod);
        all
    }

    async fn has_asked(&self, pod: &str, times: usize) {
        let what = format!("{times} requests to evict {pod}");
        eventually(&what, async || (self.requests_for(pod).len() >= times).then_some(())).await;
    }

    fn events(&self, pod: &str, reason: &str) -> Vec<Value> {
        let mut all = self.api.objects().written.clone();
        all.retain(|event| event["involvedObject"]["name"] == pod && event["reason"] == reason);
        all
    }

    /// Waits for an Event on the pod whose message has these words.
    pub async fn told(&self, pod: &str, reason: &str, words: &str) -> Value {
        eventually(&format!("{reason} on {pod}: {words}"), async || {
            let has_words = |event: &Value| event["message"].as_str().unwrap().contains(words);
            self.events(pod, reason).into_iter().find(has_words)
        })
        .await
    }

    /// Asserts that the agent wrote this `allocatable` before it first evicted a pod.
    fn lowered_first(&self, resource: &str, count: usize) {
        let written = self.api.objects().written.clone();
        let is_eviction = |body: &Value| {
            body["deleteOptions"].is_object() && body["deleteOptions"]["dryRun"].is_null()
        };
        let mut before = written.iter().take_while(|body| !is_eviction(body));
        let patch = json!({"status": {"allocatable": {resource: count.to_string()}}});
        assert!(before.any(|body| *body == patch), "{patch} did not come first");
    }
}

#[tokio::test]
async fn a_pod_on_a_faulty_chip_is_evicted_by_uid_and_is_told_why_even_once_it_has_gone() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.api.objects().forbidden.push("/events");
    cluster.start(&["--poll-interval=200ms"]).await;
    cluster.raise(0).await;
    cluster.api.has_evicted(&["web"]).await;
    cluster.lowered_first(ASCEND910, 7);
    let expected = json!({
        "metadata": {
            "namespace": "default", "name": "web", "labels": {"npu-agent.io/eviction": "true"},
        },
        "deleteOptions": {"preconditions": {"uid": "uid-web"}},
    });
    assert_eq!(cluster.requests_for("web").pop(), Some(expected));

    cluster.api.remove_pod(&cluster.node, "web");
    cluster.api.objects().forbidden.clear();
    let words = format!("Ascend910-0 is faulty ({FATAL}");
    let event = cluster.told("web", "NPUEvicted", &words).await;
    assert_eq!([&event["involvedObject"]["uid"], &event["type"]], ["uid-web", "Warning"]);
    assert!(cluster.requests_for(WITNESS).is_empty());
}

#[tokio::test]
async fn without_the_setting_no_eviction_is_asked_for() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.start(&["--evict-pods=false"]).await;
    cluster.raise(0).await;
    let event = cluster.told("web", "NPUFaulty", FATAL).await;
    assert!(event["message"].as_str().unwrap().ends_with("Kubelet will not evict this pod"));
    cluster.node.polls(10).await;
    let requests = cluster.api.objects().requests.join(" ");
    assert!(!requests.contains("evict") && !requests.contains("leases"), "{requests}");
    assert_eq!(cluster.api.node()["status"]["allocatable"][ASCEND910], "8");
}

#[tokio::test]
async fn a_dry_run_asks_the_api_server_and_evicts_nothing() {
    let mut cluster = Cluster::with_pods(&["web", "db"]).await;
    cluster.api.objects().refusals.insert("db", Refusal::Budget("quorum"));
    cluster.start(&["--evict-pods=dry-run"]).await;
    cluster.raise(0).await;
    cluster.raise(1).await;
    cluster.told("web", "NPUWouldEvict", FATAL).await;
    cluster.told("db", "NPUEvictionHeld", "quorum").await;
    let objects = cluster.api.objects();
    assert!(objects.evictions.iter().all(|sent| sent["deleteOptions"]["dryRun"] == json!(["All"])));
    assert!(objects.evicted.is_empty());
}

#[tokio::test]
async fn an_eviction_waits_until_the_nodes_allocatable_shows_the_loss() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    // The API server's way to write 1000.
    cluster.api.set_allocatable(ASCEND910, "1k");
    cluster.api.objects().forbidden.push("/nodes/node/status");
    cluster.start(&[]).await;
    cluster.raise(0).await;
    cluster.has_asked("web", 1).await;
    for too_many in ["1k", "8"] {
        cluster.api.set_allocatable(ASCEND910, too_many);
        cluster.node.polls(5).await;
        assert!(cluster.api.objects().evicted.is_empty());
    }
    cluster.api.set_allocatable(ASCEND910, "7");
    cluster.api.has_evicted(&["web"]).await;
}

#[tokio::test]
async fn each_refusal_is_explained_and_is_tried_again() {
    let pods = ["twice", "limited", "forbidden"];
    let mut cluster = Cluster::with_pods(&pods).await;
    cluster.start(&[]).await;
    for (chip, refusal, words) in [
        (0, Refusal::TwoBudgets, "(budget): several PodDisruptionBudgets"),
        (1, Refusal::RateLimit, "(failed): the request failed: Too many requests"),
        (2, Refusal::Forbidden, "(failed): the request failed: cannot create"),
    ] {
        cluster.api.objects().refusals.insert(pods[chip], refusal);
        cluster.raise(chip).await;
        cluster.told(pods[chip], "NPUEvictionHeld", words).await;
    }
    cluster.node.problem("API server, evict pods").await;
    cluster.api.objects().refusals.clear();
    cluster.api.has_evicted(&pods).await;
    cluster.node.status_when("no problem", |status| status["problems"] == json!([])).await;
}

#[tokio::test]
async fn each_kind_of_spared_pod_stays_and_is_told_why() {
    let owner = |api_version: &str, kind: &str| json!([{"apiVersion": api_version, "kind": kind, "name": "x", "uid": "x", "controller": true}]);
    let evict = |value: &str| json!({"npu-agent.io/evict": value});
    let label = |value: &str| json!({"fault-scheduling": value});
    let volcano_job = owner("batch.volcano.sh/v1alpha1", "Job");
    let (plain, volcano) = (json!({}), json!({"schedulerName": "volcano"}));
    // Each pod's name, changes to its metadata and its spec, and why it stays.
    let cases = [
        ("daemon", json!({"ownerReferences": owner("apps/v1", "DaemonSet")}), &plain, "daemon-set"),
        ("mirror", json!({"annotations": {"kubernetes.io/config.mirror": "1"}}), &plain, "static"),
        ("critical", json!({}), &json!({"priority": 2_000_000_000}), "critical"),
        ("bare", json!({"ownerReferences": []}), &plain, "no-controller"),
        ("out", json!({"annotations": evict("false")}), &plain, "opted-out"),
        ("typo", json!({"annotations": evict("no\n")}), &plain, "unclear-annotation"),
        ("grace", json!({"labels": label("grace")}), &volcano, "volcano"),
        ("vcjob", json!({"ownerReferences": volcano_job}), &volcano, "volcano"),
        ("in", json!({"ownerReferences": [], "annotations": evict("true")}), &plain, ""),
        ("off", json!({"ownerReferences": volcano_job, "labels": label("off")}), &volcano, ""),
        ("unlabelled", json!({}), &volcano, ""),
        ("default-scheduler", json!({"labels": label("grace")}), &plain, ""),
    ];
    let mut cluster = Cluster::new("atlas-300v").await;
    for (share, (name, metadata, spec, _)) in cases.iter().enumerate() {
        let id = format!("Ascend310P-0-{share}");
        cluster.api.run_replica(&cluster.node, name, ASCEND310P, &[&id]);
        cluster.api.change_pod("MODIFIED", name, |pod| {
            for (part, changes) in [("metadata", metadata), ("spec", *spec)] {
                pod[part].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            }
        });
    }
    cluster.start(&["--share-count=12"]).await;
    cluster.raise(0).await;
    cluster.api.has_evicted(&["in", "off", "unlabelled", "default-scheduler"]).await;
    for (name, _, _, why) in cases.iter().filter(|(.., why)| !why.is_empty()) {
        cluster.told(name, "NPUEvictionHeld", &format!("is not evicted ({why})")).await;
        assert!(cluster.requests_for(name).is_empty(), "{name}");
    }
}

/// The agent opens the driver afresh soon after a chip is lost, and long before `evict-delay` ends.
#[tokio::test]
async fn a_pod_on_a_lost_chip_is_evicted_although_the_driver_has_been_opened_again() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.api.objects().refusals.insert("web", Refusal::Budget("web"));
    cluster.start(&[]).await;
    cluster.node.mock("drop 0 --as absent").await;
    cluster.node.successor().await;
    cluster.node.polls(3).await;
    cluster.api.objects().refusals.clear();
    cluster.api.has_evicted(&["web"]).await;
}
