//! Merges the agent's taints with those that others have put on the node.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as k8s;
use npu_agent_model::Taint;

/// Each is a key and an effect, which together identify a taint.
pub type TaintIds = BTreeSet<(String, String)>;

fn id(taint: &k8s::Taint) -> (String, String) {
    (taint.key.clone(), taint.effect.clone())
}

fn is_same(present: &k8s::Taint, wanted: &Taint) -> bool {
    present.key == wanted.key
        && present.value.as_deref().unwrap_or("") == wanted.value
        && present.effect == wanted.effect
}

/// The node's taints as they should be, and which of them are the agent's.
pub fn merge(
    present: &[k8s::Taint],
    wanted: &[Taint],
    ours_before: &TaintIds,
) -> (Vec<k8s::Taint>, TaintIds) {
    let mut taints = Vec::new();
    let mut ours = TaintIds::new();
    for taint in present {
        if !ours_before.contains(&id(taint)) {
            taints.push(taint.clone());
        } else if wanted.iter().any(|wanted| is_same(taint, wanted)) {
            taints.push(taint.clone());
            ours.insert(id(taint));
        }
    }
    for Taint { key, value, effect } in wanted {
        let taint = k8s::Taint {
            key: key.clone(),
            value: (!value.is_empty()).then(|| value.clone()),
            effect: (*effect).to_owned(),
            time_added: None,
        };
        // If an administrator has set the same taint, it stays theirs.
        if !taints.iter().any(|kept| id(kept) == id(&taint)) {
            ours.insert(id(&taint));
            taints.push(taint);
        }
    }
    (taints, ours)
}
