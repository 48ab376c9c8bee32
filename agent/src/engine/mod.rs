//! The one task that owns the core: it feeds it inputs and time, and carries out what it decides.

mod journal;
mod leases;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{info, warn};

use crate::clock::Clock;
use crate::config::Settings;
use crate::core::{
    Action, Core, Given, Input, Lease, Memory, Moment, Observation, Obstacle, PartitionOrder,
    Policy, ResetOrder, ResetReport, Snapshot, Stamp, Timing, span,
};
use crate::readings::Readings;
use crate::tally::Tallies;
use crate::views::Views;

const QUEUE: usize = 256;
/// The core asks to be woken after little more than one.
const POLLS_TO_STALL: u32 = 2;

enum Message {
    /// Nothing is published between two inputs of one message.
    Inputs(Vec<Input>),
    Act(String, Action, oneshot::Sender<Result<String, String>>),
    Lease(Box<Lease>, oneshot::Sender<Result<Vec<Given>, Obstacle>>),
    Ping(oneshot::Sender<u64>),
}

/// The way in. Sending fails only while the agent shuts down.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    pub async fn send(&self, inputs: impl IntoIterator<Item = Input>) {
        let _ = self.0.send(Message::Inputs(inputs.into_iter().collect())).await;
    }

    async fn ask<T>(
        &self,
        message: impl FnOnce(oneshot::Sender<T>) -> Message,
    ) -> Result<T, String> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send(message(reply)).await;
        replied.await.map_err(|_| "the agent is stopping".to_owned())
    }

    /// Waits until all that was sent before is published, and gives the number of that memory.
    pub async fn ping(&self) -> Result<u64, String> {
        self.ask(Message::Ping).await
    }

    /// Waits until all that was sent before is on disk, or has failed to get there.
    pub async fn stored(&self, views: &Views, patience: Duration) -> Result<(), String> {
        let mut written = views.written.subscribe();
        let outcome = async {
            let revision = self.ping().await?;
            let written = written.wait_for(|it| it.revision >= revision).await;
            written.map_err(|error| error.to_string())?.error.clone().map_or(Ok(()), Err)
        };
        let outcome = tokio::time::timeout(patience, outcome).await;
        outcome.unwrap_or_else(|_| Err("the disk does not answer".to_owned()))
    }

    pub async fn act(&self, chip: String, action: Action) -> Result<String, String> {
        self.ask(|reply| Message::Act(chip, action, reply)).await?
    }
}

pub struct Engine {
    core: Core,
    clock: Clock,
    /// When the core was last told the time.
    awake: Moment,
    messages: mpsc::Receiver<Message>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    readings: watch::Sender<Readings>,
    tallies: watch::Sender<Tallies>,
    timing: Timing,
    memory: watch::Sender<(u64, Memory)>,
    resets: mpsc::UnboundedSender<ResetOrder>,
    partition_orders: mpsc::UnboundedSender<PartitionOrder>,
}

/// The other ends of an engine's channels.
pub struct Links {
    pub inbox: Inbox,
    pub views: Views,
    pub memory: watch::Receiver<(u64, Memory)>,
    pub resets: mpsc::UnboundedReceiver<ResetOrder>,
    pub partition_orders: mpsc::UnboundedReceiver<PartitionOrder>,
}

impl Engine {
    pub fn new(
        settings: &Settings,
        policy: Arc<Policy>,
        memory: Memory,
        clock: Clock,
    ) -> (Self, Links) {
        let timing = settings.timing();
        let (inbox, messages) = mpsc::channel(QUEUE);
        let (orders, resets) = mpsc::unbounded_channel();
        let (changes, partition_orders) = mpsc::unbounded_channel();
        let engine = Self {
            core: Core::new(
                timing,
                settings.mode(),
                &settings.drivers(),
                policy.clone(),
                memory.clone(),
                clock.now(),
            ),
            clock,
            awake: clock.now().at,
            messages,
            snapshot: watch::Sender::default(),
            readings: watch::Sender::default(),
            tallies: watch::Sender::default(),
            timing,
            memory: watch::Sender::new((0, memory)),
            resets: orders,
            partition_orders: changes,
        };
        let views = Views {
            snapshot: engine.snapshot.subscribe(),
            readings: engine.readings.subscribe(),
            tallies: engine.tallies.subscribe(),
            registrations: watch::Sender::default(),
            notices: watch::Sender::default(),
            policy: watch::Sender::new(policy),
            written: watch::Sender::default(),
            pods_changed: Arc::default(),
            counters: Arc::default(),
            probes: watch::Sender::default(),
            program: settings.program,
            registers: settings.registers(),
            http_address: settings.listen,
            clock,
            timing,
        };
        let memory = engine.memory.subscribe();
        (engine, Links { inbox: Inbox(inbox), views, memory, resets, partition_orders })
    }

    pub async fn run(mut self) -> Result<()> {
        let mut batch = Vec::new();
        loop {
            let (deadline, _) = self.decide();
            tokio::select! {
                // Answers that are already waiting come before any time-out.
                biased;
                count = self.messages.recv_many(&mut batch, QUEUE) => if count == 0 { return Ok(()) },
                () = self.clock.reach(deadline) => {}
            }
            batch.drain(..).for_each(|message| self.handle(message));
        }
    }

    /// The time, for the core. It first hears of any stall, as on a starved or paused host, for
    /// which no chip is to blame.
    fn now(&mut self) -> Stamp {
        let (now, poll) = (self.clock.now(), self.timing.poll_interval);
        let away = now.at.since(std::mem::replace(&mut self.awake, now.at));
        if away > poll * POLLS_TO_STALL {
            if away >= self.timing.answer_timeout {
                warn!(time = span(away), "the agent did not get to run");
            }
            // A little always counts, so that a hung chip is found even if every wake is late.
            self.core.handle(Input::Stalled(away - poll / 2), now);
        }
        now
    }

    fn decide(&mut self) -> (Moment, u64) {
        let now = self.now();
        let decision = self.core.advance(now);
        if decision.snapshot != **self.snapshot.borrow() {
            let snapshot = Arc::new(decision.snapshot);
            journal::log_changes(&self.snapshot.send_replace(snapshot.clone()), &snapshot);
        }
        if let Some(memory) = decision.memory {
            self.memory.send_replace((decision.revision, memory));
        }
        if let Some(order) = decision.reset {
            warn!(chip = order.target.0, chips = order.group.len(), channel = ?order.channel, "resetting");
            let _ = self.resets.send(order);
        }
        for order in decision.partitions {
            journal::log_order(&order);
            let _ = self.partition_orders.send(order);
        }
        (decision.deadline, decision.revision)
    }

    fn handle(&mut self, message: Message) {
        let now = self.now();
        match message {
            Message::Ping(reply) => drop(reply.send(self.decide().1)),
            Message::Lease(lease, reply) => {
                let outcome = self.core.lease(*lease, now.at);
                self.decide();
                let _ = reply.send(outcome);
            }
            Message::Act(chip, action, reply) => {
                let outcome = self.core.act(&chip, action, now);
                outcome.iter().for_each(|outcome| info!(outcome, "operator's command"));
                let _ = reply.send(outcome);
            }
            Message::Inputs(inputs) => {
                let snapshot = self.snapshot.borrow().clone();
                for input in inputs {
                    if let Input::Driver(observation) = &input {
                        if let Observation::Reset(
                            ResetReport::Refused(why) | ResetReport::Failed(why),
                        ) = observation
                        {
                            warn!(why, "the reset was not made as asked");
                        }
                        self.readings.send_modify(|readings| readings.record(observation, now.at));
                    }
                    self.tallies
                        .send_modify(|it| it.record(&input, &snapshot, &self.timing, now.at));
                    self.core.handle(input, now);
                }
            }
        }
    }
}
