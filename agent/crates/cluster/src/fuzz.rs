//! What others write on the node.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use proptest::sample::select;
use serde_json::{Value, json};

use super::node_plan::{LastApplied, cordoned, patch};
use crate::config::{Overrides, Settings};
use npu_agent_model::{ReportedHealth, Cause, ChipView, Impact, Reason, Snapshot, EndCondition, OperatorEdit};
use npu_agent_fuzz::{run, text};
use npu_agent_fuzz::json;
use npu_agent_mindcluster::recover_labels;

/// Two chips, of which the first is lost.
fn server(family: &str) -> Snapshot {
    let mut snapshot = Snapshot { complete: true, ..Snapshot::default() };
    for number in 0..2 {
        let device = json!({
            "id": format!("npu-{number}"), "resource": "huawei.com/npu", "physical": number,
            "logical": number, "identity": {"family": family}, "super_pod": {"kind": 1},
        });
        let device = Arc::new(serde_json::from_value(device).unwrap());
        let chip = ChipView { device, answer: ReportedHealth::Well, ..ChipView::default() };
        snapshot.host_links.insert(chip.device.id.clone(), Default::default());
        snapshot.chips.push(chip);
    }
    let (since, end_condition) = (Default::default(), EndCondition::Answers);
    snapshot.chips[0].reasons.push(Reason {
        cause: Cause::Lost,
        impact: Impact::Evict,
        since,
        end_condition,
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

#[test]
fn one_patch_settles_a_node_whatever_its_annotations_held() {
    let settings = Settings::resolve(Overrides::default(), Overrides::default()).unwrap();
    let entry = json!({"IP": "192.0.2.1", "SuperDeviceID": 1, "levelList": [{"level": 0}]});
    let base = json!({"npu-0": entry, "npu-1": entry});
    let resets = json!({"ThirdPartyResetDevs": [{"PhyID": 0}], "ManualResetDevs": [{"PhyID": 0}]});
    let recovering = json!({"huawei.com/npu-Recover": {"1": 5}});
    let receipt =
        json!({"labels": ["team"], "taints": [["a", "NoSchedule"]], "recovering": recovering});
    let documents = [base, resets, receipt].map(|sample| json(vec![sample]));
    let inputs = (select(&["Ascend910B", "Ascend950"]), documents, text(&["0, 1"]), text(&["0.1"]));
    run(250, inputs, |(family, documents, cordon, recover)| {
        let (snapshot, mut node) = (server(family), Node::default());
        let keys = ["baseDeviceInfos", "ResetInfo", "npu-agent.io/managed"];
        node.annotations_mut().extend(keys.map(str::to_owned).into_iter().zip(documents));
        node.annotations_mut().insert("npu-agent.io/cordon".into(), cordon);
        node.labels_mut().insert("huawei.com/npu-Recover".into(), recover);

        let (chips, complaint) = cordoned(&node, &snapshot);
        assert!(chips.iter().all(|chip| snapshot.chip(chip).is_some()));
        assert!(complaint.iter().all(|why| why.len() < 1000 && !why.contains(char::is_control)));
        let edits = |node: &Node| {
            recover_labels::edits(node.labels(), &LastApplied::of(node).recovering, &snapshot)
        };
        assert!(edits(&node).iter().all(|it| matches!(it, OperatorEdit::Awaiting { held: true, .. })));

        let first = patch(&node, &snapshot, &Default::default(), &settings).unwrap();
        merge(node.labels_mut(), &first["metadata"]["labels"]);
        merge(node.annotations_mut(), &first["metadata"]["annotations"]);
        assert_eq!(patch(&node, &snapshot, &Default::default(), &settings), None);
        assert_eq!(edits(&node), []);
        // Volcano crashes on a chip that is not in it.
        let base: Value = serde_json::from_str(&node.annotations()["baseDeviceInfos"]).unwrap();
        assert!(snapshot.chips.iter().all(|chip| base.get(&chip.device.id.0).is_some()));
        complaint.is_none()
    });
}
