//! The first release's chart and binary are upgraded, rolled back and upgraded again, under running
//! pods. Each version must take over all that the other one left.

use std::fs;

use serde_json::{Value, json};

use crate::chart::CHART;
use crate::image::{self, IMAGE};
use crate::lab::eventually;
use crate::node::{DEVICE_INFO, DRIVER, Node, SERVER, pod};
use crate::upgrade::unpack_released_chart;

/// The path of a binary that was built from the first release.
const RELEASED_BUILD: &str = "RELEASED_NPU_AGENT";
const RELEASED_IMAGE: &str = "npu-agent:released";
const CORES: &str = "huawei.com/npu-core";
const CORES_PER_CHIP: u32 = 20;
/// The default policy separates a chip that has this fault twice.
const COUNTED_FAULT: &str = "80E01801";

#[test]
fn an_upgrade_and_a_rollback_lose_no_pod_vnpu_cordon_or_separation() {
    let node = &Node::bare();
    install_first_release(node);
    run_on(node, "old-vnpu", 5, "0-vir05_1c_16g");
    run_on(node, "whole-chip", CORES_PER_CHIP, "1");
    node.agent("cordon 2 --note fan").unwrap();
    separate(node, 3);
    raise_and_clear(node, 4);
    let before = record(node);
    assert_eq!(before["vnpus"], "vdavinci100");

    upgrade(node);
    has_taken_over(node, &before);
    // The first release has counted one fault on this chip.
    raise_and_clear(node, 4);
    has_only_reason(node, 4, "separation");
    run_on(node, "new-vnpu", 10, "0-vir10_3c_32g");
    node.agent("cordon 5 --note cable").unwrap();
    raise_and_clear(node, 6);
    let before = record(node);
    assert_eq!(before["vnpus"], "vdavinci100 vdavinci101");

    node.sh("helm rollback npu-agent 1 -n kube-system");
    runs_image(node, RELEASED_IMAGE);
    let refusal = node.agent("history").expect_err("the first release has no history");
    assert!(refusal.contains("unrecognized subcommand"), "{refusal}");
    has_taken_over(node, &before);
    raise_and_clear(node, 6);
    has_only_reason(node, 6, "separation");
    // An agent destroys only the vNPUs that its state file has.
    node.sh("kubectl delete pod new-vnpu");
    has_vnpus(node, "vdavinci100");
    node.agent("release 3").unwrap();
    let before = record(node);

    upgrade(node);
    has_taken_over(node, &before);
    let history = node.agent("history 4").unwrap();
    // An agent that had lost the history would record the separation again, but not the fault.
    assert!(history.contains(&format!("fault {COUNTED_FAULT}")), "{history}");
    node.sh("kubectl delete pod old-vnpu");
    has_vnpus(node, "");
}

fn install_first_release(node: &Node) {
    let binary = std::env::var(RELEASED_BUILD).expect(RELEASED_BUILD);
    image::load_with_agent(node, RELEASED_IMAGE, &binary);
    node.install_driver(SERVER);
    node.sh("for number in 100 101; do mknod /dev/vdavinci$number c 1 5; done");
    unpack_released_chart(node);
    let values = json!({
        "image": {"tag": tag(RELEASED_IMAGE)},
        "settings": {
            "volcano": true, "dynamic-vnpu": true, "inject": "cdi", "recovery-delay": "1s",
            // The lab shares the real host's root folder.
            "job-files-root": node.scratch("user"),
        },
    });
    fs::write(node.scratch("values.json"), values.to_string()).unwrap();
    node.sh("helm install npu-agent ./released -n kube-system -f values.json");
    runs_image(node, RELEASED_IMAGE);
    let all_cores = (8 * CORES_PER_CHIP).to_string();
    node.until("node/lab", "all cores", |lab| lab["status"]["allocatable"][CORES] == *all_cores);
}

fn upgrade(node: &Node) {
    let tag = tag(IMAGE);
    node.sh(&format!(
        "helm upgrade npu-agent '{CHART}' -n kube-system --reuse-values --set image.tag={tag}"
    ));
    runs_image(node, IMAGE);
}

fn tag(image: &str) -> &str {
    image.split_once(':').unwrap().1
}

fn runs_image(node: &Node, image: &str) {
    node.sh("kubectl rollout status -n kube-system ds/npu-agent --timeout=120s");
    assert_eq!(node.agent_pod()["spec"]["containers"][0]["image"], image);
}

/// Binds a pod with the annotation in which Volcano would name its chip and template.
fn run_on(node: &Node, name: &str, cores: u32, choice: &str) {
    let mut pod = pod(name, 1);
    pod["spec"]["nodeName"] = json!("lab");
    pod["metadata"]["annotations"] = json!({CORES: choice});
    pod["spec"]["containers"][0]["resources"]["limits"] = json!({CORES: cores});
    node.run(&pod);
    node.until(&format!("pod/{name}"), "its chip's name", |pod| {
        pod["metadata"]["annotations"]["huawei.com/AscendReal"].is_string()
    });
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn reason_kinds(status: &Value, chip: usize) -> Vec<&Value> {
    items(&status["chips"][chip]["reasons"]).map(|reason| &reason["kind"]).collect()
}

fn raise_and_clear(node: &Node, chip: usize) {
    let has_fault = |status: &Value| reason_kinds(status, chip).contains(&&json!("fault"));
    node.mock(&format!("raise {chip} {COUNTED_FAULT}"));
    node.status_when("the fault", has_fault);
    node.mock(&format!("clear {chip}"));
    node.status_when("the fault's end", |status| !has_fault(status));
}

fn separate(node: &Node, chip: usize) {
    raise_and_clear(node, chip);
    raise_and_clear(node, chip);
    has_only_reason(node, chip, "separation");
}

fn has_only_reason(node: &Node, chip: usize, kind: &str) {
    node.status_when(&format!("a {kind} of chip {chip}"), |status| {
        reason_kinds(status, chip) == [kind]
    });
}

fn vnpus_in_driver(node: &Node) -> String {
    let nodes = node.sh(&format!("ls {DRIVER}/lib64/driver/machine/host/dev"));
    Vec::from_iter(nodes.lines().filter(|name| name.starts_with("vdavinci"))).join(" ")
}

fn has_vnpus(node: &Node, expected: &str) {
    eventually(&format!("the vNPUs {expected:?}"), || {
        (vnpus_in_driver(node) == expected).then_some(())
    });
}

fn pick(object: &Value, keys: &[&str]) -> Value {
    keys.iter().map(|key| (*key, object[key].clone())).collect()
}

/// All that must be the same after a change of version. Absent while the ConfigMap lags behind the
/// agent, or the agent behind the pods.
fn try_record(node: &Node) -> Option<Value> {
    let status: Value = serde_json::from_str(&node.agent("status --json").ok()?).unwrap();
    let mut chips = Vec::new();
    let mut separated = Vec::new();
    for (number, chip) in items(&status["chips"]).enumerate() {
        let mut entry = pick(chip, &["id", "offered", "must_leave", "leases"]);
        entry["reasons"] = items(&chip["reasons"])
            .map(|reason| pick(reason, &["kind", "impact", "code", "level", "since"]))
            .collect();
        entry["notes"] = items(&chip["reasons"])
            .filter(|reason| reason["kind"] == "cordon")
            .map(|reason| reason["meaning"].clone())
            .collect();
        entry["vnpus"] =
            items(&chip["vnpus"]).map(|vnpu| pick(vnpu, &["id", "template", "dynamic"])).collect();
        chips.push(entry);
        if reason_kinds(&status, number).contains(&&json!("separation")) {
            separated.push(chip["id"].as_str()?);
        }
    }
    let pods = Vec::from_iter(items(&node.get("pods")["items"]).map(|pod| {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let devices = node.exec(name, "echo /dev/davinci[0-9]*").unwrap();
        let real = &pod["metadata"]["annotations"]["huawei.com/AscendReal"];
        json!([name, Node::incarnation(pod), devices, real])
    }));
    let leases = chips.iter().flat_map(|chip| items(&chip["leases"])).count();
    let published = node.get(DEVICE_INFO)["data"]["ManuallySeparateNPU"].take();
    let is_settled = leases == pods.len() && published == separated.join(",");
    is_settled.then(|| {
        json!({
            "chips": chips, "pods": pods, "vnpus": vnpus_in_driver(node),
            "ready": status["ready"], "problems": status["problems"],
        })
    })
}

fn record(node: &Node) -> Value {
    let record = eventually("a settled node", || try_record(node));
    assert_eq!(pick(&record, &["ready", "problems"]), json!({"ready": true, "problems": []}));
    record
}

fn has_taken_over(node: &Node, before: &Value) {
    let mut last_seen = None;
    eventually(&format!("the node to be as before: {before}"), || {
        let now = try_record(node)?;
        if now != *before && last_seen.as_ref() != Some(&now) {
            println!("the node is not yet as before: {now}");
        }
        (last_seen.insert(now) == before).then_some(())
    });
}
