//! Fuzzes the labels and annotations that others can write on the node.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use npu_agent_fuzz::{choose, join, lossy, target};
use npu_agent_mindcluster::recover_labels;
use npu_agent_model::{
    Cause, ChipView, EndCondition, Impact, OperatorEdit, Program, Reason, ReportedHealth, Snapshot,
    Timing,
};
use serde_json::{Value, json};

use crate::config::ClusterConfig;
use crate::cordon::cordoned;
use crate::node_plan::{LastApplied, patch};

/// The default settings. The patch does not depend on the paths.
fn default_config() -> ClusterConfig {
    ClusterConfig {
        node_name: None,
        program: Program::Agent,
        timing: Timing::USUAL,
        recovery: Default::default(),
        simulated: false,
        state_dir: Default::default(),
        mindcluster: true,
        volcano: false,
        host_health: false,
        auto_stowing: true,
        hot_reset: false,
        evict_slots: Default::default(),
        node_labels: Default::default(),
        taint: None,
        taint_when_unfit: false,
        job_files_root: Default::default(),
        pod_resources_socket: Default::default(),
    }
}

/// Two chips, of which the first is lost.
fn server(family: &str) -> Snapshot {
    let mut snapshot = Snapshot { complete: true, ..Snapshot::default() };
    for number in 0..2 {
        let device = json!({
            "id": format!("npu-{number}"), "resource": "huawei.com/npu", "physical": number,
            "logical": number, "identity": {"family": family}, "super_pod": {"kind": 1},
        });
        let device = Arc::new(serde_json::from_value(device).unwrap());
        let chip = ChipView { device, reported: ReportedHealth::Well, ..ChipView::default() };
        snapshot.host_links.insert(chip.device.id.clone(), Default::default());
        snapshot.chips.push(chip);
    }
    snapshot.chips[0].reasons.push(Reason {
        cause: Cause::Lost,
        impact: Impact::Evict,
        since: Default::default(),
        end_condition: EndCondition::Answers,
    });
    snapshot
}

fn merge(into: &mut BTreeMap<String, String>, patch: &Value) {
    for (key, value) in patch.as_object().unwrap() {
        match value.as_str() {
            Some(text) => into.insert(key.clone(), text.to_owned()),
            None => into.remove(key),
        };
    }
}

/// One patch settles a node, whatever its annotations held. Returns whether the cordon is valid.
fn check(family: &str, [cordon, recover, documents @ ..]: [String; 5]) -> bool {
    let (config, snapshot) = (default_config(), server(family));
    let mut node = Node::default();
    let keys = ["baseDeviceInfos", "ResetInfo", "npu-agent.io/managed"];
    node.annotations_mut().extend(keys.map(str::to_owned).into_iter().zip(documents));
    node.annotations_mut().insert("npu-agent.io/cordon".into(), cordon);
    node.labels_mut().insert("huawei.com/npu-Recover".into(), recover);

    let (chips, problem) = cordoned(&node, &snapshot);
    assert!(chips.iter().all(|chip| snapshot.chip(chip).is_some()));
    assert!(problem.iter().all(|why| why.len() < 1000 && !why.contains(char::is_control)));
    let edits = |node: &Node| {
        recover_labels::edits(node.labels(), &LastApplied::of(node).recovering, &snapshot)
    };
    assert!(
        edits(&node).iter().all(|edit| matches!(edit, OperatorEdit::Awaiting { held: true, .. }))
    );

    let first = patch(&node, None, &snapshot, &Default::default(), &config).unwrap();
    merge(node.labels_mut(), &first["metadata"]["labels"]);
    merge(node.annotations_mut(), &first["metadata"]["annotations"]);
    assert_eq!(patch(&node, None, &snapshot, &Default::default(), &config), None);
    assert_eq!(edits(&node), []);
    // Volcano crashes on a chip that is missing from this annotation.
    let base: Value = serde_json::from_str(&node.annotations()["baseDeviceInfos"]).unwrap();
    assert!(snapshot.chips.iter().all(|chip| base.get(&chip.device.id.0).is_some()));
    problem.is_none()
}

#[test]
fn fuzz_target() {
    let entry = json!({"IP": "192.0.2.1", "SuperDeviceID": 1, "levelList": [{"level": 0}]});
    let base = json!({"npu-0": entry, "npu-1": entry}).to_string();
    let resets = r#"{"ThirdPartyResetDevs":[{"PhyID":0}],"ManualResetDevs":[{"PhyID":0}]}"#;
    let recovering = json!({"huawei.com/npu-Recover": {"1": 5}});
    let managed =
        json!({"labels": ["team"], "taints": [["a", "NoSchedule"]], "recovering": recovering})
            .to_string();
    let seeds = [("0, 1", "\0"), ("npu-1", "\x01")]
        .map(|(cordon, family)| join(&[cordon, "0.1", &base, resets, &managed, family]));
    target(400, seeds.into(), |[values @ .., choices]: [&[u8]; 6]| {
        check(choose(choices, 0, &["Ascend910B", "Ascend950"]), values.map(lossy))
    });
}
