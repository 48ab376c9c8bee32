//! Keeps a driver's chips served by a working probe. A successor starts beside the probe that it
//! replaces, and takes over only once it has heard from the chips, so that a slow or failed start
//! costs no chip its answers.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, bail};
use npu_hal::{Device, DeviceId};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::ProbeConfig;
use super::drivers::is_absent;
use super::open_probes::{OpenProbes, Role};
use super::orders::{Order, unanswered};
use super::problems::Problems;
use super::process::{Probe, next_of};
use npu_agent_engine::Backoff;
use crate::config::Settings;
use npu_agent_model::{
    ReportedHealth, BackendKind, DriverState, DriverView, Input, Observation, PartitionCommand, ResetCommand,
    ResetReport, Discovery, ReopenReason,
};
use npu_agent_engine::EngineHandle;
use npu_agent_engine::NodeReader;

/// Killed probes that may be stuck in the kernel before no new one is started.
const MAX_UNKILLABLE: usize = 3;
/// With the default time-out this is 2 minutes: one request to a dead chip can take one.
const TIMEOUTS_TO_OPEN: u32 = 12;
/// A probe that lived this long did not die of starting.
const STABLE: Duration = Duration::from_secs(60);
/// How often a host with nothing to serve is looked at again.
const POLLS_PER_LOOK: u32 = 5;
const POLLS_PER_RESCAN: u32 = 10;
const REPLACED: &str = "the driver's process was replaced";

/// What the core can ask to be done to chips.
pub enum Change {
    Reset(ResetCommand),
    Partition(PartitionCommand),
}

struct Supervisor {
    driver: BackendKind,
    settings: Settings,
    engine: EngineHandle,
    reader: NodeReader,
    problems: Problems,
    open: OpenProbes,
    opening: Option<Probe>,
    /// What the opening probe has said so far.
    held_back: Vec<Observation>,
    dying: JoinSet<()>,
    trouble: Option<ReopenReason>,
    /// Whether every chip of the retained probe answered in the last snapshot.
    left_out_answered: bool,
    next_start: Instant,
    next_rescan: Instant,
    after_failure: Backoff,
    after_trouble: Backoff,
    ever_opened: bool,
    absent: bool,
    /// The partition orders that the serving probe has not answered.
    in_flight: Vec<PartitionCommand>,
    last_order: Instant,
}

pub async fn run(
    driver: BackendKind,
    settings: Settings,
    mut orders: mpsc::UnboundedReceiver<Change>,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    let mut snapshots = reader.snapshot.clone();
    let poll = settings.poll_interval;
    let open_limit = settings.answer_timeout * TIMEOUTS_TO_OPEN;
    let mut this = Supervisor {
        problems: Problems::new(driver, reader.clone()),
        open: OpenProbes::default(),
        opening: None,
        held_back: Vec::new(),
        dying: JoinSet::new(),
        trouble: None,
        left_out_answered: false,
        next_start: Instant::now(),
        next_rescan: Instant::now(),
        after_failure: Backoff::new(Duration::from_millis(50), settings.answer_timeout / 2),
        after_trouble: Backoff::new(poll * 2, poll * 60),
        ever_opened: false,
        absent: false,
        driver,
        in_flight: Vec::new(),
        last_order: Instant::now(),
        settings,
        engine,
        reader,
    };
    loop {
        this.promote_if_ready().await;
        let (may_start, needs_rescan) = (this.may_start(), this.needs_rescan());
        let start_time = this.start_time();
        let overdue = this.opening.as_ref().map(|probe| probe.started + open_limit);
        tokio::select! {
            (role, observation) = this.open.next() => match observation {
                Some(observation) => this.hear(role, observation).await,
                None => this.lose(role).await,
            },
            observation = next_of(&mut this.opening) => this.hear_opening(observation).await?,
            () = this.problems.follow_readings() => {}
            () = sleep_until(this.next_rescan), if needs_rescan => this.rescan().await,
            () = sleep_until(start_time), if may_start => this.start().await,
            () = sleep_until(overdue.unwrap_or(this.next_start)), if overdue.is_some() => {
                let limit = humantime::format_duration(open_limit);
                this.fail_opening(format!("the driver did not open within {limit}")).await;
            }
            changed = snapshots.changed() => {
                changed?;
                this.follow_snapshot().await;
            }
            Some(order) = orders.recv() => match order {
                Change::Reset(order) => this.reset(order).await,
                Change::Partition(order) => this.change_partition(order).await,
            },
            Some(_) = this.dying.join_next() => {}
        }
    }
}

impl Supervisor {
    fn may_start(&self) -> bool {
        let wanted = self.reopen_reason.is_some()
            || !self.open.left_out().is_empty() && self.view_says(|view| !view.mid_reset);
        self.opening.is_none()
            && match self.open.serving {
                // Optional restarts are skipped while a killed probe is stuck in the kernel, so
                // that a crash can still be handled.
                Some(_) => wanted && self.dying.is_empty(),
                None => self.dying.len() < MAX_UNKILLABLE,
            }
    }

    async fn follow_snapshot(&mut self) {
        let (snapshot, view) = (self.reader.current(), self.view());
        self.problems.update();
        let answers = |id| snapshot.chip(id).is_some_and(|chip| chip.reported != ReportedHealth::Unknown);
        let left_out = self.open.left_out();
        let answered = !left_out.is_empty() && left_out.iter().all(answers);
        let came_back = answered && !self.left_out_answered;
        let urgent = matches!(view.reopen_reason, Some(ReopenReason::Outdated(_) | ReopenReason::AfterReset));
        let new_trouble = (self.reopen_reason.is_none() || urgent) && view.reopen_reason != self.reopen_reason;
        if (new_trouble || came_back) && self.open.serving.is_some() {
            self.after_trouble.reset();
            self.next_start = Instant::now() + self.after_trouble.next_delay();
        }
        (self.reopen_reason, self.left_out_answered) = (view.reopen_reason, answered);
        // The core has given up on the reset. If it went on later, it would hit chips in service.
        if let Some(role) = self.open.resetting().filter(|_| !view.reset_in_flight) {
            self.lose(role).await;
        }
    }

    async fn reset(&mut self, order: ResetCommand) {
        // It would take over in mid-reset, and its init must not run beside one.
        self.drop_opening();
        if let Err(why) = self.order(&order.group.clone(), Order::Reset(order)).await {
            self.engine.send([Input::Driver(Observation::Reset(ResetReport::Refused(why)))]).await;
        }
    }

    fn needs_rescan(&self) -> bool {
        self.open.serving.is_some() && self.view_says(|view| !view.off_bus.is_empty())
    }

    async fn rescan(&mut self) {
        self.next_rescan = Instant::now() + self.settings.poll_interval * POLLS_PER_RESCAN;
        let chips = self.view().off_bus;
        let ids: Vec<_> = chips.iter().map(|device| device.id.clone()).collect();
        let devices = chips.iter().map(|device| Device::clone(device)).collect();
        let _ = self.order(&ids, Order::Rescan(devices)).await;
    }

    /// A successor that took over in mid-call would leave its outcome in doubt, so only a call
    /// that hangs is cut short.
    fn start_time(&self) -> Instant {
        let patience = self.last_order + self.settings.answer_timeout;
        if self.in_flight.is_empty() { self.next_start } else { self.next_start.max(patience) }
    }

    async fn order(&mut self, chips: &[DeviceId], order: Order) -> Result<(), String> {
        let probe = self.open.responsible_for(chips).ok_or("the driver is not open")?;
        probe.order(&order).await.map_err(|error| error.to_string())
    }

    async fn change_partition(&mut self, order: PartitionCommand) {
        self.in_flight.push(order.clone());
        match self.order(&[order.chip().clone()], Order::Partition(order)).await {
            Ok(()) => {
                // What a successor has listed would be stale.
                self.drop_opening();
                self.last_order = Instant::now();
            }
            Err(why) => self.abandon_orders(&why).await,
        }
    }

    async fn abandon_orders(&mut self, why: &str) {
        let answers = self.in_flight.drain(..).flat_map(|order| unanswered(order, why));
        self.engine.send(answers.map(Input::Driver)).await;
    }

    async fn hear(&mut self, role: Role, observation: Observation) {
        if matches!(observation, Observation::Discovery(_)) {
            let needless = self.open.review().await;
            self.close(needless, REPLACED).await;
            return self.send_roster().await;
        }
        if !self.open.concerns(role, &observation) {
            return;
        }
        if matches!(observation, Observation::PartitionDone(..)) {
            self.drop_opening();
        }
        self.forward(vec![observation]).await;
    }

    async fn send_roster(&mut self) {
        let roster = self.open.roster().map(Observation::Discovery);
        self.forward(Vec::from_iter(roster)).await;
    }

    /// Hands observations to the core, as one message.
    async fn forward(&mut self, observations: Vec<Observation>) {
        for observation in &observations {
            self.problems.observe(observation);
            if let Observation::PartitionDone(order, _) = observation
                && let Some(at) = self.in_flight.iter().position(|it| it == order)
            {
                self.in_flight.remove(at);
            }
        }
        self.engine.send(observations.into_iter().map(Input::Driver)).await;
    }

    fn drop_opening(&mut self) {
        let opening = self.opening.take();
        self.retire(opening);
        self.held_back.clear();
    }

    fn view(&self) -> DriverView {
        self.reader.current().driver(self.driver)
    }

    /// Unlike [`Self::view`] it copies nothing, since it runs for each observation.
    fn view_says(&self, test: impl FnOnce(&DriverView) -> bool) -> bool {
        self.reader.snapshot.borrow().drivers.get(&self.driver).is_some_and(test)
    }

    /// Chips that vanish are a failure, until an operator has released them.
    fn nothing_to_serve(&self) -> bool {
        self.reader.current().chips_under(self.driver).next().is_none()
            && is_absent(self.driver, &self.settings)
    }

    async fn start(&mut self) {
        let absent = self.nothing_to_serve();
        if std::mem::replace(&mut self.absent, absent) != absent {
            let state = if absent { DriverState::Absent } else { DriverState::Opening };
            self.engine.send([Input::DriverNotOpen(self.driver, state)]).await;
        }
        if absent {
            for role in [Role::Serving, Role::Retained] {
                let probe = self.open.take(role);
                self.retire(probe);
            }
            self.publish_pid();
            self.next_start = Instant::now() + self.settings.poll_interval * POLLS_PER_LOOK;
            return;
        }
        match Probe::spawn(&ProbeConfig::for_driver(
            self.driver,
            &self.settings,
            self.view().checking_boot,
        )) {
            Ok(probe) => self.opening = Some(probe),
            Err(error) => {
                self.fail_opening(format!("cannot start the driver's process: {error:#}")).await
            }
        }
    }

    async fn hear_opening(&mut self, observation: Option<Observation>) -> Result<()> {
        match observation {
            // Later, it costs only the chip in question.
            Some(Observation::Conflict(why)) if !self.ever_opened => bail!(why),
            Some(Observation::Unavailable(why)) => self.fail_opening(why).await,
            Some(Observation::Discovery(_)) => {}
            // It gives the chips more time, which they need now.
            Some(slow @ Observation::Slow(_)) => self.forward(vec![slow]).await,
            // While both probes report, the same news from each would count twice.
            Some(event @ Observation::Event(..)) if self.open.serving.is_some() => {
                if self.reopen_reason == Some(ReopenReason::DriverSilent) || self.view().no_events.is_some() {
                    self.engine.send([Input::Driver(event)]).await;
                }
            }
            Some(Observation::Health(..) | Observation::Answered(_))
                if self.open.serving.is_some() => {}
            Some(observation) => self.held_back.push(observation),
            None => {
                let Some(probe) = &mut self.opening else { return Ok(()) };
                let why = probe.ending().await;
                self.fail_opening(why).await;
            }
        }
        Ok(())
    }

    /// Whether a successor still owes word of a chip that the serving probe hears from.
    fn lags(&self, roster: &Discovery) -> bool {
        let snapshot = self.reader.current();
        let mut answering =
            snapshot.chips_under(self.driver).filter(|chip| chip.reported != ReportedHealth::Unknown);
        self.open.serving.is_some() && answering.any(|chip| roster.awaits(&chip.device.id))
    }

    async fn promote_if_ready(&mut self) {
        let roster = self.opening.as_ref().and_then(|probe| probe.roster.as_ref());
        let ready = roster.is_some_and(|roster| !self.lags(roster));
        let Some(successor) = self.opening.take_if(|_| ready) else { return };
        if let Some(old) = &mut self.open.serving {
            let mut unread = old.unread().await;
            unread.retain(|observation| !matches!(observation, Observation::Discovery(_)));
            self.forward(unread).await;
        }
        for needless in self.open.promote(successor, &self.reader).await {
            self.close(Some(needless), REPLACED).await;
        }
        self.publish_pid();
        self.abandon_orders(REPLACED).await;
        let reopened = std::mem::replace(&mut self.ever_opened, true);
        if reopened {
            self.reader.counters.probe_restarts.fetch_add(1, Ordering::Relaxed);
        }
        self.next_start = Instant::now() + self.after_trouble.next_delay();
        // As one message, so that kubelet's first list already reflects a real check.
        let mut heard = std::mem::take(&mut self.held_back);
        heard.extend(self.open.roster().map(Observation::Discovery));
        self.forward(heard).await;
        // Pods may have been listed for another driver's chips, before these were known.
        if !reopened && self.reader.current().no_attribution.is_none() {
            let _ = self.engine.ping().await;
            self.reader.pods_changed.notify_one();
        }
    }

    async fn fail_opening(&mut self, why: String) {
        self.drop_opening();
        if self.open.serving.is_some() {
            debug!(why, "cannot open the driver afresh; keeping the open one");
            self.next_start = Instant::now() + self.after_trouble.next_delay();
        } else {
            self.be_without_driver(why).await;
        }
    }

    /// A probe has ended, or must be ended.
    async fn lose(&mut self, role: Role) {
        let Some(mut probe) = self.open.take(role) else { return };
        self.publish_pid();
        if probe.started.elapsed() >= STABLE {
            self.after_failure.reset();
        }
        let why = probe.ending().await;
        self.close(Some(probe), &why).await;
        self.abandon_orders(&why).await;
        match role {
            Role::Serving => self.be_without_driver(why).await,
            Role::Retained => self.send_roster().await,
        }
    }

    /// Ends a probe that has served, and answers for a reset that it has not reported.
    async fn close(&mut self, probe: Option<Probe>, why: &str) {
        let resetting = probe.as_ref().is_some_and(|probe| probe.resetting);
        self.retire(probe);
        if resetting {
            self.forward(vec![Observation::Reset(ResetReport::Failed(why.to_owned()))]).await;
        }
    }

    async fn be_without_driver(&mut self, why: String) {
        self.next_start = Instant::now() + self.after_failure.next_delay();
        self.engine.send([Input::DriverNotOpen(self.driver, DriverState::Unavailable(why))]).await;
    }

    fn publish_pid(&self) {
        let pid = self.open.serving.as_ref().and_then(Probe::pid);
        self.reader.probes.send_modify(|all| _ = all.insert(self.driver, pid));
    }

    fn retire(&mut self, probe: Option<Probe>) {
        let Some(probe) = probe else { return };
        self.dying.spawn(probe.end());
        if self.dying.len() >= MAX_UNKILLABLE {
            warn!("killed driver processes are stuck in the kernel; waiting for one to end");
        }
    }
}
