//! Finds the problems that limit what the agent knows about one driver's chips, and reports them
//! for `status` and the log.

use std::collections::BTreeMap;

use npu_agent_engine::{
    DriverProblem, NodeReader, ProblemKind, Problems, ScopedReporter, events_off,
};
use npu_agent_model::{
    BackendKind, Cause, DriverState, Observation, ReportedHealth, Snapshot, format_duration,
};
use npu_hal::{DeviceId, Error, ErrorKind, Group, Health};
use tokio::time::{Instant, sleep_until};

const MAX_FAILURES_SHOWN: usize = 3;

struct FailingReading {
    /// Later errors are not kept, since their text may differ each time.
    first_error: Error,
    last_failed: Instant,
}

pub struct DriverProblemTracker {
    driver: BackendKind,
    problems: Problems,
    reader: NodeReader,
    /// By chip and group of readings. The group `None` stands for the list of fault codes.
    failing: BTreeMap<(DeviceId, Option<Group>), FailingReading>,
    /// When `failing` and `conflicts` are next reported. The delay lets several chips' changes make
    /// one report.
    report_due: Option<Instant>,
    /// Of each chip whose last rescan failed.
    rescan_errors: BTreeMap<DeviceId, Error>,
    /// When each conflict between the settings and a chip was last seen. The probe repeats it at
    /// every poll, and says nothing when the chip has gone.
    conflicts: BTreeMap<String, Instant>,
    /// Other drivers have problems of this kind too.
    modes_problem: ScopedReporter,
}

impl DriverProblemTracker {
    pub fn new(driver: BackendKind, problems: Problems, reader: NodeReader) -> Self {
        Self {
            driver,
            modes_problem: problems.scoped(ProblemKind::Modes),
            problems,
            reader,
            failing: BTreeMap::new(),
            report_due: None,
            rescan_errors: BTreeMap::new(),
            conflicts: BTreeMap::new(),
        }
    }

    pub fn observe(&mut self, observation: &Observation) {
        match observation {
            Observation::Sample(chip, group, sample, _) => {
                self.record_reading(chip, Some(*group), sample.errors.first());
            }
            Observation::Health(chip, Ok(Health::Present { codes, .. })) => {
                self.record_reading(chip, None, codes.as_ref().err());
            }
            // The readings failed because the chip is gone. They must not be shown once it is back.
            Observation::Health(chip, Ok(Health::Gone)) => {
                self.failing.retain(|(failing, _), _| failing != chip);
                self.schedule_report();
            }
            Observation::Rescanned(chip, outcome) => {
                match outcome {
                    Ok(()) => self.rescan_errors.remove(chip),
                    Err(error) => self.rescan_errors.insert(chip.clone(), error.clone()),
                };
                self.update();
            }
            Observation::Conflict(why) => {
                self.conflicts.insert(why.clone(), Instant::now());
                self.report_modes(&self.reader.current());
                self.schedule_report();
            }
            _ => {}
        }
    }

    fn record_reading(&mut self, chip: &DeviceId, group: Option<Group>, error: Option<&Error>) {
        let error =
            error.filter(|error| matches!(error.kind, ErrorKind::Failed | ErrorKind::Denied));
        if error.is_none() && self.failing.is_empty() {
            return;
        }
        let key = (chip.clone(), group);
        match (error, self.failing.get_mut(&key)) {
            (Some(_), Some(reading)) => reading.last_failed = Instant::now(),
            (Some(error), None) => {
                let reading =
                    FailingReading { first_error: error.clone(), last_failed: Instant::now() };
                self.failing.insert(key, reading);
                self.schedule_report();
            }
            // A reading that fails now and then stays listed, so that it does not fill the log.
            (None, Some(reading)) => {
                if reading.last_failed.elapsed()
                    > self.reader.timing.intervals().keep_reading_failure
                {
                    self.failing.remove(&key);
                    self.schedule_report();
                }
            }
            (None, None) => {}
        }
    }

    /// Waits until a report is due, and makes it. Safe to cancel.
    pub async fn report_when_due(&mut self) {
        match self.report_due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
        self.report_due = None;
        let snapshot = self.reader.current();
        self.report(&snapshot, DriverProblem::Readings, self.failing_readings(&snapshot));

        let timing = &self.reader.timing;
        let keep_for = timing.poll_interval + timing.answer_timeout;
        self.conflicts.retain(|_, last_seen| last_seen.elapsed() < keep_for);
        self.report_modes(&snapshot);
        if !self.conflicts.is_empty() {
            self.schedule_report();
        }
    }

    /// Call it after each change of the snapshot.
    pub fn update(&mut self) {
        let snapshot = self.reader.current();
        let view = snapshot.driver(self.driver);
        self.rescan_errors.retain(|chip, _| view.off_bus.iter().any(|device| device.id == *chip));
        let slow = view.slow.then(|| {
            let limit = format_duration(self.reader.timing.slow_timeout());
            format!(
                "the driver is slow, so readings wait for health, and a chip has {limit} to answer"
            )
        });
        // The subscription belongs to a probe, and the view keeps the last one's.
        let is_open = view.state == DriverState::Open;
        let no_events =
            view.no_events.filter(|error| is_open && error.kind != ErrorKind::Unsupported);
        let off_bus = (!view.off_bus.is_empty()).then(|| {
            let chips = self.name_chips(&snapshot, view.off_bus.iter().map(|device| &device.id));
            let state = match self.rescan_errors.values().next() {
                Some(error) => format!("the rescan fails: {error}"),
                None => "the agent rescans".to_owned(),
            };
            format!("{chips} may be off the bus since a reset, and {state}")
        });
        for (kind, problem) in [
            (DriverProblem::Slow, slow),
            (DriverProblem::Events, no_events.map(|error| events_off(&error))),
            (DriverProblem::Controllers, self.silent_controllers(&snapshot)),
            (DriverProblem::Rescan, off_bus),
        ] {
            self.report(&snapshot, kind, problem);
        }
        self.report_modes(&snapshot);
        if !self.failing.is_empty() {
            self.schedule_report();
        }
    }

    fn report(&self, snapshot: &Snapshot, kind: DriverProblem, problem: Option<String>) {
        let problem = problem.map(|text| snapshot.about(self.driver, text));
        self.problems.reporter(ProblemKind::Driver(self.driver, kind)).report(problem);
    }

    fn report_modes(&self, snapshot: &Snapshot) {
        let unprepared = || {
            snapshot.chips_under(self.driver).find_map(|chip| {
                let why = chip.reasons.iter().find_map(|reason| match &reason.cause {
                    Cause::Unprepared(why) => Some(why),
                    _ => None,
                })?;
                Some(format!("{} is not in the mode that was set: {why}", chip.device.id))
            })
        };
        self.modes_problem.report(self.conflicts.keys().next().cloned().or_else(unprepared));
    }

    fn schedule_report(&mut self) {
        self.report_due.get_or_insert(Instant::now() + self.reader.timing.poll_interval);
    }

    fn silent_controllers(&self, snapshot: &Snapshot) -> Option<String> {
        let answering = snapshot
            .chips_under(self.driver)
            .filter(|chip| chip.reported != ReportedHealth::Unknown);
        let silent: Vec<_> = answering
            .filter_map(|chip| Some((&chip.device.id, chip.controller_silent.as_ref()?)))
            .collect();
        let (_, why) = silent.first()?;
        let chips = self.name_chips(snapshot, silent.iter().map(|(id, _)| *id));
        Some(format!("{chips}: the MCU does not answer, so its own faults are not seen: {why}"))
    }

    /// Chips that do not answer at all are left out, since each already has a reason that says so.
    fn failing_readings(&self, snapshot: &Snapshot) -> Option<String> {
        let mut by_cause = BTreeMap::<&str, (&Error, Vec<&DeviceId>)>::new();
        for ((id, _), FailingReading { first_error: error, .. }) in &self.failing {
            if snapshot.chip(id).is_some_and(|chip| chip.reported != ReportedHealth::Unknown) {
                let (_, chips) = by_cause.entry(&error.detail).or_insert((error, Vec::new()));
                chips.push(id);
            }
        }
        let mut causes: Vec<_> = (by_cause.values().take(MAX_FAILURES_SHOWN))
            .map(|(error, chips)| {
                format!("{}: {error}", self.name_chips(snapshot, chips.iter().copied()))
            })
            .collect();
        if by_cause.len() > MAX_FAILURES_SHOWN {
            causes.push("and more, which `npu-agent doctor` lists".to_owned());
        }
        (!causes.is_empty()).then(|| format!("readings fail on {}", causes.join("; ")))
    }

    fn name_chips<'a>(
        &self,
        snapshot: &Snapshot,
        chips: impl Iterator<Item = &'a DeviceId>,
    ) -> String {
        let mut ids: Vec<_> = chips.map(|id| id.0.as_str()).collect();
        ids.dedup();
        if ids.len() > 1 && ids.len() == snapshot.chips_under(self.driver).count() {
            return "all chips".to_owned();
        }
        ids.join(", ")
    }
}
