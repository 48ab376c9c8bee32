//! Stands in for the API server, the scheduler and a controller. The agent's core makes its real
//! decisions, and this carries them out on the simulated kubelet and server.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use npu_agent_api::Api;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{
    EvictionAnswer, EvictionAttempt, GateCondition, Input, Permit, Pod, PodName, Pods,
    ResourceRequest, Snapshot,
};
use npu_hal_mock::{Machine, Process};
use npu_kubelet::simulator::Kubelet;

use super::screen::Narrator;

pub const RESOURCE: &str = "huawei.com/Ascend910";
const FIRST_PID: i32 = 4000;
const PERMIT: Duration = Duration::from_secs(60);

pub struct Cluster<'a> {
    pub machine: &'a Machine,
    pub kubelet: &'a Kubelet,
    pub narrator: &'a Narrator,
    pub engine: EngineHandle,
    pub reader: NodeReader,
    pub api: Api,
    /// By the name of their workload.
    pub running: RefCell<BTreeMap<String, Running>>,
    pub pods_created: Cell<u32>,
}

pub struct Running {
    pod: Pod,
    chips: Vec<u32>,
}

impl Cluster<'_> {
    /// Creates a pod for the workload. It has a controller and the readiness gate.
    pub async fn start(&self, workload: &str, count: usize) -> Result<()> {
        let number = self.pods_created.get() + 1;
        self.pods_created.set(number);
        let name = format!("{workload}-{number}");
        let mut ids = match self.kubelet.admit(&name, RESOURCE, count).await {
            Ok((ids, _)) => ids,
            // The user may have broken chips meanwhile.
            Err(refusal) => {
                self.narrator.say(format!("pod {name} is refused: {}", refusal.message()));
                return Ok(());
            }
        };
        ids.sort();
        let chips = Vec::from_iter(ids.iter().filter_map(|id| id.rsplit('-').next()?.parse().ok()));
        for &chip in &chips {
            let process = Process { pid: FIRST_PID + chip as i32, memory_mb: 52_000, busy: true };
            self.machine.update_chip(chip, |chip| chip.processes.push(process))?;
        }
        self.narrator.say(format!("pod {name} asks for {count} and gets {}", ids.join(", ")));
        let (container, resource) = ("main".to_owned(), RESOURCE.to_owned());
        let pod = Pod {
            uid: name.clone(),
            name: PodName { namespace: "default".to_owned(), name },
            requests: vec![ResourceRequest { container, resource, count, listed: true }],
            started: true,
            controller: Some("ReplicaSet".to_owned()),
            readiness_gate: Some(GateCondition::Unset),
            ..Pod::default()
        };
        self.running.borrow_mut().insert(workload.to_owned(), Running { pod, chips });
        self.publish_pods().await;
        Ok(())
    }

    /// Ends the workload's pod, if it has one.
    pub async fn stop(&self, workload: &str) -> Result<()> {
        let Some(Running { pod, chips }) = self.running.borrow_mut().remove(workload) else {
            return Ok(());
        };
        for chip in chips {
            self.machine.update_chip(chip, |chip| chip.processes.clear())?;
        }
        self.kubelet.remove(&pod.name.name);
        self.publish_pods().await;
        Ok(())
    }

    async fn publish_pods(&self) {
        let mut pods = Pods::new();
        for Running { pod, .. } in self.running.borrow().values() {
            pods.insert(pod.name.clone(), Arc::new(pod.clone()));
        }
        self.engine.send([Input::Watched(pods.clone())]).await;
        self.api.publish_pods(pods);
        self.engine.request_pod_listing();
    }

    /// Does what each snapshot asks of the cluster. It returns only with an error.
    pub async fn serve_agent(&self) -> Result<()> {
        let mut snapshots = self.reader.snapshot.clone();
        let mut answered = 0;
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let unfit = snapshot.chips.iter().filter(|chip| !chip.offered());
            let mut inputs =
                vec![Input::Withdrawn(unfit.map(|chip| chip.device.id.clone()).collect())];
            // The only node of a cluster is within every limit.
            if snapshot.permit_need.wanted {
                let until = self.reader.clock.now().at + PERMIT;
                inputs.push(Input::Permit(Permit::Granted { until }));
            }
            self.engine.send(inputs).await;
            if self.set_conditions(&snapshot) {
                self.publish_pods().await;
            }
            if let Some(attempt) = &snapshot.evictions.attempt
                && attempt.number > answered
            {
                answered = attempt.number;
                self.evict(attempt).await?;
            }
            snapshots.changed().await?;
        }
    }

    /// Returns whether any pod has changed.
    fn set_conditions(&self, snapshot: &Snapshot) -> bool {
        let mut changed = false;
        for Running { pod, .. } in self.running.borrow_mut().values_mut() {
            let Some(wanted) = snapshot.conditions.get(&pod.uid) else { continue };
            let healthy = wanted.fault.is_none();
            let condition = if healthy { GateCondition::True } else { GateCondition::False };
            if pod.readiness_gate.replace(condition) != Some(condition) {
                changed = true;
                if !healthy {
                    self.narrator.say(format!("pod {} leaves its Service", pod.name.name));
                }
            }
        }
        changed
    }

    async fn evict(&self, attempt: &EvictionAttempt) -> Result<()> {
        let found = self.running.borrow().iter().find_map(|(workload, running)| {
            let is_meant = running.pod.uid == attempt.eviction.uid;
            is_meant.then(|| (workload.clone(), running.chips.len()))
        });
        let answer = if found.is_some() { EvictionAnswer::Accepted } else { EvictionAnswer::Gone };
        self.engine.send([Input::EvictionAnswered(Box::new(attempt.clone()), answer)]).await;
        if let Some((workload, count)) = found.filter(|_| !attempt.dry_run) {
            self.narrator.say(format!("the agent evicts pod {}", attempt.eviction.pod.name));
            self.stop(&workload).await?;
            self.start(&workload, count).await?;
        }
        Ok(())
    }
}
