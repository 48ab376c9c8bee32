//! Writes the condition that the core wants for each pod with the agent's readiness gate.
//!
//! A pod on a faulty chip is still in its Service until this write lands. So there is no pause to
//! gather changes, and each pod has its own request and back-off.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::Result;
use k8s_openapi::api::core::v1 as k8s;
use kube::api::Patch;
use npu_agent_api::status::{FORBIDDEN, NOT_FOUND};
use npu_agent_api::{Api, retries};
use npu_agent_engine::Backoff;
use npu_agent_model::{CHIPS_HEALTHY, GateCondition, Pod, PodName, WantedCondition};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::condition::message;
use crate::context::{Context, patch_options};

const PURPOSE: &str = "set pods' readiness gates";
const ADVICE: &str = "a pod with the gate npu-agent.io/chips-healthy cannot become ready until the agent may patch pods/status: set the chart's value readinessGate to true";
/// A server may allow only 100 requests at once on the connection, which all writers share.
const MAX_IN_FLIGHT: usize = 32;

pub async fn reconcile_gates(context: Context) -> Result<Infallible> {
    let mut changes = context.api.changes();
    let mut writer = GateWriter { context, gates: BTreeMap::new(), writes: JoinSet::new() };
    loop {
        writer.start_writes();
        if writer.gates.is_empty() && writer.writes.is_empty() {
            changes.next_pods().await?;
            continue;
        }
        let next_check = writer.gates.values().filter_map(|gate| gate.check_at).min();
        tokio::select! {
            changed = changes.next() => changed?,
            Some(ended) = writer.writes.join_next() => writer.record(ended?),
            () = sleep_until(next_check.unwrap_or_else(Instant::now)), if next_check.is_some() => {}
        }
    }
}

struct GateWriter {
    context: Context,
    /// By the pod's UID.
    gates: BTreeMap<String, Gate>,
    writes: JoinSet<EndedWrite>,
}

#[derive(Clone)]
struct Write {
    /// As in [`WantedCondition`].
    fault: Option<String>,
    /// The condition's `lastTransitionTime`, if this write changes its status.
    changed_at: Option<String>,
}

struct EndedWrite {
    uid: String,
    write: Write,
    succeeded: bool,
}

struct Gate {
    /// Its own, so that a failed write is this pod's problem and ends with the pod.
    api: Api,
    in_flight: bool,
    /// The last write that succeeded.
    written: Option<Write>,
    /// The watch has had time to show `written`, and has shown it.
    confirmed: bool,
    /// The last write, whatever came of it.
    attempted: Option<Write>,
    /// `attempted` is not sent again before this time.
    check_at: Option<Instant>,
    backoff: Backoff,
}

impl GateWriter {
    fn start_writes(&mut self) {
        let Context { api, reader, .. } = &self.context;
        let (pods, snapshot) = (api.pods().unwrap_or_default(), reader.current());
        let mut earlier = std::mem::take(&mut self.gates);
        let mut due = Vec::new();
        for pod in pods.values() {
            let Some(watched) = pod.readiness_gate else { continue };
            let mut gate = earlier.remove(&pod.uid).unwrap_or_else(|| Gate::new(api.scoped()));
            let wanted = snapshot.conditions.get(&pod.uid);
            let write = gate.next_write(wanted, watched, || self.context.now());
            due.extend(write.map(|write| (pod, write)));
            self.gates.insert(pod.uid.clone(), gate);
        }
        // Pods that must leave their Service go first.
        due.sort_by_key(|(_, write)| write.fault.is_none());
        for (pod, write) in due.into_iter().take(MAX_IN_FLIGHT - self.writes.len()) {
            self.start(pod, write);
        }
    }

    fn start(&mut self, pod: &Pod, write: Write) {
        let Some(gate) = self.gates.get_mut(&pod.uid) else { return };
        gate.in_flight = true;
        let (api, uid) = (gate.api.clone(), pod.uid.clone());
        let request =
            patch_status(self.context.client.clone(), pod.name.clone(), write.patch(&uid));
        self.writes.spawn(async move {
            let succeeded = api.write(PURPOSE, request).await.is_ok();
            EndedWrite { uid, write, succeeded }
        });
    }

    fn record(&mut self, EndedWrite { uid, write, succeeded }: EndedWrite) {
        let Some(gate) = self.gates.get_mut(&uid) else { return };
        gate.in_flight = false;
        gate.attempted = Some(write.clone());
        let pause = if succeeded {
            gate.written = Some(write);
            gate.confirmed = false;
            gate.backoff.reset();
            self.context.object_poll()
        } else {
            gate.backoff.jittered()
        };
        gate.check_at = Some(Instant::now() + pause);
    }
}

impl Gate {
    fn new(api: Api) -> Self {
        Self {
            api,
            in_flight: false,
            written: None,
            confirmed: false,
            attempted: None,
            check_at: None,
            backoff: retries(),
        }
    }

    fn next_write(
        &mut self,
        wanted: Option<&WantedCondition>,
        watched: GateCondition,
        now: impl FnOnce() -> String,
    ) -> Option<Write> {
        self.check_at.take_if(|time| *time <= Instant::now());
        if self.in_flight {
            return None;
        }
        let is_shown = self.written.as_ref().is_some_and(|write| write.status() == watched);
        self.confirmed |= is_shown && self.check_at.is_none();
        let Some(write) = wanted.and_then(|wanted| self.difference(wanted, watched, now)) else {
            self.api.not_needed(PURPOSE);
            return None;
        };
        let is_repeat = self.attempted.as_ref().is_some_and(|last| last.fault == write.fault);
        (!is_repeat || self.check_at.is_none()).then_some(write)
    }

    /// A condition that an earlier agent wrote is left alone while its status is right.
    fn difference(
        &self,
        wanted: &WantedCondition,
        watched: GateCondition,
        now: impl FnOnce() -> String,
    ) -> Option<Write> {
        let write = Write { fault: wanted.fault.clone(), changed_at: None };
        // The watch can lag behind the agent's own write.
        let unconfirmed = self.written.as_ref().filter(|_| !self.confirmed);
        if write.status() != unconfirmed.map_or(watched, Write::status) {
            return Some(Write { changed_at: Some(now()), ..write });
        }
        let has_new_message = |last: &Write| last.fault.is_some() && last.fault != write.fault;
        if self.written.as_ref().is_some_and(has_new_message) {
            return Some(write);
        }
        // Either the watch still lags, or something else has changed the condition since.
        unconfirmed.filter(|last| last.status() != watched).cloned()
    }
}

impl Write {
    fn status(&self) -> GateCondition {
        if self.fault.is_some() { GateCondition::False } else { GateCondition::True }
    }

    /// A strategic patch. With the UID, it cannot land on a later pod of the same name.
    fn patch(&self, uid: &str) -> Value {
        let (status, reason, message) = match &self.fault {
            Some(fault) => ("False", "ChipFaulty", message(std::slice::from_ref(fault))),
            None => ("True", "ChipsHealthy", "none of the pod's chips is faulty".to_owned()),
        };
        let mut condition =
            json!({"type": CHIPS_HEALTHY, "status": status, "reason": reason, "message": message});
        if let Some(time) = &self.changed_at {
            condition["lastTransitionTime"] = json!(time);
        }
        json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}})
    }
}

/// A pod that has gone, or has been replaced under its name, counts as done.
async fn patch_status(client: kube::Client, pod: PodName, patch: Value) -> kube::Result<()> {
    let pods = kube::Api::<k8s::Pod>::namespaced(client, &pod.namespace);
    match pods.patch_status(&pod.name, &patch_options(), &Patch::Strategic(patch)).await {
        Err(kube::Error::Api(status))
            if status.code == NOT_FOUND || status.message.contains("metadata.uid") =>
        {
            Ok(())
        }
        Err(kube::Error::Api(mut status)) if status.code == FORBIDDEN => {
            // The start of the server's message names the pod, which would make a line for each.
            let why = status.message.split_once("is forbidden: ").map(|(_, why)| why);
            status.message = format!("{}; {ADVICE}", why.unwrap_or(&status.message));
            Err(kube::Error::Api(status))
        }
        outcome => outcome.map(drop),
    }
}
