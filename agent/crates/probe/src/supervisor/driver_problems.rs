//! Finds the problems that limit what the agent knows about one driver's chips, and reports them
//! for `status` and the log.

use std::collections::BTreeMap;

use npu_agent_engine::{DriverProblem, NodeReader, ProblemKind, Problems, events_off};
use npu_agent_model::{BackendKind, Observation, ReportedHealth, Snapshot, format_duration};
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
    /// When `failing` is next reported. The delay lets several chips' changes make one report.
    readings_report_due: Option<Instant>,
    rescan_error: Option<Error>,
    /// Why chips are not in the modes that the settings ask for.
    unprepared: BTreeMap<DeviceId, String>,
}

impl DriverProblemTracker {
    pub fn new(driver: BackendKind, problems: Problems, reader: NodeReader) -> Self {
        Self {
            driver,
            problems,
            reader,
            failing: BTreeMap::new(),
            readings_report_due: None,
            rescan_error: None,
            unprepared: BTreeMap::new(),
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
                self.schedule_readings_report();
            }
            Observation::Rescanned(_, Err(error)) => {
                self.rescan_error = Some(error.clone());
                self.update();
            }
            Observation::Conflict(why) => self.report_modes(Some(why.clone())),
            Observation::Unprepared(chip, why) => {
                match why {
                    Some(why) => self.unprepared.insert(chip.clone(), why.clone()),
                    None => self.unprepared.remove(chip),
                };
                let first = self.unprepared.first_key_value();
                let describe =
                    |(chip, why)| format!("{chip} is not in the mode that was set: {why}");
                self.report_modes(first.map(describe));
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
                self.schedule_readings_report();
            }
            // A reading that fails now and then stays listed, so that it does not fill the log.
            (None, Some(reading)) => {
                if reading.last_failed.elapsed()
                    > self.reader.timing.intervals().keep_reading_failure
                {
                    self.failing.remove(&key);
                    self.schedule_readings_report();
                }
            }
            (None, None) => {}
        }
    }

    /// Waits until a report of the failing readings is due, and makes it. Safe to cancel.
    pub async fn report_readings_when_due(&mut self) {
        match self.readings_report_due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
        self.readings_report_due = None;
        let snapshot = self.reader.current();
        self.report(&snapshot, DriverProblem::Readings, self.failing_readings(&snapshot));
    }

    /// Call it after each change of the snapshot.
    pub fn update(&mut self) {
        let snapshot = self.reader.current();
        let view = snapshot.driver(self.driver);
        if view.off_bus.is_empty() {
            self.rescan_error = None;
        }
        let slow = view.slow.then(|| {
            let limit = format_duration(self.reader.timing.slow_timeout());
            format!(
                "the driver is slow, so readings wait for health, and a chip has {limit} to answer"
            )
        });
        let no_events = view.no_events.filter(|error| error.kind != ErrorKind::Unsupported);
        let off_bus = (!view.off_bus.is_empty()).then(|| {
            let chips = self.name_chips(&snapshot, view.off_bus.iter().map(|device| &device.id));
            let state = match &self.rescan_error {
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
        if !self.failing.is_empty() {
            self.schedule_readings_report();
        }
    }

    fn report(&self, snapshot: &Snapshot, kind: DriverProblem, problem: Option<String>) {
        let problem = problem.map(|text| snapshot.about(self.driver, text));
        self.problems.reporter(ProblemKind::Driver(self.driver, kind)).report(problem);
    }

    fn report_modes(&self, problem: Option<String>) {
        self.problems.reporter(ProblemKind::Modes).report(problem);
    }

    fn schedule_readings_report(&mut self) {
        self.readings_report_due.get_or_insert(Instant::now() + self.reader.timing.poll_interval);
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
