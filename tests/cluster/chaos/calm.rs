//! Between rounds: every view must come to say what we know to be true.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::invariants::Witness;
use super::jobs::{Cluster, READINESS_GATE, RESIDENT, condition, has_ended, is_deleted};
use super::stage::{CHIPS, PODS, SYSTEM, items, numbers};
use super::{Chips, Deeds, Run, TICK};
use crate::lab::eventually;
use crate::node::ASCEND910;

const PATIENCE: Duration = Duration::from_secs(120);

/// What a view says, and what it should.
type Comparison = (&'static str, Value, Value);

pub fn start_resident(run: &Run, witness: &mut Witness) {
    agree(run, witness);
    run_pod(run, witness, RESIDENT, Chips::from([0]));
}

pub fn settle(run: &Run, witness: &mut Witness) {
    run.step("Calm", "");
    run.stage.machine.mend(None).unwrap();
    // A chip that has been faulty is tested only once its pod has gone.
    let faulted = run.deeds().faulted.clone();
    for job in witness.jobs.all.values_mut() {
        job.may_end |=
            job.container.as_ref().is_some_and(|container| !container.chips.is_disjoint(&faulted));
    }
    agree(run, witness);
    let holds = std::mem::take(&mut run.deeds().holds);
    for chip in 0..CHIPS {
        let cordoned = holds.get(&chip).is_some_and(|hold| hold.kind == "cordon");
        // A release also clears the counts and the reset budget, which a long run would use up.
        for verb in ["release"].into_iter().chain(cordoned.then_some("uncordon")) {
            run.stage.agent(&format!("{verb} {chip}")).unwrap();
        }
    }
    let free = agree(run, witness).report.list("");
    *run.deeds() = Deeds::default();
    // What all call free can really be had.
    if !free.is_empty() {
        let name = witness.jobs.next_name();
        let pod = run_pod(run, witness, &name, free);
        witness.jobs.delete(&name, &pod);
    }
}

/// Tries again after a refusal, since a starved machine can make chips look silent for a moment.
pub fn run_pod(run: &Run, witness: &mut Witness, name: &str, chips: Chips) -> Value {
    eventually(&format!("{name} to run"), || {
        let pod = witness.look()?.pods.remove(name);
        match &pod {
            None => witness.jobs.create(name, chips.clone(), false),
            Some(pod) if has_ended(pod) => {
                run.say(&format!("{name} is refused: {}", pod["status"]["message"]));
                run.stage.request("DELETE", &format!("{PODS}/{name}"), "");
            }
            Some(_) => {}
        }
        pod.filter(|_| witness.jobs.all[name].container.is_some())
    })
}

pub fn agree(run: &Run, witness: &mut Witness) -> Cluster {
    let began = Instant::now();
    loop {
        let mut differences = vec!["a view cannot be read".to_owned()];
        let cluster = witness.look();
        if let Some(cluster) = &cluster {
            for (name, pod) in cluster.pods.iter().filter(|(_, pod)| !is_deleted(pod)) {
                let job = &witness.jobs.all[name];
                if job.may_end || job.container.is_none() {
                    witness.jobs.delete(name, pod);
                }
            }
            if let Some(all) = compare(run, witness, cluster) {
                let wrong = all.into_iter().filter(|(_, said, truth)| said != truth);
                differences = wrong
                    .map(|(view, said, truth)| format!("{view}: {said}, not {truth}"))
                    .collect();
            }
        }
        if differences.is_empty() || began.elapsed() > PATIENCE {
            run.check("all views agree once calm", differences.is_empty(), || {
                differences.join("\n")
            });
            run.say("all views agree");
            return cluster.unwrap();
        }
        sleep(TICK * 3);
    }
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

fn compare(run: &Run, witness: &Witness, cluster: &Cluster) -> Option<Vec<Comparison>> {
    let (stage, report, holds) = (&run.stage, &cluster.report, run.deeds().holds.clone());
    let (status, node) = (stage.status()?, stage.get("/api/v1/nodes/lab")?);
    let agents = stage.get(&format!("{SYSTEM}/pods"))?;
    let agent = agents["items"][0]["metadata"]["name"].as_str()?;
    let page = stage.request("GET", &format!("{SYSTEM}/pods/{agent}:8082/proxy/metrics"), "")?;

    let held_by = |kind| {
        Chips::from_iter(holds.iter().filter(|(_, hold)| hold.kind == kind).map(|(chip, _)| *chip))
    };
    let (separated, cordoned) = (held_by("separation"), held_by("cordon"));
    let held = &separated | &cordoned;
    let fit = &Chips::from_iter(0..CHIPS) - &held;
    let containers = || witness.containers.iter();
    let owners = BTreeMap::from_iter(
        containers()
            .flat_map(|container| container.chips.iter().map(|chip| (*chip, [&container.pod]))),
    );
    let busy = Chips::from_iter(owners.keys().copied());
    let kept_for_pods = (&cordoned & &busy).len();
    let running = containers().map(|container| {
        (
            &container.pod,
            json!(["Running", format!("containerd://{}", container.id), container.chips]),
        )
    });
    let staying = containers().all(|container| !witness.jobs.all[&container.pod].may_end);

    let chips = || (0..CHIPS).zip(items(&status["chips"]));
    let in_status = |field| {
        Chips::from_iter(chips().filter(|(_, chip)| chip[field] == true).map(|(number, _)| number))
    };
    let status_owners = chips()
        .map(|(number, chip)| {
            (number, Vec::from_iter(items(&chip["pods"]).iter().map(|holder| &holder["pod"])))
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
        ("status: offered", json!(in_status("offered")), json!(fit)),
        ("status: must leave", json!(in_status("must_leave")), json!(separated)),
        ("status: pods", json!(BTreeMap::from_iter(status_owners)), json!(owners)),
        ("metrics: offered", json!(in_metrics("npu_agent_chip_offered")), json!(fit)),
        ("metrics: must leave", json!(in_metrics("npu_agent_chip_must_leave")), json!(separated)),
        ("metrics: pods", json!(BTreeMap::from_iter(metrics_owners)), json!(owners)),
        ("capacity", node["status"]["capacity"][ASCEND910].clone(), json!(CHIPS.to_string())),
        (
            "allocatable",
            node["status"]["allocatable"][ASCEND910].clone(),
            json!((fit.len() + kept_for_pods).to_string()),
        ),
        (
            "label",
            node["metadata"]["labels"]["npu-agent.io/healthy"].clone(),
            json!(fit.len().to_string()),
        ),
        (
            "condition",
            json!([node_condition["status"] == "True", named]),
            json!([held.is_empty(), held]),
        ),
        ("ConfigMap: free", json!(report.list("")), json!(&fit - &busy)),
        ("ConfigMap: condemned", json!(report.condemned()), json!(separated)),
        ("ConfigMap: separated", json!(report.separated), json!(separated)),
        ("ConfigMap: recovering", json!(report.list("-Recovering")), json!(cordoned)),
    ])
}
