//! Compares `status`, the metrics, the Node, the pods and the ConfigMap with what we know to be true.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::admin::has_reason;
use super::api::{NODE, SYSTEM, items, numbers};
use super::checker::Checker;
use super::expected::Restriction;
use super::jobs::{Cluster, READINESS_GATE, condition};
use super::run::Run;
use super::testbed::CHIPS;
use super::{Chips, restrictions};
use crate::node::ASCEND910;

/// A view's name, what it says, and what it should say.
type Comparison = (&'static str, Value, Value);

/// `None` if a view cannot be read.
pub fn differences(
    run: &Run,
    checker: &Checker,
    cluster: &Cluster,
    status: &Value,
) -> Option<Vec<String>> {
    let all = compare(run, checker, cluster, status)?;
    let wrong = all.into_iter().filter(|(_, said, truth)| said != truth);
    Some(wrong.map(|(view, said, truth)| format!("{view}: {said}, not {truth}")).collect())
}

fn label<'a>(series: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) =
        [",", "{"].iter().find_map(|opening| series.split_once(&format!("{opening}{name}=\"")))?;
    rest.split('"').next().filter(|value| !value.is_empty())
}

/// Each series of a metric, by its chip.
fn series<'a>(page: &'a str, name: &'a str) -> impl Iterator<Item = (u32, &'a str)> {
    let lines = page.lines().filter(move |line| line.split('{').next() == Some(name));
    lines.map(|line| (label(line, "id").unwrap().parse().unwrap(), line))
}

fn compare(
    run: &Run,
    checker: &Checker,
    cluster: &Cluster,
    status: &Value,
) -> Option<Vec<Comparison>> {
    let (bed, report, expected) = (&run.bed, &cluster.report, run.expected().clone());
    let node = bed.get(NODE)?;
    let agents = bed.get(&format!("{SYSTEM}/pods"))?;
    let agent = agents["items"][0]["metadata"]["name"].as_str()?;
    let page = bed.request("GET", &format!("{SYSTEM}/pods/{agent}:8082/proxy/metrics"), "")?;

    let separated = expected.chips_with(Restriction::Separation);
    let failing = expected.chips_with(Restriction::FailsTest);
    let withheld = &(&expected.chips_with(Restriction::Cordon) | &failing) - &separated;
    let not_offered = &separated | &withheld;
    let offered = &Chips::from_iter(0..CHIPS) - &not_offered;
    let restricted = restrictions::in_force(run, SystemTime::now());
    let restricted = Chips::from_iter(restricted.into_iter().map(|(chip, ..)| chip));
    let failed =
        Chips::from_iter((0..CHIPS).filter(|chip| has_reason(status, *chip, "test-failed")));
    let containers = || checker.containers.iter();
    let owners = BTreeMap::from_iter(
        containers()
            .flat_map(|container| container.chips.iter().map(|chip| (*chip, [&container.pod]))),
    );
    let busy = Chips::from_iter(owners.keys().copied());
    let kept_for_pods = (&withheld & &busy).len();
    let running = containers().map(|container| {
        (
            &container.pod,
            json!(["Running", format!("containerd://{}", container.id), container.chips]),
        )
    });
    let staying = containers().all(|container| !checker.jobs.all[&container.pod].may_end);

    let chips = || (0..CHIPS).zip(items(&status["chips"]));
    let in_status = |field| {
        Chips::from_iter(chips().filter(|(_, chip)| chip[field] == true).map(|(number, _)| number))
    };
    let status_owners = chips()
        .map(|(number, chip)| {
            (number, Vec::from_iter(items(&chip["pods"]).iter().map(|user| &user["pod"])))
        })
        .filter(|(_, pods)| !pods.is_empty());
    let in_metrics = |name| {
        Chips::from_iter(
            series(&page, name).filter(|(_, line)| line.ends_with(" 1")).map(|(chip, _)| chip),
        )
    };
    let metrics_owners = series(&page, "npu_chip_info_health_status")
        .filter_map(|(chip, line)| Some((chip, [label(line, "pod_name")?])));
    let node_condition = items(&node["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == "NPUHealthy")?;
    let message = node_condition["message"].as_str()?;
    let named =
        Chips::from_iter((0..CHIPS).filter(|chip| message.contains(&format!("Ascend910-{chip}:"))));
    let pods = cluster.pods.iter().map(|(name, pod)| {
        let (state, real) =
            (&pod["status"], &pod["metadata"]["annotations"]["huawei.com/AscendReal"]);
        (name, json!([state["phase"], state["containerStatuses"][0]["containerID"], numbers(real)]))
    });
    let is_ready =
        |pod| condition(pod, READINESS_GATE).is_some_and(|gate| gate["status"] == "True");
    let unready = cluster.pods.iter().filter(|(_, pod)| !is_ready(pod)).map(|(name, _)| name);
    Some(vec![
        ("pods whose readiness gate is not true", json!(Vec::from_iter(unready)), json!([])),
        ("no pod is on its way out", json!(staying), json!(true)),
        ("pods", json!(BTreeMap::from_iter(pods)), json!(BTreeMap::from_iter(running))),
        ("status", json!([status["ready"], status["problems"]]), json!([true, []])),
        ("chips that have not passed their tests", json!(&restricted - &not_offered), json!([])),
        ("status: test-failed", json!(failed), json!(failing)),
        ("status: offered", json!(in_status("offered")), json!(offered)),
        ("status: must leave", json!(in_status("must_leave")), json!(separated)),
        ("status: pods", json!(BTreeMap::from_iter(status_owners)), json!(owners)),
        ("metrics: offered", json!(in_metrics("npu_agent_chip_offered")), json!(offered)),
        ("metrics: must leave", json!(in_metrics("npu_agent_chip_must_leave")), json!(separated)),
        ("metrics: pods", json!(BTreeMap::from_iter(metrics_owners)), json!(owners)),
        ("capacity", node["status"]["capacity"][ASCEND910].clone(), json!(CHIPS.to_string())),
        (
            "allocatable",
            node["status"]["allocatable"][ASCEND910].clone(),
            json!((offered.len() + kept_for_pods).to_string()),
        ),
        (
            "label",
            node["metadata"]["labels"]["npu-agent.io/healthy"].clone(),
            json!(offered.len().to_string()),
        ),
        (
            "condition",
            json!([node_condition["status"] == "True", named]),
            json!([not_offered.is_empty(), not_offered]),
        ),
        ("ConfigMap: free", json!(report.list("")), json!(&offered - &busy)),
        ("ConfigMap: faulty", json!(report.faulty()), json!(separated)),
        ("ConfigMap: separated", json!(report.separated), json!(separated)),
        ("ConfigMap: recovering", json!(report.list("-Recovering")), json!(withheld)),
    ])
}
