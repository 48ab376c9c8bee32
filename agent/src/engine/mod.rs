//! The one task that owns the core: it feeds it inputs and time, and publishes what it decides.

mod journal;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{mpsc, oneshot, watch};

use crate::clock::Clock;
use crate::core::{Core, Input, Snapshot, Timing};
use crate::readings::Readings;
use crate::views::Views;

const QUEUE: usize = 256;

enum Message {
    /// Nothing is published between two inputs of one message.
    Inputs(Vec<Input>),
    Ping(oneshot::Sender<()>),
}

/// The way in. Sending fails only while the agent shuts down.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    pub async fn send(&self, inputs: impl IntoIterator<Item = Input>) {
        let _ = self.0.send(Message::Inputs(inputs.into_iter().collect())).await;
    }

    /// Returns once the engine has worked through all that was sent before.
    pub async fn ping(&self) -> bool {
        let (reply, replied) = oneshot::channel();
        self.0.send(Message::Ping(reply)).await.is_ok() && replied.await.is_ok()
    }
}

pub struct Engine {
    core: Core,
    clock: Clock,
    messages: mpsc::Receiver<Message>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    readings: watch::Sender<Readings>,
}

impl Engine {
    pub fn new(timing: Timing) -> (Self, Inbox, Views) {
        let (inbox, messages) = mpsc::channel(QUEUE);
        let engine = Self {
            core: Core::new(timing),
            clock: Clock::start(),
            messages,
            snapshot: watch::Sender::default(),
            readings: watch::Sender::default(),
        };
        let views = Views {
            snapshot: engine.snapshot.subscribe(),
            readings: engine.readings.subscribe(),
            registrations: watch::Sender::default(),
            counters: Arc::default(),
            clock: engine.clock,
            timing,
        };
        (engine, Inbox(inbox), views)
    }

    pub async fn run(mut self) -> Result<()> {
        let mut batch = Vec::new();
        loop {
            let (snapshot, deadline) = self.core.advance(self.clock.now());
            if snapshot != **self.snapshot.borrow() {
                let snapshot = Arc::new(snapshot);
                journal::log_changes(&self.snapshot.send_replace(snapshot.clone()), &snapshot);
            }
            tokio::select! {
                // Answers that are already waiting come before any time-out.
                biased;
                count = self.messages.recv_many(&mut batch, QUEUE) => if count == 0 { return Ok(()) },
                () = self.clock.reach(deadline) => {}
            }
            batch.drain(..).for_each(|message| self.handle(message));
        }
    }

    fn handle(&mut self, message: Message) {
        let now = self.clock.now();
        match message {
            Message::Ping(reply) => drop(reply.send(())),
            Message::Inputs(inputs) => {
                for input in inputs {
                    if let Input::Driver(observation) = &input {
                        self.readings.send_modify(|readings| readings.record(observation, now.at));
                    }
                    self.core.handle(input, now);
                }
            }
        }
    }
}
