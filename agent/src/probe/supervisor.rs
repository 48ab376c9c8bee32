//! Keeps one working probe for a driver. A successor starts beside the probe that it replaces, and takes over
//! only once it has heard from the chips, so that a slow or failed start costs no chip its answers.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, bail};
use npu_hal::DeviceId;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::Assignment;
use super::drivers::is_absent;
use super::orders::{Order, unanswered};
use super::process::Probe;
use crate::backoff::Backoff;
use crate::config::Settings;
use crate::core::{
    Answer, BackendKind, DriverState, DriverView, Input, Observation, PartitionOrder, ResetOrder,
    ResetReport, Roster, Trouble,
};
use crate::engine::Inbox;
use crate::views::{Topic, Views};

/// Killed probes that may be stuck in the kernel before no new one is started.
const MAX_UNKILLABLE: usize = 3;
/// With the default time-out this is 2 minutes: one request to a dead chip can take one.
const TIMEOUTS_TO_OPEN: u32 = 12;
/// A probe that lived this long did not die of starting.
const STABLE: Duration = Duration::from_secs(60);
/// How often a host with nothing to serve is looked at again.
const POLLS_PER_LOOK: u32 = 5;

struct Supervisor {
    driver: BackendKind,
    settings: Settings,
    inbox: Inbox,
    views: Views,
    serving: Option<Probe>,
    opening: Option<Probe>,
    /// What the opening probe has said so far.
    held_back: Vec<Observation>,
    held_roster: Option<Roster>,
    dying: JoinSet<()>,
    trouble: Option<Trouble>,
    next_start: Instant,
    after_failure: Backoff,
    after_trouble: Backoff,
    ever_opened: bool,
    absent: bool,
    /// The partition orders that the serving probe has not answered.
    in_flight: Vec<PartitionOrder>,
    last_order: Instant,
    /// Why chips are not in the modes that the settings ask for.
    unprepared: BTreeMap<DeviceId, String>,
}

async fn next(probe: &mut Option<Probe>) -> Option<Observation> {
    match probe {
        Some(probe) => probe.next().await,
        None => std::future::pending().await,
    }
}

pub async fn run(
    driver: BackendKind,
    settings: Settings,
    mut orders: mpsc::UnboundedReceiver<Order>,
    inbox: Inbox,
    views: Views,
) -> Result<()> {
    let mut snapshots = views.snapshot.clone();
    let poll = settings.poll_interval;
    let open_limit = settings.answer_timeout * TIMEOUTS_TO_OPEN;
    let mut this = Supervisor {
        serving: None,
        opening: None,
        held_back: Vec::new(),
        held_roster: None,
        dying: JoinSet::new(),
        trouble: None,
        next_start: Instant::now(),
        after_failure: Backoff::new(Duration::from_millis(50), settings.answer_timeout / 2),
        after_trouble: Backoff::new(poll * 2, poll * 60),
        ever_opened: false,
        absent: false,
        driver,
        in_flight: Vec::new(),
        last_order: Instant::now(),
        unprepared: BTreeMap::new(),
        settings,
        inbox,
        views,
    };
    loop {
        this.promote_if_ready().await;
        let may_start = this.opening.is_none()
            && match this.serving {
                // A mere hope of a cure must not use up the allowance that a crash would need.
                Some(_) => this.trouble.is_some() && this.dying.is_empty(),
                None => this.dying.len() < MAX_UNKILLABLE,
            };
        let start_time = this.start_time();
        let overdue = this.opening.as_ref().map(|probe| probe.started + open_limit);
        tokio::select! {
            observation = next(&mut this.serving) => match observation {
                Some(observation) => this.hear_serving(observation).await,
                None => this.lose_serving().await,
            },
            observation = next(&mut this.opening) => this.hear_opening(observation).await?,
            () = sleep_until(start_time), if may_start => this.start().await,
            () = sleep_until(overdue.unwrap_or(this.next_start)), if overdue.is_some() => {
                let limit = humantime::format_duration(open_limit);
                this.fail_opening(format!("the driver did not open within {limit}")).await;
            }
            changed = snapshots.changed() => {
                changed?;
                let trouble = snapshots.borrow_and_update().driver(driver).trouble;
                this.note(trouble);
            }
            Some(order) = orders.recv() => match order {
                Order::Reset(order) => this.reset(order).await,
                Order::Partition(order) => this.change_partition(order).await,
            },
            Some(_) = this.dying.join_next() => {}
        }
    }
}

impl Supervisor {
    fn note(&mut self, trouble: Option<Trouble>) {
        let news = self.trouble.is_none()
            || matches!(trouble, Some(Trouble::Outdated(_) | Trouble::AfterReset));
        if news && trouble != self.trouble && self.serving.is_some() {
            self.after_trouble.reset();
            self.next_start = Instant::now() + self.after_trouble.next();
        }
        self.trouble = trouble;
    }

    async fn reset(&mut self, order: ResetOrder) {
        // It would take over in mid-reset, and its init must not run beside one.
        self.drop_opening();
        if let Err(why) = self.order(Order::Reset(order)).await {
            self.inbox.send([Input::Driver(Observation::Reset(ResetReport::Refused(why)))]).await;
        }
    }

    /// A successor that took over in mid-call would leave its outcome in doubt, so only a call
    /// that hangs is cut short.
    fn start_time(&self) -> Instant {
        let patience = self.last_order + self.settings.answer_timeout;
        if self.in_flight.is_empty() { self.next_start } else { self.next_start.max(patience) }
    }

    async fn order(&mut self, order: Order) -> Result<(), String> {
        let probe = self.serving.as_mut().ok_or("the driver is not open")?;
        probe.order(&order).await.map_err(|error| error.to_string())
    }

    async fn change_partition(&mut self, order: PartitionOrder) {
        self.in_flight.push(order.clone());
        match self.order(Order::Partition(order)).await {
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
        self.inbox.send(answers.map(Input::Driver)).await;
    }

    async fn hear_serving(&mut self, observation: Observation) {
        if matches!(observation, Observation::PartitionDone(..)) {
            self.drop_opening();
        }
        self.take_note(&observation);
        self.inbox.send([Input::Driver(observation)]).await;
    }

    fn take_note(&mut self, observation: &Observation) {
        match observation {
            Observation::PartitionDone(order, _) => {
                if let Some(at) = self.in_flight.iter().position(|it| it == order) {
                    self.in_flight.remove(at);
                }
            }
            Observation::Conflict(why) => self.views.notice(Topic::Modes, Some(why.clone())),
            Observation::Unprepared(chip, why) => {
                match why {
                    Some(why) => self.unprepared.insert(chip.clone(), why.clone()),
                    None => self.unprepared.remove(chip),
                };
                let first = self.unprepared.first_key_value();
                let words = |(chip, why)| format!("{chip} is not in the mode that was set: {why}");
                self.views.notice(Topic::Modes, first.map(words));
            }
            _ => {}
        }
    }

    fn drop_opening(&mut self) {
        let opening = self.opening.take();
        self.retire(opening);
        (self.held_back, self.held_roster) = (Vec::new(), None);
    }

    fn view(&self) -> DriverView {
        self.views.current().driver(self.driver)
    }

    /// Chips that vanish are a failure, until an operator has released them.
    fn nothing_to_serve(&self) -> bool {
        self.views.current().chips_under(self.driver).next().is_none()
            && is_absent(self.driver, &self.settings)
    }

    async fn start(&mut self) {
        let absent = self.nothing_to_serve();
        if std::mem::replace(&mut self.absent, absent) != absent {
            let state = if absent { DriverState::Absent } else { DriverState::Opening };
            self.inbox.send([Input::DriverNotOpen(self.driver, state)]).await;
        }
        if absent {
            let serving = self.serving.take();
            self.retire(serving);
            self.publish_pid();
            self.next_start = Instant::now() + self.settings.poll_interval * POLLS_PER_LOOK;
            return;
        }
        match Probe::spawn(&Assignment::for_driver(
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
            Some(Observation::Roster(roster)) => self.held_roster = Some(roster),
            // While both probes report, the same news from each would count twice.
            Some(event @ Observation::Event(..)) if self.serving.is_some() => {
                if self.trouble == Some(Trouble::DriverSilent) || self.view().no_events.is_some() {
                    self.inbox.send([Input::Driver(event)]).await;
                }
            }
            Some(Observation::Health(..) | Observation::Sample(..)) if self.serving.is_some() => {}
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
    fn lags(&self, roster: &Roster) -> bool {
        let snapshot = self.views.current();
        let mut answering =
            snapshot.chips_under(self.driver).filter(|chip| chip.answer != Answer::Unknown);
        self.serving.is_some() && answering.any(|chip| roster.awaits(&chip.device.id))
    }

    async fn promote_if_ready(&mut self) {
        if self.held_roster.as_ref().is_none_or(|roster| self.lags(roster)) {
            return;
        }
        let mut old = std::mem::replace(&mut self.serving, self.opening.take());
        self.publish_pid();
        if let Some(old) = &mut old {
            let unread = old.unread().await;
            unread.iter().for_each(|it| self.take_note(it));
            self.inbox.send(unread.into_iter().map(Input::Driver)).await;
        }
        self.retire(old);
        self.abandon_orders("the driver's process was replaced").await;
        let heard = std::mem::take(&mut self.held_back);
        heard.iter().for_each(|it| self.take_note(it));
        let roster = self.held_roster.take().map(Observation::Roster);
        let reopened = std::mem::replace(&mut self.ever_opened, true);
        if reopened {
            self.views.counters.probe_restarts.fetch_add(1, Ordering::Relaxed);
        }
        self.next_start = Instant::now() + self.after_trouble.next();
        // As one message, so that kubelet's first list already reflects a real check.
        self.inbox.send(heard.into_iter().chain(roster).map(Input::Driver)).await;
        // Pods may have been listed for another driver's chips, before these were known.
        if !reopened && self.views.current().no_attribution.is_none() {
            let _ = self.inbox.ping().await;
            self.views.pods_changed.notify_one();
        }
    }

    async fn fail_opening(&mut self, why: String) {
        self.drop_opening();
        if self.serving.is_some() {
            debug!(why, "cannot open the driver afresh; keeping the open one");
            self.next_start = Instant::now() + self.after_trouble.next();
        } else {
            self.be_without_driver(why).await;
        }
    }

    async fn lose_serving(&mut self) {
        let Some(mut probe) = self.serving.take() else { return };
        self.publish_pid();
        if probe.started.elapsed() >= STABLE {
            self.after_failure.reset();
        }
        let why = probe.ending().await;
        self.retire(Some(probe));
        self.abandon_orders(&why).await;
        let unreported = Observation::Reset(ResetReport::Failed(why.clone()));
        self.inbox.send(self.view().mid_reset.then_some(Input::Driver(unreported))).await;
        self.be_without_driver(why).await;
    }

    async fn be_without_driver(&mut self, why: String) {
        self.next_start = Instant::now() + self.after_failure.next();
        self.inbox.send([Input::DriverNotOpen(self.driver, DriverState::Unavailable(why))]).await;
    }

    fn publish_pid(&self) {
        let pid = self.serving.as_ref().and_then(Probe::pid);
        self.views.probes.send_modify(|all| _ = all.insert(self.driver, pid));
    }

    fn retire(&mut self, probe: Option<Probe>) {
        let Some(probe) = probe else { return };
        self.dying.spawn(probe.end());
        if self.dying.len() >= MAX_UNKILLABLE {
            warn!("killed driver processes are stuck in the kernel; waiting for one to end");
        }
    }
}
