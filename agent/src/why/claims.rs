//! Pods that ask for chips through ResourceClaims.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{ExactDeviceRequest, ResourceClaim};
use kube::ResourceExt;
use npu_agent_model::DRA_DRIVER;

use super::facts::{Facts, PublishedDevice, Subject};
use super::node_fit;
use super::node_health::is_paused;
use super::report::{Cause, Finding, Report, quoted, some_of};

/// The chart's DeviceClasses, and the `type` of the devices that each selects.
const CLASSES: [(&str, &str); 2] = [("npu.huawei.com", "chip"), ("vnpu.huawei.com", "vnpu")];

/// A claim from a template has a name only once it has been made.
pub fn names(pod: &Subject) -> Vec<String> {
    let named = pod.spec.resource_claims.iter().flatten().map(|claim| &claim.resource_claim_name);
    let made =
        pod.status.resource_claim_statuses.iter().flatten().map(|claim| &claim.resource_claim_name);
    named.chain(made).flatten().cloned().collect()
}

/// The node and name of each of our devices that the claim has been given.
pub fn devices(claim: &ResourceClaim) -> Vec<(String, String)> {
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref());
    let results = allocation.and_then(|allocation| allocation.devices.as_ref()?.results.as_ref());
    let ours = results.into_iter().flatten().filter(|result| result.driver == DRA_DRIVER);
    ours.map(|result| (result.pool.clone(), result.device.clone())).collect()
}

pub fn explain_pending(facts: &Facts, pod: &Subject, report: &mut Report) {
    for entry in pod.spec.resource_claims.iter().flatten() {
        let is_made =
            pod.status.resource_claim_statuses.iter().flatten().any(|made| made.name == entry.name);
        if let Some(template) = entry.resource_claim_template_name.as_ref().filter(|_| !is_made) {
            report.findings.push(Finding::new(
                Cause::ClaimMissing,
                format!("No claim has been made from the ResourceClaimTemplate {template}."),
                "Check that the template exists in the pod's namespace.",
            ));
        }
    }
    for (name, claim) in &facts.claims {
        match claim {
            None => report.findings.push(Finding::new(
                Cause::ClaimMissing,
                format!("The pod's ResourceClaim {name} does not exist."),
                "Create it in the pod's namespace, and the pod starts by itself.",
            )),
            Some(claim) if devices(claim).is_empty() => {
                report.findings.extend(unallocated(facts, pod, claim))
            }
            Some(_) => {}
        }
    }
}

fn exact_requests(claim: &ResourceClaim) -> impl Iterator<Item = &ExactDeviceRequest> {
    let requests = claim.spec.devices.iter().flat_map(|devices| devices.requests.iter().flatten());
    requests.filter_map(|request| request.exactly.as_ref())
}

fn unallocated(facts: &Facts, pod: &Subject, claim: &ResourceClaim) -> Vec<Finding> {
    let name = claim.name_any();
    let of_class =
        |class| exact_requests(claim).filter(move |request| request.device_class_name == class);
    let wanted = CLASSES.into_iter().filter_map(|(class, kind)| {
        let count = of_class(class)
            .map(|request| request.count.unwrap_or(1))
            .reduce(i64::saturating_add)?;
        Some((kind, usize::try_from(count).ok()?))
    });
    let wanted: Vec<_> = wanted.collect();
    let Some(published) = facts.published.as_ref().filter(|_| !wanted.is_empty()) else {
        return vec![Finding::new(
            Cause::ClaimUnmatched,
            format!("The scheduler has found no devices for the claim {name}."),
            "Read its words below, and check the claim's deviceClassName, count and selectors. The agent's classes are npu.huawei.com and vnpu.huawei.com.",
        )];
    };
    let mut by_node = BTreeMap::<&str, Vec<&PublishedDevice>>::new();
    for device in published {
        by_node.entry(&device.node).or_default().push(device);
    }
    let has_enough = |devices: &[&PublishedDevice]| {
        wanted.iter().all(|(kind, count)| {
            devices.iter().filter(|device| device.kind == *kind).count() >= *count
        })
    };
    let most = by_node.values().map(Vec::len).max().unwrap_or(0);
    by_node.retain(|_, devices| has_enough(devices));

    let nodes = facts.nodes.iter().flatten();
    let relevant = nodes.filter(|node| is_paused(node) || by_node.contains_key(&*node.name_any()));
    let (_, obstacles) = node_fit::sort_out(&pod.spec, relevant);
    let none_is_large_enough = by_node.is_empty();
    for closed in obstacles.iter().flat_map(|finding| &finding.nodes) {
        by_node.remove(closed.as_str());
    }
    let open: Vec<_> = by_node.keys().map(|node| (*node).to_owned()).collect();
    if let Some(claimed) = &facts.claimed {
        by_node.retain(|_, devices| {
            devices.retain(|device| !claimed.contains(&(device.node.clone(), device.name.clone())));
            has_enough(devices)
        });
    }
    let free: Vec<_> = by_node.into_keys().map(str::to_owned).collect();

    let finding = if published.is_empty() {
        Some(Finding::new(
            Cause::UnknownResource,
            format!("No node offers a chip through DRA, which the claim {name} needs."),
            "Ask an administrator whether the agent's setting `dra` is on. If not, ask for chips under resources.limits.",
        ))
    } else if none_is_large_enough {
        let asked: Vec<_> =
            wanted.iter().map(|(kind, count)| format!("{count} of type {kind}")).collect();
        Some(Finding::new(
            Cause::TooManyChips,
            format!(
                "The claim {name} asks for {}, and no node lists that many. The longest list has {most} devices. Withheld and faulty chips are not listed.",
                asked.join(" and ")
            ),
            "Ask for fewer. `kubectl npu fleet` shows whether chips are withheld or faulty.",
        ))
    } else if open.is_empty() {
        None
    } else if free.is_empty() {
        let message = format!("Other claims have the chips of {}.", some_of(&open));
        Some(
            Finding::new(
                Cause::ChipsTaken,
                message,
                "Wait for a pod to end, and this one starts by itself.",
            )
            .on(open),
        )
    } else {
        Some(unmatched(claim, free, facts.claimed.is_some()))
    };
    finding.into_iter().chain(obstacles).collect()
}

fn unmatched(claim: &ResourceClaim, nodes: Vec<String>, known_free: bool) -> Finding {
    let selectors = exact_requests(claim).flat_map(|request| request.selectors.iter().flatten());
    let mut demands: Vec<_> =
        selectors.filter_map(|selector| Some(quoted(&selector.cel.as_ref()?.expression))).collect();
    let constraints =
        claim.spec.devices.iter().flat_map(|devices| devices.constraints.iter().flatten());
    demands.extend(constraints.filter_map(|constraint| {
        Some(format!("an equal {}", constraint.match_attribute.as_ref()?))
    }));
    let state = if known_free { "free" } else { "listed, though perhaps taken," };
    let enough = format!("Enough chips are {state} on {}", some_of(&nodes));
    let finding = if demands.is_empty() {
        let cause = if known_free { Cause::NotTheChips } else { Cause::ChipsUnavailable };
        Finding::new(cause, format!("{enough}."), "Read the scheduler's words below.")
    } else {
        Finding::new(
            Cause::ClaimUnmatched,
            format!(
                "{enough}, and the claim {} also demands {}.",
                claim.name_any(),
                demands.join(" and ")
            ),
            "Compare that with the attributes in `kubectl get resourceslices -o yaml`. Relax it, or wait for such chips.",
        )
    };
    finding.on(nodes)
}
