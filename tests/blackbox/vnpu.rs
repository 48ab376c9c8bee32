//! vNPUs as kubelet and Volcano see them: those that an administrator makes, and those made for pods.

pub mod volcano;

use std::fs;

use nix::sys::signal::Signal;
use npu_kubelet::device_plugin::ContainerAllocateResponse;
use serde_json::{Value, json};
use volcano::Volcano;

use crate::node::*;

pub const CARDS: &str = "atlas-300i-pro";
pub const ASCEND310P: &str = "huawei.com/Ascend310P";
pub const REAL: &str = "huawei.com/AscendReal";
const CORES: &str = "huawei.com/npu-core";
const DYNAMIC: [&str; 4] = ["--volcano", "--node-name=node", "--dynamic-vnpu", QUICK_TIMEOUT];

/// The nodes of chips and vNPUs, as `host:container`.
pub fn chip_nodes(reply: &ContainerAllocateResponse) -> Vec<String> {
    let chips = reply.devices.iter().filter(|device| device.host_path.ends_with(char::is_numeric));
    chips
        .map(|device| {
            format!("{}:{}", device.host_path, device.container_path).replace("/dev/", "")
        })
        .collect()
}

fn vnpus(node: &Node) -> Vec<u32> {
    node.machine
        .state()
        .unwrap()
        .chips
        .into_values()
        .flat_map(|chip| chip.vnpus.into_keys())
        .collect()
}

async fn only_vnpus(node: &Node, expected: &[u32]) {
    let what = format!("vNPUs {expected:?}");
    eventually(&what, async || (vnpus(node) == expected).then_some(())).await;
}

async fn dynamic(machine: &str, cores: usize, flags: &[&str]) -> (Node, Volcano) {
    let mut node = Node::new(machine);
    let volcano = Volcano::serve(&node).await;
    node.start(&[&DYNAMIC[..], flags].concat());
    node.offers(CORES, cores).await;
    (node, volcano)
}

async fn ask(
    (node, volcano): (&Node, &Volcano),
    pod: &str,
    cores: usize,
    chosen: &str,
) -> Result<ContainerAllocateResponse, String> {
    volcano.admit(node, pod, (CORES, cores), json!({CORES: chosen, "predicate-time": "1"})).await
}

#[tokio::test]
async fn static_vnpus_come_and_go_and_their_chip_is_never_given_whole() {
    let node = Node::running(CARDS, &["--inject=runtime"]).await;
    let resource = "huawei.com/Ascend310P-2c";
    for _ in 0..3 {
        node.mock("make-vnpu 2 vir02").await;
    }
    assert_eq!(node.offers(resource, 3).await[0], "Ascend310P-2c-132-2");
    assert_eq!(node.offers(ASCEND310P, 3).await, ["Ascend310P-0", "Ascend310P-3", "Ascend310P-5"]);
    let stale = crate::allocation::allocate(&node, &["Ascend310P-2"]).await.unwrap_err();
    assert!(stale.message().contains("this node has no"), "{stale}");

    let two = node.kubelet.admit("two", resource, 2).await.unwrap_err();
    assert!(two.message().contains("can have one vNPU"), "{two}");
    let (ids, reply) = node.kubelet.admit("one", resource, 1).await.unwrap();
    assert_eq!(ids, ["Ascend310P-2c-134-2"]);
    assert_eq!(chip_nodes(&reply), ["vdavinci134:davinci134"]);
    let variables = [("ASCEND_RUNTIME_OPTIONS", "VIRTUAL"), ("ASCEND_VISIBLE_DEVICES", "134")];
    assert_eq!(reply.envs, variables.map(|(name, value)| (name.into(), value.into())).into());
    assert!(text(&node.output("doctor").await.stdout).contains("3 x vNPU of 310P3"));

    node.mock("raise 2 80E18402").await;
    node.offers(resource, 0).await;
    node.mock("clear 2").await;
    node.offers(resource, 3).await;
    node.kubelet.remove("one");
    for number in 132..135 {
        node.mock(&format!("destroy-vnpu 2 {number}")).await;
    }
    node.offers(ASCEND310P, 4).await;
    node.kubelet_sees("an empty list", |view| view.plugins[resource].devices.is_empty()).await;
}

#[tokio::test]
async fn a_vnpu_made_under_a_pod_that_has_the_whole_chip_waits_for_it() {
    let node = Node::running(CARDS, &["--inject=cdi", "--cdi-dir=cdi"]).await;
    assert_eq!(node.admit("whole", 1).await, [0]);
    node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;
    node.mock("make-vnpu 0 vir04_3c").await;
    let resource = "huawei.com/Ascend310P-4c.3cpu";
    node.kubelet_sees("the vNPU", |view| {
        view.plugins.get(resource).is_some_and(|plugin| plugin.devices.len() == 1)
    })
    .await;
    assert_eq!(node.kubelet.view().borrow().allocatable(resource), [""; 0]);

    node.kubelet.remove("whole");
    node.offers(resource, 1).await;
    let (_, reply) = node.kubelet.admit("part", resource, 1).await.unwrap();
    assert_eq!(reply.cdi_devices[0].name, "huawei.com/Ascend310P=Ascend310P-4c.3cpu-100-0");
    let spec = fs::read(node.path("cdi/npu-agent-huawei.com-Ascend310P.json")).unwrap();
    let spec: Value = serde_json::from_slice(&spec).unwrap();
    let entry = |name: &str| {
        spec["devices"]
            .as_array()
            .unwrap()
            .iter()
            .find(|device| device["name"] == name)
            .unwrap()
            .to_string()
    };
    assert!(entry("Ascend310P-4c.3cpu-100-0").contains("/dev/vdavinci100"));
    assert!(!entry("all").contains("/dev/davinci0") && entry("all").contains("/dev/davinci2"));
}

#[tokio::test]
async fn under_volcano_kubelet_picks_a_static_vnpu_and_its_chip_is_not_free() {
    let mut node = Node::new("atlas-800-9000");
    node.mock("make-vnpu 1 vir08").await;
    let volcano = Volcano::serve(&node).await;
    node.start(&VOLCANO);
    let resource = "huawei.com/Ascend910-8c";
    node.offers(resource, 1).await;
    node.offers(ASCEND910, 7).await;
    let free = [0, 2, 3, 4, 5, 6, 7].map(|chip| format!("Ascend910-{chip}")).join(",");
    volcano.reports(ASCEND910, &free).await;

    let reply = volcano.admit(&node, "part", (resource, 1), json!({})).await.unwrap();
    assert_eq!(chip_nodes(&reply), ["vdavinci116:davinci116"]);
    let key = "ascend.kubectl.kubernetes.io/ascend-910-configuration";
    let configuration: Value =
        serde_json::from_str(&volcano.annotation("part", key).await).unwrap();
    assert_eq!(configuration["devices"], json!([{"device_id": "1", "device_ip": "127.0.0.1"}]));
    let whole = volcano.admit(&node, "whole", (ASCEND910, 1), json!({ASCEND910: "Ascend910-1"}));
    let refusal = whole.await.unwrap_err();
    assert!(refusal.ends_with("Ascend910-1 has vNPUs"), "{refusal}");
}

#[tokio::test]
async fn cores_become_a_vnpu_or_whole_chips_for_as_long_as_the_pod_lasts() {
    let (node, volcano) = dynamic(CARDS, 32, &["--inject=runtime"]).await;
    let both = (&node, &volcano);
    assert_eq!(node.kubelet.view().borrow().plugins.len(), 1);
    let reply = ask(both, "small", 2, "2-vir02").await.unwrap();
    assert_eq!(chip_nodes(&reply), ["vdavinci132:davinci132"]);
    assert_eq!(
        [&reply.envs["ASCEND_RUNTIME_OPTIONS"], &reply.envs["WORLD_SIZE"]],
        ["VIRTUAL", "1"]
    );
    assert_eq!(volcano.annotation("small", REAL).await, "Ascend310P-2c-132-2_0");
    assert_eq!(volcano.annotation("small", "huawei.com/kltDev").await, "npu-core-8,npu-core-9");
    assert_eq!(volcano.annotation("small", "predicate-time").await, u64::MAX.to_string());

    let reply = ask(both, "chips", 16, "5, 0").await.unwrap();
    assert_eq!([&reply.envs["ASCEND_VISIBLE_DEVICES"], &reply.envs["LOCAL_RANK"]], ["0,5", "0,1"]);
    assert_eq!(volcano.annotation("chips", REAL).await, "Ascend310P-0,Ascend310P-5");
    volcano.reports(ASCEND310P, "Ascend310P-3").await;

    // A hold keeps Volcano off an idle chip, and evicts nobody from a busy one.
    node.succeed("cordon 2").await;
    node.succeed("cordon 3").await;
    volcano.reports("huawei.com/Ascend310P-Unhealthy", "Ascend310P-3").await;
    assert!(node.offers(CORES, 18).await.contains(&"npu-core-8".to_owned()));
    node.mock("raise 2 80E18402").await;
    assert!(!node.offers(CORES, 16).await.contains(&"npu-core-8".to_owned()));
    volcano.reports("huawei.com/Ascend310P-Unhealthy", "Ascend310P-2,Ascend310P-3").await;

    assert_eq!(vnpus(&node), [132]);
    volcano.delete(&node, "small");
    only_vnpus(&node, &[]).await;
}

#[tokio::test]
async fn a_refusal_has_the_words_that_volcano_looks_for() {
    let (node, volcano) = dynamic(CARDS, 32, &[]).await;
    let both = (&node, &volcano);
    ask(both, "first", 4, "0-vir04").await.unwrap();
    node.mock("fail 3 --call create_vdevice").await;
    for (number, (cores, chosen, word, why)) in [
        (2, "7-vir02", "NoNPUResource", "no chip"),
        (8, "0", "NoNPUResource", "pod default/first has a vir04"),
        (3, "2-vir03", "NPUSegmentFailed", "no template"),
        (2, "3-vir02", "NPUSegmentFailed", "cannot be made"),
        (2, "2-vir04", "not get valid pod", "is for 4 cores"),
        (16, "2,2", "not get valid pod", "twice"),
        (2, "2-../../x", "not get valid pod", "neither like"),
    ]
    .into_iter()
    .enumerate()
    {
        let refusal = ask(both, &format!("bad-{number}"), cores, chosen).await.unwrap_err();
        assert!(refusal.starts_with(word) && refusal.contains(why), "{chosen}: {refusal}");
    }
    assert_eq!(vnpus(&node), [100]);

    // Volcano gives a pod's room away as soon as it has gone.
    volcano.delete(&node, "first");
    assert_eq!(chip_nodes(&ask(both, "next", 8, "0").await.unwrap()), ["davinci0:davinci0"]);
    assert_eq!(vnpus(&node), [0; 0]);
}

/// Kills the agent inside a driver call, beside a vNPU that is not its own.
async fn killed_in(call: &str, took_effect: bool) {
    let (mut node, volcano) = dynamic(CARDS, 32, &[]).await;
    node.mock("make-vnpu 0 vir01 115").await;
    let making = call == "create_vdevice";
    node.mock(&format!("hang 0 --call {call}{}", if took_effect { " --after" } else { "" })).await;
    let pod = async {
        let reply = ask((&node, &volcano), "job", 2, "0-vir02").await;
        assert_eq!(reply.is_err(), making, "{reply:?}");
        if !making {
            volcano.delete(&node, "job");
        }
    };
    let kill = async {
        let called = async || node.calls().iter().any(|made| made.ends_with(call)).then_some(());
        eventually(call, called).await;
        only_vnpus(&node, if making == took_effect { &[100, 115] } else { &[115] }).await;
        signal(node.pid(), Signal::SIGKILL);
    };
    tokio::join!(pod, kill);
    node.stop(Signal::SIGKILL).await;
    let cleanup = "cleanup --kubelet=false --cdi-dir=cdi --job-files-root=user";
    let refusal = node.fail(cleanup).await;
    assert!(refusal.contains("may still exist: 100 on Ascend310P-0"), "{refusal}");

    node.mock("mend").await;
    node.start(&DYNAMIC);
    let stored = || fs::read_to_string(node.path("state/state.json")).unwrap();
    eventually("no record", async || (!stored().contains("\"books\"")).then_some(())).await;
    assert_eq!(vnpus(&node), [115]);
    node.offers(CORES, 32).await;
    node.stop(Signal::SIGTERM).await;
    node.succeed(cleanup).await;
}

#[tokio::test]
async fn a_kill_just_before_a_vnpu_is_made_leaves_nothing() {
    killed_in("create_vdevice", false).await;
}

#[tokio::test]
async fn a_kill_just_after_a_vnpu_is_made_leaves_nothing() {
    killed_in("create_vdevice", true).await;
}

#[tokio::test]
async fn a_kill_just_before_a_vnpu_is_destroyed_leaves_nothing() {
    killed_in("destroy_vdevice", false).await;
}

#[tokio::test]
async fn a_kill_just_after_a_vnpu_is_destroyed_leaves_nothing() {
    killed_in("destroy_vdevice", true).await;
}

#[tokio::test]
async fn a_running_pod_keeps_its_vnpu_through_a_kill_and_a_reboot() {
    let (mut node, volcano) = dynamic(CARDS, 32, &[]).await;
    for pod in ["ends", "stays"] {
        ask((&node, &volcano), pod, 2, "0-vir02").await.unwrap();
    }
    node.stop(Signal::SIGKILL).await;
    volcano.delete(&node, "ends");
    node.start(&DYNAMIC);
    only_vnpus(&node, &[101]).await;

    node.stop(Signal::SIGKILL).await;
    node.mock("reboot").await;
    assert_eq!(vnpus(&node), [0; 0]);
    node.start(&DYNAMIC);
    only_vnpus(&node, &[101]).await;
}

#[tokio::test]
async fn a_chip_that_the_vendors_plugin_gave_as_cores_is_not_given_again() {
    let (node, volcano) = dynamic(CARDS, 32, &[]).await;
    let ids = (0..8).map(|core| format!("npu-core-{core}")).collect();
    volcano.inherit(&node, "old", CORES, ids, json!({CORES: "3", REAL: "Ascend310P-3"}));
    volcano.reports(ASCEND310P, "Ascend310P-0,Ascend310P-2,Ascend310P-5").await;
    let refusal = ask((&node, &volcano), "new", 1, "3-vir01").await.unwrap_err();
    assert!(refusal.starts_with("NoNPUResource") && refusal.ends_with("default/old"), "{refusal}");
    assert_eq!(volcano.annotation("old", REAL).await, "Ascend310P-3");
    eventually("the refusal of a reset", async || {
        node.fail("reset 3").await.contains("default/old has cores").then_some(())
    })
    .await;
    node.mock("make-vnpu 2 vir01").await;
    let named =
        |status: &Value| status["problems"].to_string().contains("keeps Volcano off Ascend310P-2");
    node.status_when("the vendor's vNPU", named).await;
}

#[tokio::test]
async fn a_cancelled_allocate_leaves_no_lease_and_no_vnpu() {
    let mut node = Node::new(CARDS);
    let volcano = Volcano::serve(&node).await;
    node.start(&["--volcano", "--node-name=node", "--dynamic-vnpu", "--answer-timeout=1m"]);
    node.offers(CORES, 32).await;
    node.mock("hang 0 --call create_vdevice --after").await;
    tokio::select! {
        reply = ask((&node, &volcano), "job", 2, "0-vir02") => panic!("{reply:?}"),
        () = only_vnpus(&node, &[100]) => {}
    }
    node.status_when("no lease", |status| status["chips"][0]["leases"][0].is_null()).await;
    node.mock("mend").await;
    only_vnpus(&node, &[]).await;
}
