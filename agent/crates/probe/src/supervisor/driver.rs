//! Keeps one driver's chips served by a working probe.

mod pause;
mod takeover;

use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::{Backoff, BlockingWorker, EngineHandle, NodeReader};
use npu_agent_model::{
    BackendKind, DriverState, DriverView, Input, Observation, PartitionCommand, Rates,
    ReopenReason, ReportedHealth, ResetCommand, ResetReport,
};
use npu_hal::{Device, DeviceId};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use self::takeover::HostState;
use super::channel::SendError;
use super::driver_problems::DriverProblemTracker;
use super::open_probes::{OpenProbes, Role};
use super::process::{Probe, next_observation};
use crate::config::DriverConfig;
use crate::protocol::{DriverCommand, unknown_outcome};

/// No new probe is started while this many killed ones are stuck in the kernel.
const MAX_STUCK_PROBES: usize = 3;
/// How many answer time-outs a probe has to open the driver. By default this makes 2 minutes,
/// because a single request to a dead chip can take one minute.
const TIMEOUTS_TO_OPEN: u32 = 12;
/// If a probe ends after this long, it was not a failure to start, and the back-off is reset.
const STABLE_AGE: Duration = Duration::from_secs(60);
const FIRST_DELAY_AFTER_FAILURE: Duration = Duration::from_millis(50);
const REPLACED: &str = "the driver's process was replaced";

/// The changes to chips that the core can ask for.
pub enum CoreCommand {
    Reset(ResetCommand),
    Partition(PartitionCommand),
}

struct Supervisor {
    driver: BackendKind,
    config: DriverConfig,
    engine: EngineHandle,
    reader: NodeReader,
    problems: DriverProblemTracker,
    open: OpenProbes,
    host_files: BlockingWorker,
    /// The look at the host's files that precedes a start, while one is under way.
    inspection: JoinSet<Result<HostState>>,
    /// A new probe that has not taken over yet.
    opening: Option<Probe>,
    /// The opening probe's observations, which the core gets when that probe takes over.
    held_back: Vec<Observation>,
    /// One task for each killed probe that has not ended yet.
    dying: JoinSet<()>,
    /// Why the core wants a new probe, as of the last snapshot.
    reopen_reason: Option<ReopenReason>,
    /// Whether every chip of the retained probe answered in the last snapshot.
    retained_chips_answered: bool,
    next_start: Instant,
    next_rescan: Instant,
    /// Delays a start while no probe serves.
    failure_backoff: Backoff,
    /// Delays a start that would replace a serving probe.
    reopen_backoff: Backoff,
    ever_opened: bool,
    /// The core has been told that the host has nothing for this driver.
    absent: bool,
    /// The driver had to be closed in the last pass.
    paused: bool,
    /// The core has been told that the driver is closed for the present pause.
    reported_closed: bool,
    /// The partition commands that have not been answered.
    pending_partition_commands: Vec<PartitionCommand>,
    last_partition_command: Instant,
}

pub async fn run(
    driver: BackendKind,
    config: DriverConfig,
    mut commands: mpsc::UnboundedReceiver<CoreCommand>,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    let (mut snapshots, mut rates) = (reader.snapshot.clone(), reader.rates.clone());
    // The first snapshot says whether the node is paused.
    snapshots.wait_for(|snapshot| !snapshot.drivers.is_empty()).await?;
    let open_limit = config.timing.answer_timeout * TIMEOUTS_TO_OPEN;
    let mut supervisor = Supervisor::new(driver, config, engine, reader);
    loop {
        supervisor.resume_if_due().await;
        supervisor.promote_if_ready().await;
        let may_start = supervisor.may_start();
        let needs_rescan = supervisor.needs_rescan();
        let start_time = supervisor.start_time();
        let close_time = supervisor.close_time();
        let open_deadline = supervisor.opening.as_ref().map(|probe| probe.started + open_limit);
        tokio::select! {
            (role, observation) = supervisor.open.next() => match observation {
                Some(observation) => supervisor.handle_observation(role, observation).await,
                None => supervisor.end_probe(role).await,
            },
            observation = next_observation(&mut supervisor.opening) => {
                supervisor.handle_opening_observation(observation).await?;
            }
            () = supervisor.problems.report_when_due() => {}
            () = sleep_until(supervisor.next_rescan), if needs_rescan => supervisor.rescan(),
            () = sleep_until(start_time), if may_start => supervisor.inspect_host(),
            Some(host) = supervisor.inspection.join_next() => supervisor.start_probe(host?).await,
            () = sleep_until(open_deadline.unwrap_or(start_time)), if open_deadline.is_some() => {
                let limit = humantime::format_duration(open_limit);
                supervisor.fail_opening(format!("the driver did not open within {limit}")).await;
            }
            () = sleep_until(close_time.unwrap_or(start_time)), if close_time.is_some() => {
                supervisor.close_probes().await;
            }
            changed = snapshots.changed() => {
                changed?;
                supervisor.handle_snapshot().await;
            }
            Ok(()) = rates.changed() => supervisor.set_rates(*rates.borrow_and_update()),
            Some(command) = commands.recv() => match command {
                CoreCommand::Reset(command) => supervisor.reset(command).await,
                CoreCommand::Partition(command) => supervisor.change_partition(command).await,
            },
            Some(_) = supervisor.dying.join_next() => {}
        }
    }
}

impl Supervisor {
    fn new(
        driver: BackendKind,
        config: DriverConfig,
        engine: EngineHandle,
        reader: NodeReader,
    ) -> Self {
        let intervals = config.timing.intervals();
        let longest_delay_after_failure = config.timing.answer_timeout / 2;
        Self {
            problems: DriverProblemTracker::new(driver, engine.problems.clone(), reader.clone()),
            driver,
            config,
            engine,
            reader,
            open: OpenProbes::default(),
            host_files: BlockingWorker::default(),
            inspection: JoinSet::new(),
            opening: None,
            held_back: Vec::new(),
            dying: JoinSet::new(),
            reopen_reason: None,
            retained_chips_answered: false,
            next_start: Instant::now(),
            next_rescan: Instant::now(),
            failure_backoff: Backoff::new(FIRST_DELAY_AFTER_FAILURE, longest_delay_after_failure),
            reopen_backoff: Backoff::new(
                intervals.driver_retry_first,
                intervals.driver_retry_longest,
            ),
            ever_opened: false,
            absent: false,
            paused: false,
            reported_closed: false,
            pending_partition_commands: Vec::new(),
            last_partition_command: Instant::now(),
        }
    }

    fn view(&self) -> DriverView {
        self.reader.current().driver(self.driver)
    }

    /// Unlike [`Self::view`] this copies nothing, since it runs for each observation.
    fn view_matches(&self, test: impl FnOnce(&DriverView) -> bool) -> bool {
        self.reader.snapshot.borrow().drivers.get(&self.driver).is_some_and(test)
    }

    async fn handle_snapshot(&mut self) {
        let snapshot = self.reader.current();
        let view = self.view();
        self.problems.update();

        let answers =
            |id| snapshot.chip(id).is_some_and(|chip| chip.reported != ReportedHealth::Unknown);
        let retained_chips = self.open.retained_chips();
        let all_answer = !retained_chips.is_empty() && retained_chips.iter().all(answers);
        let chips_came_back = all_answer && !self.retained_chips_answered;
        let urgent = matches!(
            view.reopen_reason,
            Some(ReopenReason::Outdated(_) | ReopenReason::AfterReset)
        );
        let new_reason =
            (self.reopen_reason.is_none() || urgent) && view.reopen_reason != self.reopen_reason;
        if (new_reason || chips_came_back) && self.open.serving.is_some() {
            self.reopen_backoff.reset();
            self.next_start = Instant::now() + self.reopen_backoff.next_delay();
        }
        self.reopen_reason = view.reopen_reason;
        self.retained_chips_answered = all_answer;

        // The core has given up on the reset. If the probe went on with it later, it would reset
        // chips that are back in service.
        if !view.reset_in_flight
            && let Some(role) = self.open.resetting()
        {
            self.end_probe(role).await;
        }
    }

    // Commands.

    fn send_command(
        &mut self,
        chips: &[DeviceId],
        command: DriverCommand,
    ) -> Result<(), SendError> {
        let probe = self.open.responsible_for(chips).ok_or(SendError::DriverNotOpen)?;
        probe.send(&command)
    }

    fn set_rates(&mut self, rates: Rates) {
        self.config.timing.rates = rates;
        let command = DriverCommand::SetRates(Box::new(rates));
        for probe in self.open.all().chain(&mut self.opening) {
            // A probe that has died is noticed when it is next read, and the next one has the rates.
            let _ = probe.send(&command);
        }
    }

    async fn reset(&mut self, command: ResetCommand) {
        // An opening probe could take over during the reset, and the driver must not be
        // initialised while a reset runs.
        self.discard_opening();
        let group = command.group.clone();
        if let Err(error) = self.send_command(&group, DriverCommand::Reset(command)) {
            let report = ResetReport::Refused(error.to_string());
            self.engine.send([Input::Driver(Observation::Reset(report))]).await;
        }
    }

    fn needs_rescan(&self) -> bool {
        self.open.serving.is_some() && self.view_matches(|view| !view.off_bus.is_empty())
    }

    fn rescan(&mut self) {
        self.next_rescan = Instant::now() + self.config.timing.intervals().rescan;
        let chips = self.view().off_bus;
        let ids: Vec<_> = chips.iter().map(|device| device.id.clone()).collect();
        let devices = chips.iter().map(|device| Device::clone(device)).collect();
        let _ = self.send_command(&ids, DriverCommand::Rescan(devices));
    }

    async fn change_partition(&mut self, command: PartitionCommand) {
        self.pending_partition_commands.push(command.clone());
        let chips = [command.chip().clone()];
        match self.send_command(&chips, DriverCommand::Partition(command)) {
            Ok(()) => {
                // The partitions that an opening probe has listed would be stale.
                self.discard_opening();
                self.last_partition_command = Instant::now();
            }
            Err(error) => self.abandon_partition_commands(&error.to_string()).await,
        }
    }

    async fn abandon_partition_commands(&mut self, why: &str) {
        let pending = self.pending_partition_commands.drain(..);
        let answers = pending.flat_map(|command| unknown_outcome(command, why));
        self.engine.send(answers.map(Input::Driver)).await;
    }

    // Observations of the serving and the retained probe.

    async fn handle_observation(&mut self, role: Role, observation: Observation) {
        if matches!(observation, Observation::Discovery(_)) {
            if let Some(unneeded) = self.open.update_retained() {
                self.close(unneeded, REPLACED).await;
            }
            self.forward_discovery().await;
            return;
        }
        if !self.open.should_forward(role, &observation) {
            return;
        }
        if matches!(observation, Observation::PartitionDone(..)) {
            self.discard_opening();
        }
        self.forward(vec![observation]).await;
    }

    async fn forward_discovery(&mut self) {
        let discovery = self.open.discovery().map(Observation::Discovery);
        self.forward(Vec::from_iter(discovery)).await;
    }

    /// Sends observations to the core, as one message.
    async fn forward(&mut self, observations: Vec<Observation>) {
        for observation in &observations {
            self.problems.observe(observation);
            let pending = &mut self.pending_partition_commands;
            if let Observation::PartitionDone(done, _) = observation
                && let Some(index) = pending.iter().position(|command| command == done)
            {
                pending.remove(index);
            }
        }
        self.engine.send(observations.into_iter().map(Input::Driver)).await;
    }

    fn publish_pid(&self) {
        let pid = self.open.serving.as_ref().and_then(Probe::pid);
        self.engine.activity.set_probe_pid(self.driver, pid);
    }

    // Ending a probe.

    /// Handles a serving or retained probe that has ended, or that must be ended.
    async fn end_probe(&mut self, role: Role) {
        let Some(mut probe) = self.open.take(role) else { return };
        self.publish_pid();
        if probe.started.elapsed() >= STABLE_AGE {
            self.failure_backoff.reset();
        }
        let why = probe.exit_reason().await;
        self.close(probe, &why).await;
        self.abandon_partition_commands(&why).await;
        match role {
            Role::Serving => self.report_unavailable(why).await,
            Role::Retained => self.forward_discovery().await,
        }
    }

    /// Kills a probe that has served. If it had a reset in flight, that is reported as failed.
    async fn close(&mut self, probe: Probe, why: &str) {
        let resetting = probe.resetting;
        self.kill(probe);
        if resetting {
            self.forward(vec![Observation::Reset(ResetReport::Failed(why.to_owned()))]).await;
        }
    }

    /// Tells the core that no probe serves the driver, and schedules the next start.
    async fn report_unavailable(&mut self, why: String) {
        self.next_start = Instant::now() + self.failure_backoff.next_delay();
        self.engine.send([Input::DriverNotOpen(self.driver, DriverState::Unavailable(why))]).await;
    }

    fn kill(&mut self, probe: Probe) {
        self.dying.spawn(probe.kill());
        if self.dying.len() >= MAX_STUCK_PROBES {
            warn!("killed driver processes are stuck in the kernel; waiting for one to end");
        }
    }
}
