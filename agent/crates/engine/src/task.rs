//! The one task that owns the core. It gives the core inputs and the time, and publishes its output.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use npu_agent_core::{Core, CoreConfig};
use npu_agent_model::{
    BackendKind, ChipView, Input, Mode, Moment, Observation, PartitionCommand, Policy, Program,
    Rates, Readings, Recovery, ResetCommand, ResetReport, Snapshot, Timestamp, Timing, Transition,
    format_duration,
};
use npu_agent_state::PersistedState;
use tokio::sync::{broadcast, mpsc, watch};
use tracing::warn;

use crate::clock::Clock;
use crate::command_text::{describe_error, describe_outcome};
use crate::decision::Decision;
use crate::derived::DerivedMetrics;
use crate::handle::{EngineError, EngineHandle, Message, Written};
use crate::lease_call::UnconfirmedLeases;
use crate::log;
use crate::reader::NodeReader;
use crate::shown::{RuntimeHolder, ShownSnapshot};
use crate::store::PendingState;

const QUEUED_MESSAGES: usize = 256;
const QUEUED_TRANSITION_BATCHES: usize = 64;
const QUEUED_DECISIONS: usize = 256;

pub struct EngineConfig {
    pub timing: Timing,
    pub mode: Mode,
    pub recovery: Recovery,
    pub drivers: Vec<BackendKind>,
    pub program: Program,
    /// Whether chips are to be offered to a kubelet.
    pub registers: bool,
    pub http_address: SocketAddr,
}

pub struct Engine {
    core: Core,
    clock: Clock,
    timing: Timing,
    rates: watch::Receiver<Rates>,
    /// When the core was last told the time.
    last_run: Moment,
    messages: mpsc::Receiver<Message>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    transitions: broadcast::Sender<Arc<[Transition]>>,
    decisions: broadcast::Sender<Arc<Decision>>,
    readings: watch::Sender<Readings>,
    derived: watch::Sender<DerivedMetrics>,
    runtime_holders: watch::Receiver<Option<Vec<RuntimeHolder>>>,
    policy: watch::Sender<Arc<Policy>>,
    state: watch::Sender<PendingState>,
    written: watch::Receiver<Written>,
    unconfirmed: UnconfirmedLeases,
    resets: mpsc::UnboundedSender<ResetCommand>,
    partition_commands: mpsc::UnboundedSender<PartitionCommand>,
}

/// The other ends of an engine's channels.
pub struct Links {
    pub handle: EngineHandle,
    pub reader: NodeReader,
    pub state: watch::Receiver<PendingState>,
    pub resets: mpsc::UnboundedReceiver<ResetCommand>,
    pub partition_commands: mpsc::UnboundedReceiver<PartitionCommand>,
    /// Takes each change of the choice of metrics.
    pub rates: watch::Sender<Rates>,
}

/// What the engine needs to remember of the core's output.
struct Decided {
    deadline: Moment,
    revision: u64,
}

impl Engine {
    pub fn new(
        config: EngineConfig,
        policy: Arc<Policy>,
        state: PersistedState,
        clock: Clock,
    ) -> (Self, Links) {
        let EngineConfig { timing, mode, recovery, drivers, program, registers, http_address } =
            config;
        let (message_sender, messages) = mpsc::channel(QUEUED_MESSAGES);
        let (reset_sender, resets) = mpsc::unbounded_channel();
        let (partition_sender, partition_commands) = mpsc::unbounded_channel();
        let handle = EngineHandle::new(message_sender);
        let now = clock.now();
        let rates = watch::Sender::new(timing.rates);
        // The choice of metrics can change at any time, and it never slows what the core needs.
        let usual_timing = Timing { rates: Rates::USUAL, ..timing };
        let core_config = CoreConfig { timing: usual_timing, mode, recovery, drivers };
        let engine = Self {
            core: Core::new(core_config, policy.clone(), state.clone(), now),
            clock,
            timing,
            rates: rates.subscribe(),
            last_run: now.at,
            messages,
            snapshot: watch::Sender::default(),
            transitions: broadcast::Sender::new(QUEUED_TRANSITION_BATCHES),
            decisions: broadcast::Sender::new(QUEUED_DECISIONS),
            readings: watch::Sender::default(),
            derived: watch::Sender::default(),
            runtime_holders: handle.activity.runtime_holders.subscribe(),
            policy: watch::Sender::new(policy),
            state: watch::Sender::new(PendingState::new(state)),
            written: handle.written.subscribe(),
            unconfirmed: UnconfirmedLeases::default(),
            resets: reset_sender,
            partition_commands: partition_sender,
        };
        let reader = NodeReader {
            started: Duration::from_millis(now.unix_ms),
            snapshot: engine.snapshot.subscribe(),
            readings: engine.readings.subscribe(),
            derived: engine.derived.subscribe(),
            policy: engine.policy.subscribe(),
            problems: handle.problems.subscribe(),
            registrations: handle.activity.registrations.subscribe(),
            probe_pids: handle.activity.probe_pids.subscribe(),
            runtime_holders: handle.activity.runtime_holders.subscribe(),
            counters: handle.activity.counters.clone(),
            transitions: engine.transitions.clone(),
            decisions: engine.decisions.clone(),
            recovery,
            program,
            registers,
            http_address,
            clock,
            timing,
            rates: rates.subscribe(),
        };
        let state = engine.state.subscribe();
        (engine, Links { handle, reader, state, resets, partition_commands, rates })
    }

    pub async fn run(mut self) -> Result<()> {
        let mut batch = Vec::new();
        loop {
            let deadline = self.decide().deadline;
            tokio::select! {
                // Answers that are already waiting must be seen before any time-out.
                biased;
                count = self.messages.recv_many(&mut batch, QUEUED_MESSAGES) => {
                    if count == 0 {
                        return Ok(());
                    }
                }
                Ok(()) = self.written.changed() => self.written.mark_changed(),
                () = self.clock.reach(deadline) => {}
            }
            if self.written.has_changed().unwrap_or(false) {
                self.note_written();
            }
            for message in batch.drain(..) {
                self.handle(message);
            }
        }
    }

    /// The time to give the core. If the agent has not run for a while, as on a starved or paused
    /// host, the core is told so first, so that it does not blame the chips for the silence.
    fn now(&mut self) -> Timestamp {
        let (now, intervals) = (self.clock.now(), self.timing.intervals());
        let gap = now.at.since(self.last_run);
        self.last_run = now.at;
        if gap > intervals.stall {
            if gap >= self.timing.answer_timeout {
                warn!(time = format_duration(gap), "the agent did not get to run");
            }
            self.core.handle(Input::Stalled(gap - intervals.stall_counted), now);
        }
        now
    }

    fn decide(&mut self) -> Decided {
        let now = self.now();
        let output = self.core.advance(now);
        // The core returns the same `Arc` for as long as nothing changes.
        let is_new = !Arc::ptr_eq(&output.snapshot, &self.snapshot.borrow());
        if is_new {
            self.snapshot.send_replace(output.snapshot.clone());
        }
        self.record_faults(&output.snapshot, now.at);
        for transition in &output.transitions {
            log::transition(transition, &self.timing);
        }
        if is_new || !output.transitions.is_empty() || output.reset.is_some() {
            let (snapshot, reset) = (output.snapshot, output.reset.clone());
            let transitions = output.transitions.as_slice().into();
            // This fails in the exporter, which keeps no history.
            let _ = self.decisions.send(Arc::new(Decision { now, snapshot, transitions, reset }));
        }
        if !output.transitions.is_empty() {
            // This fails if nothing is subscribed, as without an API server.
            let _ = self.transitions.send(output.transitions.into());
        }
        if let Some(state) = output.state {
            self.state.send_modify(|pending| pending.update(output.revision, state));
        }
        // The probe's supervisor receives these until the agent stops.
        if let Some(command) = output.reset {
            log::reset_command(&command);
            let _ = self.resets.send(command);
        }
        for command in output.partitions {
            log::partition_command(&command);
            let _ = self.partition_commands.send(command);
        }
        Decided { deadline: output.deadline, revision: output.revision }
    }

    fn record_faults(&self, snapshot: &Arc<Snapshot>, now: Moment) {
        self.derived.send_modify(|derived| {
            derived.recent_faults.expire(now);
            if snapshot.chips.iter().any(ChipView::must_leave) {
                // As in all metrics, a container that only the runtime names counts as a pod.
                let listed = self.runtime_holders.borrow();
                let shown = ShownSnapshot::new(snapshot.clone(), listed.as_deref(), Program::Agent);
                derived.recent_faults.record(&shown.snapshot, &self.policy.borrow(), now);
            }
        });
    }

    /// Tells the core how the latest write went.
    fn note_written(&mut self) {
        let Written { attempted, error } = self.written.borrow_and_update().clone();
        let now = self.now();
        self.core.handle(Input::Stored(error.map_or(Ok(attempted.state), Err)), now);
    }

    /// A reply is dropped if its caller has stopped waiting.
    fn handle(&mut self, message: Message) {
        let now = self.now();
        match message {
            Message::Ping(reply) => {
                let _ = reply.send(self.decide().revision);
            }
            Message::Lease(call, lease, reply) => {
                // An earlier message of this batch may have ended the lease.
                self.decide();
                let now = self.now();
                let exists = self.snapshot.borrow().leases.contains_key(&lease.key);
                self.unconfirmed.asked(call, &lease.key, exists);
                let outcome = self.core.lease(*lease, now.at);
                self.decide();
                let _ = reply.send(outcome);
            }
            Message::CallEnded(call, confirmed) => {
                for key in self.unconfirmed.call_ended(call, &confirmed) {
                    self.core.handle(Input::LeaseEnded(key), now);
                }
            }
            Message::Act(chip, action, reply) => {
                let _ = reply.send(match self.core.act(&chip, action, now) {
                    Ok(outcome) => Ok(describe_outcome(&outcome, &self.timing)),
                    Err(error) => Err(EngineError::Refused(describe_error(&error))),
                });
            }
            Message::Inputs(inputs) => {
                let snapshot = self.snapshot.borrow().clone();
                for input in inputs {
                    self.record(&input, &snapshot, now.at);
                    self.core.handle(input, now);
                }
            }
        }
    }

    /// Publishes the parts of an input that do not go through the core.
    fn record(&self, input: &Input, snapshot: &Snapshot, now: Moment) {
        let measured = match input {
            Input::Driver(Observation::Sample(.., uptime)) => self.clock.at(*uptime).min(now),
            _ => now,
        };
        match input {
            Input::Policy(policy) => {
                self.policy.send_replace(policy.clone());
            }
            Input::Driver(Observation::Reset(
                ResetReport::Refused(why) | ResetReport::Failed(why),
            )) => warn!(why, "the reset was not made as asked"),
            Input::Driver(observation) => {
                self.readings.send_modify(|readings| readings.record(observation, measured));
            }
            _ => {}
        }
        let timing = Timing { rates: *self.rates.borrow(), ..self.timing };
        self.derived.send_modify(|derived| derived.record(input, snapshot, &timing, measured));
    }
}
