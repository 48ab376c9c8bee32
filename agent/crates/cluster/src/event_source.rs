//! Turns the core's transitions into Events: one for each change of a chip's verdict, on the node
//! and on each pod that has a part of the chip, one for each new or moved chip and each failed
//! acceptance test, and one on the pod for each eviction and for each thing that holds it back.
//! A reason that only reports gets one too, within the bounds of [`ReportLimit`].

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use npu_agent_api::Api;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Cause, ChipView, PodName, Reason, TestOutcome, Transition, Verdict, pods};
use npu_hal::DeviceId;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::config::ClusterConfig;
use crate::event::PendingEvent;
use crate::event_file::EventFile;
use crate::event_queue::EventQueue;
use crate::report_limit::ReportLimit;

/// Fills the queue, first with the Events that the last agent left. It needs no API server.
pub async fn collect_events(
    config: Arc<ClusterConfig>,
    api: Api,
    reader: NodeReader,
    queue: EventQueue,
    engine: EngineHandle,
) -> Result<Infallible> {
    // Chips that have moved are found as soon as the driver is open, so subscribe first.
    let transitions = reader.transitions();
    let file = EventFile::open(&config.state_dir).await;
    let mut announced = BTreeMap::new();
    for event in file.events() {
        announced.extend(event.verdict().map(|verdict| (event.chip.clone(), verdict)));
    }
    queue.add(file.events().to_vec());
    let source = EventSource {
        api,
        reader,
        queue: &queue,
        announced,
        paused: BTreeSet::new(),
        reports: ReportLimit::default(),
    };
    tokio::select! {
        ended = source.watch(transitions) => ended,
        ended = file.follow(&queue, config.timing.intervals().event_file_pause, &engine) => ended,
    }
}

struct EventSource<'a> {
    api: Api,
    reader: NodeReader,
    queue: &'a EventQueue,
    /// The verdict in each chip's latest Event.
    announced: BTreeMap<DeviceId, Verdict>,
    /// The chips that are paused, or have not been checked since.
    paused: BTreeSet<DeviceId>,
    reports: ReportLimit,
}

impl EventSource<'_> {
    async fn watch(mut self, mut transitions: Receiver<Arc<[Transition]>>) -> Result<Infallible> {
        loop {
            let batch = match transitions.recv().await {
                Ok(batch) => batch,
                // Go on from the snapshot, which is newer than the batches that are left.
                Err(RecvError::Lagged(_)) => {
                    transitions = transitions.resubscribe();
                    for chip in &self.reader.current().chips {
                        self.announce(chip);
                        for reason in &chip.reasons {
                            self.report(&chip.device.id, reason, &pods(&chip.holders));
                        }
                    }
                    continue;
                }
                Err(closed @ RecvError::Closed) => return Err(closed.into()),
            };
            let now = self.reader.clock.now();
            for transition in batch.iter() {
                match transition {
                    Transition::VerdictChanged { chip, .. } => self.announce(chip),
                    Transition::ReasonBegan { chip, reason, pods } => {
                        self.report(chip, reason, pods)
                    }
                    Transition::CardChanged(change) => {
                        self.queue.add(vec![PendingEvent::for_card(change, now)]);
                    }
                    Transition::Paused(paused) => {
                        self.queue.add(vec![PendingEvent::for_pause(*paused, now)]);
                    }
                    Transition::TestEnded { chip, result }
                        if result.outcome == TestOutcome::Failed =>
                    {
                        self.queue.add(vec![PendingEvent::for_failed_test(chip, result)]);
                    }
                    Transition::Evicted(eviction) => {
                        self.queue.add(vec![PendingEvent::for_eviction(eviction, now)]);
                    }
                    Transition::WouldEvict(eviction) => {
                        self.queue.add(vec![PendingEvent::for_dry_run(eviction, now)]);
                    }
                    Transition::EvictionHeld(eviction, hold) => {
                        self.queue.add(vec![PendingEvent::for_hold(eviction, hold, now)]);
                    }
                    // A chip can go from paused to withheld for another reason, with the same verdict.
                    Transition::ReasonEnded { chip, .. } if self.paused.contains(chip) => {
                        if let Some(chip) = self.reader.current().chip(chip) {
                            self.announce(chip);
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    fn report(&mut self, chip: &DeviceId, reason: &Reason, pods: &[PodName]) {
        if self.reports.admit(chip, reason, self.reader.clock.now().at) {
            let known_pods = self.api.pods();
            self.queue.add(PendingEvent::for_report(chip, reason, pods, known_pods.as_ref()));
        }
    }

    fn announce(&mut self, chip: &ChipView) {
        let id = &chip.device.id;
        let has = |cause: Cause| chip.reasons.iter().any(|reason| reason.cause == cause);
        // A pause has one Event for the whole node.
        if has(Cause::Paused) || (has(Cause::Unchecked) && self.paused.contains(id)) {
            self.paused.insert(id.clone());
            return;
        }
        self.paused.remove(id);
        let before = self.announced.insert(chip.device.id.clone(), chip.verdict());
        if before.unwrap_or(Verdict::Fit) != chip.verdict() {
            let pods = self.api.pods();
            self.queue.add(PendingEvent::all_for(chip, pods.as_ref(), self.reader.clock.now()));
        }
    }
}
