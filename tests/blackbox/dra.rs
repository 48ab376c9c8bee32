//! The DRA driver, as kubelet and the API server see it. The scheduler's part is in the cluster tests.

mod cancelled;
mod pairs;

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use npu_kubelet::dra::dra_plugin_client::DraPluginClient;
use npu_kubelet::dra::{Claim, Claims, Device};
use npu_kubelet::dra_health::dra_resource_health_client::DraResourceHealthClient;
use npu_kubelet::dra_health::{HealthStatus, WatchRequest};
use npu_kubelet::plugin_registration::registration_client::RegistrationClient;
use npu_kubelet::plugin_registration::{InfoRequest, RegistrationStatus};
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::api_server::ApiServer;
use crate::node::*;

const DRIVER: &str = "npu.huawei.com";
const REGISTRY: &str = "kubelet/plugins_registry";
const RINGS: &str = "atlas-800-9000";
const DRA: [&str; 5] =
    ["--dra", "--node-name=node", "--mindcluster=false", "--kubelet-root=kubelet", "--cdi-dir=cdi"];

pub struct Cluster {
    pub node: Node,
    pub api: ApiServer,
}

pub fn claim(name: &str) -> Claim {
    Claim { namespace: "default".into(), name: name.into(), uid: format!("uid-{name}") }
}

fn parameters(parameters: Value) -> Value {
    json!([{"source": "FromClaim", "opaque": {"driver": DRIVER, "parameters": parameters}}])
}

impl Cluster {
    pub async fn new(machine: &str) -> Self {
        let node = Node::new(machine);
        fs::create_dir_all(node.path(REGISTRY)).unwrap();
        Self { api: ApiServer::serve(&node).await, node }
    }

    pub async fn start(&mut self, flags: &[&str]) {
        self.node.start(&[&DRA, flags].concat());
        self.register("").await;
        self.node.ready().await;
    }

    fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.node.path(folder)).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    async fn dial(&self) -> Channel {
        eventually("one live socket", async || {
            let [socket] = &self.files(REGISTRY)[..] else { return None };
            npu_kubelet::connect(socket).await.ok()
        })
        .await
    }

    async fn register(&self, error: &str) {
        let mut client = RegistrationClient::new(self.dial().await);
        let info = client.get_info(InfoRequest {}).await.unwrap().into_inner();
        assert_eq!([info.r#type, info.name], ["DRAPlugin", DRIVER]);
        assert_eq!(info.supported_versions, ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"]);
        let status =
            RegistrationStatus { plugin_registered: error.is_empty(), error: error.into() };
        let told = client.notify_registration_status(status).await;
        assert!(told.is_ok() || !error.is_empty(), "{told:?}");
    }

    /// Waits until the slices list exactly these, by their names after the model's.
    pub async fn listed(&self, expected: &str) -> Vec<Value> {
        eventually(expected, async || {
            let slices = self.api.objects().slices.clone();
            let all =
                slices.values().filter_map(|slice| slice["spec"]["devices"].as_array()).flatten();
            let names =
                all.clone().filter_map(|device| Some(device["name"].as_str()?.split_once('-')?.1));
            names.eq(expected.split_whitespace()).then(|| all.cloned().collect())
        })
        .await
    }

    /// Allocates `devices` to the claim `name`, as the scheduler would.
    pub fn allocate(&self, name: &str, devices: &[&str], config: Value) {
        let result = |device| {
            json!({
                "request": "npu/first", "driver": DRIVER, "pool": "node", "device": device,
            })
        };
        let nic = json!({"request": "nic", "driver": "nic.example", "pool": "x", "device": "y"});
        let results = Vec::from_iter(devices.iter().map(result).chain([nic]));
        let object = json!({
            "metadata": {"name": name, "uid": claim(name).uid},
            "spec": {},
            "status": {"allocation": {"devices": {"results": results, "config": config}}},
        });
        self.api.objects().claims.insert(name.into(), object);
    }

    pub async fn prepare(&self, claim: Claim) -> Result<Vec<Device>, String> {
        let (mut client, uid) = (DraPluginClient::new(self.dial().await), claim.uid.clone());
        let reply = client.node_prepare_resources(Claims { claims: vec![claim] }).await;
        let answer = reply.unwrap().into_inner().claims.remove(&uid).unwrap();
        if answer.error.is_empty() { Ok(answer.devices) } else { Err(answer.error) }
    }

    pub async fn unprepare(&self, name: &str) {
        let mut client = DraPluginClient::new(self.dial().await);
        let reply = client.node_unprepare_resources(Claims { claims: vec![claim(name)] }).await;
        assert_eq!(reply.unwrap().into_inner().claims[&claim(name).uid].error, "");
    }

    async fn refused(&self, name: &str, words: &str) {
        let error = self.prepare(claim(name)).await.unwrap_err();
        assert!(error.contains(words), "{words}: {error}");
    }

    /// The host's chip nodes that a runtime would give for these devices.
    pub fn resolve(&self, devices: &[Device]) -> Vec<String> {
        let mut nodes = Vec::new();
        for file in self.files("cdi") {
            let spec: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
            for entry in spec["devices"].as_array().unwrap() {
                let name =
                    [&spec["kind"], &entry["name"]].map(|part| part.as_str().unwrap()).join("=");
                if devices.iter().any(|device| device.cdi_device_ids.contains(&name)) {
                    let all = entry["containerEdits"]["deviceNodes"].as_array().unwrap().iter();
                    nodes.extend(all.map(|node| node["hostPath"].as_str().unwrap().to_owned()));
                }
            }
        }
        nodes.retain(|path| path.ends_with(|c: char| c.is_ascii_digit()));
        nodes
    }

    async fn health(&self, chip: usize, expected: HealthStatus) {
        let mut client = DraResourceHealthClient::new(self.dial().await);
        let mut stream = client.node_watch_resources(WatchRequest {}).await.unwrap().into_inner();
        let seen = async {
            while stream.message().await.unwrap().unwrap().devices[chip].health() != expected {}
        };
        timeout(PATIENCE, seen).await.unwrap();
    }
}

#[tokio::test]
async fn slices_describe_the_chips_that_can_take_a_claim_and_change_only_with_them() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.node.kubelet.record("older", ASCEND910, vec!["Ascend910-6".into()]);

    cluster.node.start(&DRA);
    cluster.node.not_ready("has not found our socket").await;
    cluster.register("no handler").await;
    cluster.node.not_ready("kubelet refused: no handler").await;
    assert_eq!(cluster.api.objects().slice_writes, 0);
    cluster.register("").await;
    let chip = cluster.listed("0 1 2 3 4 5 7").await.remove(0);
    cluster.node.ready().await;
    assert_eq!(chip["capacity"]["memory"]["value"], "64Gi");
    assert_eq!(chip["attributes"]["model"]["string"], "910B3");
    assert_eq!(chip["attributes"]["hccsGroup"]["int"], 0);
    assert_eq!(chip["attributes"]["resource.kubernetes.io/pcieRoot"]["string"], "pci0000:c0");
    assert_eq!(cluster.node.kubelet.view().borrow().registrations, 0);

    cluster.node.mock("raise 2 80E18402").await;
    cluster.listed("0 1 3 4 5 7").await;
    cluster.node.kubelet.remove("older");
    cluster.listed("0 1 3 4 5 6 7").await;

    cluster.allocate("job", &["ascend910-1"], json!([]));
    cluster.prepare(claim("job")).await.unwrap();
    cluster.node.kubelet.record_claim("job", DRIVER, "node", &["ascend910-1"]);
    cluster
        .node
        .status_when("the pod", |status| status["chips"][1]["pods"][0]["pod"] == "job")
        .await;
    cluster.node.stop(Signal::SIGKILL).await;
    cluster.start(&[]).await;
    cluster.unprepare("job").await;
    cluster.node.polls(10).await;
    assert_eq!(cluster.api.objects().slice_writes, 3);
}

#[tokio::test]
async fn a_prepared_claim_outlives_faults_and_a_reboot_and_keeps_others_out() {
    let mut cluster = Cluster::new(RINGS).await;
    cluster.start(&[]).await;
    cluster.allocate("job", &["ascend910-4", "ascend910-5"], json!([]));
    let devices = cluster.prepare(claim("job")).await.unwrap();
    assert_eq!(devices[0].request_names, ["npu"]);
    assert_eq!(cluster.resolve(&devices[..1]), ["/dev/davinci4"]);
    assert_eq!(cluster.resolve(&devices[1..]), ["/dev/davinci5"]);
    cluster.allocate("rival", &["ascend910-3", "ascend910-4"], json!([]));
    cluster.refused("rival", "Ascend910-4").await;
    let refusal = cluster.node.fail("reset 4").await;
    assert!(refusal.contains("claim default/job"), "{refusal}");

    cluster.node.succeed("cordon 4").await;
    cluster.node.mock("raise 5 80E18402").await;
    cluster.health(5, HealthStatus::Unhealthy).await;
    cluster.health(4, HealthStatus::Healthy).await;
    cluster.node.stop(Signal::SIGKILL).await;
    fs::remove_dir_all(cluster.node.path("cdi")).unwrap();
    cluster.node.start(&DRA);
    cluster.dial().await;
    assert_eq!(cluster.resolve(&devices).len(), 2);
    assert_eq!(cluster.prepare(claim("job")).await.unwrap(), devices);

    cluster.unprepare("job").await;
    cluster.unprepare("job").await;
    assert_eq!(cluster.files("cdi"), Vec::<PathBuf>::new());
    cluster.refused("job", "unfit").await;
}

#[tokio::test]
async fn a_bad_claim_is_refused_with_its_cause_and_takes_nothing() {
    let mut cluster = Cluster::new(RINGS).await;
    cluster.start(&[]).await;
    for (devices, config, words) in [
        (&["ascend910-0", "ascend910-9"][..], json!([]), "no device \"ascend910-9\""),
        (&["ascend910-0", "ascend910-0"], json!([]), "named twice"),
        (&[], json!([]), "no device of"),
        (&["ascend910-0"], parameters(json!({"template": "vir04"})), "dynamic-vnpu"),
        (&["ascend910-0"], parameters(json!({"tempalte": "vir04"})), "tempalte"),
        (&["ascend910-0"], parameters(json!({"kind": "GpuConfig"})), "kind NpuConfig"),
        (&["ascend910-0"], parameters(json!(["a", "b", "c"])), "an object"),
    ] {
        cluster.allocate("bad", devices, config);
        cluster.refused("bad", words).await;
    }
    for (field, value, words) in
        [("pool", json!("other"), "another node"), ("adminAccess", json!(true), "admin access")]
    {
        cluster.allocate("bad", &["ascend910-0"], json!([]));
        let path = "/status/allocation/devices/results/0";
        cluster.api.objects().claims.get_mut("bad").unwrap().pointer_mut(path).unwrap()[field] =
            value;
        cluster.refused("bad", words).await;
    }
    cluster.refused("absent", "no such claim").await;
    cluster.allocate("good", &["ascend910-0"], json!([]));
    for (wrong, words) in [
        (Claim { uid: "../x".into(), ..claim("good") }, "is no uid"),
        (Claim { uid: "earlier".into(), ..claim("good") }, "no such claim"),
        (Claim { name: "a/b?c".into(), ..claim("good") }, "no claim's name"),
    ] {
        assert!(cluster.prepare(wrong).await.unwrap_err().contains(words), "{words}");
    }
    assert_eq!(cluster.files("cdi"), Vec::<PathBuf>::new());
    cluster.prepare(claim("good")).await.unwrap();
}

#[tokio::test]
async fn vnpus_are_made_for_a_claim_or_are_devices_of_their_own() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.node.mock("make-vnpu 3 vir10_3c_32g").await;
    cluster.start(&["--dynamic-vnpu"]).await;
    let listed = cluster.listed("0 1 2 10c-3cpu-32g-148-3 4 5 6 7").await;
    assert_eq!(listed[0]["attributes"]["makes_vir05_1c_16g"]["bool"], true);
    assert_eq!(listed[3]["attributes"]["template"]["string"], "vir10_3c_32g");
    assert_eq!(
        listed[3]["capacity"],
        json!({"cores": {"value": "10"}, "memory": {"value": "30Gi"}})
    );

    for name in ["static", "rival"] {
        cluster.allocate(name, &["ascend910-10c-3cpu-32g-148-3"], json!([]));
    }
    let fixed = cluster.prepare(claim("static")).await.unwrap();
    assert_eq!(cluster.resolve(&fixed), ["/dev/vdavinci148"]);
    assert!(cluster.prepare(claim("rival")).await.is_err());
    cluster.allocate("whole", &["ascend910-3"], json!([]));
    cluster.refused("whole", "Ascend910-3").await;
    cluster.allocate("new", &["ascend910-0"], parameters(json!({"template": "vir99"})));
    cluster.refused("new", "vir05_1c_16g, vir10").await;

    let mut config = parameters(json!({"template": " VIR05_1c_16g"}));
    let mut of_class = parameters(json!({"template": "vir99"}))[0].take();
    of_class["source"] = json!("FromClass");
    config.as_array_mut().unwrap().push(of_class);
    cluster.allocate("new", &["ascend910-0"], config);
    let made = cluster.prepare(claim("new")).await.unwrap();
    assert_eq!(cluster.resolve(&made), ["/dev/vdavinci100"]);
    let node = cluster.node.host_path("/dev/vdavinci100");
    assert!(node.exists());
    assert_eq!(cluster.prepare(claim("new")).await.unwrap(), made);

    cluster.unprepare("new").await;
    cluster.unprepare("static").await;
    eventually("its end", async || (!node.exists()).then_some(())).await;
    assert!(cluster.node.host_path("/dev/vdavinci148").exists());
    assert_eq!(cluster.api.objects().slice_writes, 1);
}

#[tokio::test]
async fn a_claim_that_kubelet_forgot_ends_once_it_is_deleted_and_unused() {
    let mut cluster = Cluster::new(RINGS).await;
    cluster.start(&["--poll-interval=10ms"]).await;
    for (name, chip) in [
        ("used", "ascend910-0"),
        ("waiting", "ascend910-1"),
        ("lost", "ascend910-2"),
        ("moved", "ascend910-3"),
    ] {
        cluster.allocate(name, &[chip], json!([]));
        cluster.prepare(claim(name)).await.unwrap();
    }
    cluster.node.kubelet.record_claim("used", DRIVER, "node", &["ascend910-0"]);
    cluster.api.objects().claims.retain(|name, _| name == "waiting");
    cluster.allocate("moved", &["ascend910-7"], json!([]));
    let spec = |name: &str| cluster.node.path(&format!("cdi/npu-agent-claim-uid-{name}.json"));
    eventually("its end", async || {
        (!spec("lost").exists() && !spec("moved").exists()).then_some(())
    })
    .await;
    cluster.node.polls(130).await;
    assert!(spec("used").exists() && spec("waiting").exists());
}

#[tokio::test]
async fn cleanup_waits_for_claims_and_then_removes_our_slices_and_socket() {
    let mut cluster = Cluster::new(RINGS).await;
    cluster.start(&[]).await;
    cluster.node.stop(Signal::SIGKILL).await;
    let theirs = json!({
        "metadata": {"name": "theirs"},
        "spec": {"driver": DRIVER, "pool": {"name": "node", "generation": 1, "resourceSliceCount": 1}},
    });
    cluster.api.objects().slices.insert("theirs".into(), theirs);
    cluster.node.kubelet.record_claim("job", DRIVER, "node", &["ascend910-0"]);
    cluster.node.kubelet.record_claim("other", "nic.example", "node", &["nic-0"]);
    let cleanup = format!("cleanup --job-files-root=user {}", DRA.join(" "));
    assert!(cluster.node.fail(&cleanup).await.contains("use NPUs here: default/job\n"));
    assert_eq!(cluster.files(REGISTRY).len(), 1);

    cluster.node.kubelet.remove("job");
    cluster.node.succeed(&cleanup).await;
    assert_eq!(Vec::from_iter(cluster.api.objects().slices.keys().cloned()), ["theirs"]);
    assert_eq!(cluster.files(REGISTRY).len(), 0);
}

#[tokio::test]
async fn a_spec_outlasts_a_lost_state_but_does_not_stand_in_for_a_lost_vnpu() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.start(&["--dynamic-vnpu"]).await;
    cluster.allocate("part", &["ascend910-0"], parameters(json!({"template": "vir05_1c_16g"})));
    cluster.prepare(claim("part")).await.unwrap();
    cluster.allocate("job", &["ascend910-4"], json!([]));
    let devices = cluster.prepare(claim("job")).await.unwrap();

    cluster.node.stop(Signal::SIGTERM).await;
    cluster.node.mock("fail --call create_vdevice").await;
    cluster.node.mock("destroy-vnpu 0 100").await;
    cluster.start(&["--dynamic-vnpu"]).await;
    cluster.refused("part", "cannot be made").await;

    cluster.node.stop(Signal::SIGTERM).await;
    fs::remove_dir_all(cluster.node.path("state")).unwrap();
    cluster.start(&[]).await;
    assert_eq!(cluster.resolve(&devices), ["/dev/davinci4"]);
    cluster.unprepare("job").await;
    assert_eq!(cluster.resolve(&devices), [""; 0]);
}
