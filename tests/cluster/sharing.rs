//! Every way of sharing a chip, on the real kubelet. The agent is a process on the node, since
//! that changes mode sooner than a rollout.

use std::fs;

use serde_json::{Value, json};

use crate::lab::{REPOSITORY, eventually};
use crate::node::*;

const ASCEND310P: &str = "huawei.com/Ascend310P";
const CORES: &str = "huawei.com/npu-core";
/// Each chip's node in the container, with its minor number.
const SHOW: &str =
    "echo $(stat -c %n=%T /dev/*davinci[0-9]*) $ASCEND_VISIBLE_DEVICES $ASCEND_RUNTIME_OPTIONS";

/// Ends every pod, and starts the agent afresh on a new machine.
fn switch(node: &Node, machine: &str, flags: &str) {
    node.sh("kubectl delete pods --all
         if [ -e agent.pid ]; then kill $(<agent.pid); flock /var/lib/npu-agent true; fi
         rm -rf /var/lib/npu-agent /usr/local/Ascend /dev/*davinci* /dev/hisi_hdc /dev/devmm_svm");
    node.install_driver(machine);
    // The minor number, in hexadecimal, tells which of the host's nodes a container has.
    node.sh(
        "cd /dev; for chip in davinci[0-9]*; do rm $chip; mknod $chip c 240 0x${chip#davinci}; done
         for number in {100..103}; do mknod vdavinci$number c 241 0x$number; done",
    );
    start(node, flags);
}

fn start(node: &Node, flags: &str) {
    node.sh(&format!(
        "'{BINARY}' run --node-name=lab --poll-interval=200ms --job-files-root=user {flags} \
         </dev/null >>background.log 2>&1 & echo $! >agent.pid"
    ));
}

fn offers(node: &Node, resource: &str, count: u32) {
    node.until("node/lab", &format!("{count} of {resource}"), |node_object| {
        node_object["status"]["allocatable"][resource] == count.to_string().as_str()
    });
}

fn bind(node: &Node, name: &str, limits: Value, annotations: Value) {
    let mut pod = pod(name, 1);
    (pod["spec"]["nodeName"], pod["metadata"]["annotations"]) = (json!("lab"), annotations);
    let container = &mut pod["spec"]["containers"][0];
    container["resources"]["limits"] = limits;
    container["command"][2] = json!(format!("{SHOW}; trap exit TERM; sleep 3600 & wait"));
    node.apply(&pod.to_string());
}

fn found(node: &Node, pod: &str) -> String {
    let line = format!("cut -d' ' -f4- /var/log/pods/default_{pod}_*/main/0.log");
    eventually(&format!("{pod} to start"), || node.try_sh(&line).ok().filter(|log| !log.is_empty()))
}

fn run(node: &Node, name: &str, limits: Value, annotations: Value) -> String {
    bind(node, name, limits, annotations);
    found(node, name)
}

fn annotation(node: &Node, pod: &str, key: &str) -> Value {
    let value = |pod: &Value| pod["metadata"]["annotations"][key].clone();
    value(&node.until(&format!("pod/{pod}"), key, |pod| value(pod).is_string()))
}

fn vnpus(node: &Node, expected: &str) {
    let line = "ls /usr/local/Ascend/driver/lib64/driver/machine/host/dev | sed -n s/vdavinci//p";
    eventually(&format!("vNPUs {expected:?}"), || {
        (node.sh(line).replace('\n', ",") == expected).then_some(())
    });
}

#[test]
fn each_mode_runs_a_pod_with_exactly_its_device_nodes() {
    let node = Node::bare();
    static_vnpus(&node);
    dynamic_vnpus(&node);

    switch(&node, "atlas-300v", "--share-count=2");
    offers(&node, ASCEND310P, 4);
    let shared = ["a", "b", "c"].map(|name| run(&node, name, json!({ASCEND310P: 1}), json!({})));
    assert_eq!(shared, ["/dev/davinci0=0", "/dev/davinci1=1", "/dev/davinci0=0"]);

    let two_kinds = "products: {0: Atlas 300V}\n";
    let pro = fs::read_to_string(format!("{REPOSITORY}/hal-mock/machines/atlas-300i-pro.yaml"));
    fs::write(node.scratch("mixed.yaml"), pro.unwrap() + two_kinds).unwrap();
    switch(&node, "mixed.yaml", "--mixed-insert --inject=cdi");
    let (video, inference) = ("huawei.com/Ascend310P-V", "huawei.com/Ascend310P-IPro");
    offers(&node, video, 1);
    offers(&node, inference, 3);
    let both = run(&node, "mixed", json!({video: 1, inference: 1}), json!({}));
    assert_eq!(both, "/dev/davinci0=0 /dev/davinci2=2");
    assert_eq!(node.get("node/lab")["metadata"]["labels"]["accelerator"], "huawei-Ascend310P");

    switch(&node, "atlas-900-a3", "--single-die");
    offers(&node, ASCEND910, 16);
    assert_eq!(run(&node, "die", json!({ASCEND910: 1}), json!({})), "/dev/davinci0=0");

    soft_sharing(&node);
}

fn static_vnpus(node: &Node) {
    switch(node, "atlas-300i-pro", "--inject=runtime");
    offers(node, ASCEND310P, 4);
    node.mock("make-vnpu 0 vir04_3c");
    let resource = "huawei.com/Ascend310P-4c.3cpu";
    offers(node, resource, 1);
    assert_eq!(
        run(node, "static", json!({resource: 1}), json!({})),
        "/dev/davinci100=100 100 VIRTUAL"
    );
    assert_eq!(
        run(node, "whole", json!({ASCEND310P: 3}), json!({})),
        "/dev/davinci2=2 /dev/davinci3=3 /dev/davinci5=5 2,3,5"
    );
    let base = embedded(&node.get("node/lab")["metadata"]["annotations"]["baseDeviceInfos"]);
    assert!(base["Ascend310P-4c.3cpu-100-0"].is_object(), "{base}");
}

fn dynamic_vnpus(node: &Node) {
    const FLAGS: &str = "--volcano --dynamic-vnpu --inject=cdi";
    switch(node, "atlas-300i-pro", FLAGS);
    offers(node, CORES, 32);
    let pods = [("small", 2, "0-vir02"), ("large", 4, "0-vir04"), ("chips", 16, "3,5")];
    for (name, cores, chosen) in pods {
        bind(node, name, json!({CORES: cores}), json!({CORES: chosen}));
    }
    assert_eq!(
        pods.map(|(name, ..)| found(node, name)),
        ["/dev/davinci100=100", "/dev/davinci101=101", "/dev/davinci3=3 /dev/davinci5=5"]
    );
    assert_eq!(annotation(node, "small", "huawei.com/AscendReal"), "Ascend310P-2c-100-0_0");
    assert_eq!(node.get("node/lab")["metadata"]["labels"]["servertype"], "Ascend310P-8");

    bind(node, "late", json!({CORES: 4}), json!({CORES: "0-vir04"}));
    let refused = node.until("pod/late", "a refusal", |pod| pod["status"]["phase"] == "Failed");
    assert!(refused["status"]["message"].as_str().unwrap().contains("NoNPUResource"), "{refused}");

    // One pod ends while the agent is dead, and the other outlives it and kubelet.
    node.sh("kill -KILL $(<agent.pid); kubectl delete pod small");
    node.control("restart-kubelet", &[]);
    start(node, FLAGS);
    vnpus(node, "101");
    node.mock("raise 0 80E18402");
    offers(node, CORES, 24);
    assert_eq!(node.exec("large", SHOW).unwrap(), "/dev/davinci101=101");
    vnpus(node, "101");
    node.sh("kubectl delete pod large");
    vnpus(node, "");
}

fn soft_sharing(node: &Node) {
    switch(node, SERVER, "--volcano --share-count=100 --soft-share-dir=/var/lib/soft --inject=cdi");
    offers(node, ASCEND910, 800);
    for (name, cores) in [("first", 30), ("second", 70)] {
        let annotations = json!({
            ASCEND910: "Ascend910-6",
            "huawei.com/scheduler.softShareDev.aicoreQuota": cores.to_string(),
            "huawei.com/scheduler.softShareDev.hbmQuota": "2048",
            "huawei.com/scheduler.softShareDev.policy": "elastic",
        });
        assert_eq!(run(node, name, json!({ASCEND910: cores}), annotations), "/dev/davinci6=6");
    }
    node.running("second");
    node.exec("first", "echo met >$(echo /dev/shm/*); ! touch /etc/enpu/vcann-rt/new").unwrap();
    let seen = node.exec("second", "cat /dev/shm/* /etc/enpu/vcann-rt/npu_info.config").unwrap();
    assert!(
        seen.starts_with("met\nphysical-npu-id=6\nvirtual-npu-id=1\naicore-quota=70\n"),
        "{seen}"
    );
    node.reports(&[("", "0,1,2,3,4,5,7")]);
    node.sh("kubectl delete pods --all");
    eventually("the files to go", || node.sh("ls /var/lib/soft/pods").is_empty().then_some(()));
}
