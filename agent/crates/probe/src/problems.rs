//! What limits the agent's view of one driver's chips, for `status` and the log.

use std::collections::BTreeMap;

use npu_hal::{DeviceId, Error, ErrorKind, Group, Health};
use tokio::time::{Instant, sleep_until};

use npu_agent_model::{ReportedHealth, BackendKind, Observation, Snapshot, format_duration};
use npu_agent_engine::{DriverProblem, ProblemKind, NodeReader};

/// A reading that fails now and then stays listed, and does not fill the log by coming and going.
const POLLS_TO_FORGET_FAILURE: u32 = 10;
const MAX_FAILURES_SHOWN: usize = 3;

pub struct Problems {
    driver: BackendKind,
    reader: NodeReader,
    /// The first error of each group of readings that fails, and when it last did. No group stands
    /// for the list of fault codes.
    failing: BTreeMap<(DeviceId, Option<Group>), (Error, Instant)>,
    /// A change of `failing` waits until then for those of other chips.
    update_due: Option<Instant>,
    rescan_error: Option<Error>,
    /// Why chips are not in the modes that the settings ask for.
    unprepared: BTreeMap<DeviceId, String>,
}

impl Problems {
    pub fn new(driver: BackendKind, reader: NodeReader) -> Self {
        Self {
            driver,
            reader,
            failing: BTreeMap::new(),
            update_due: None,
            rescan_error: None,
            unprepared: BTreeMap::new(),
        }
    }

    pub fn observe(&mut self, observation: &Observation) {
        match observation {
            Observation::Sample(chip, group, sample) => {
                self.note_reading(chip, Some(*group), sample.errors.first());
            }
            Observation::Health(chip, Ok(Health::Present { codes, .. })) => {
                self.note_reading(chip, None, codes.as_ref().err());
            }
            // Its readings failed because it was gone, which is no news once it is back.
            Observation::Health(chip, Ok(Health::Gone)) => {
                self.failing.retain(|(failing, _), _| failing != chip);
                self.update_readings_soon();
            }
            Observation::Rescanned(_, Err(error)) => {
                self.rescan_error = Some(error.clone());
                self.update();
            }
            Observation::Conflict(why) => self.reader.notice(ProblemKind::Modes, Some(why.clone())),
            Observation::Unprepared(chip, why) => {
                match why {
                    Some(why) => self.unprepared.insert(chip.clone(), why.clone()),
                    None => self.unprepared.remove(chip),
                };
                let first = self.unprepared.first_key_value();
                let words = |(chip, why)| format!("{chip} is not in the mode that was set: {why}");
                self.reader.notice(ProblemKind::Modes, first.map(words));
            }
            _ => {}
        }
    }

    fn note_reading(&mut self, chip: &DeviceId, group: Option<Group>, error: Option<&Error>) {
        let error = error.filter(|it| matches!(it.kind, ErrorKind::Failed | ErrorKind::Denied));
        if error.is_none() && self.failing.is_empty() {
            return;
        }
        let key = (chip.clone(), group);
        let changed = match (error, self.failing.get_mut(&key)) {
            // The first words stay, since a later error's may differ each time.
            (Some(_), Some((_, failed))) => {
                *failed = Instant::now();
                false
            }
            (Some(error), None) => {
                self.failing.insert(key, (error.clone(), Instant::now())).is_none()
            }
            (None, Some((_, failed))) => {
                let lately = self.reader.timing.poll_interval * POLLS_TO_FORGET_FAILURE;
                failed.elapsed() > lately && self.failing.remove(&key).is_some()
            }
            (None, None) => false,
        };
        if changed {
            self.update_readings_soon();
        }
    }

    /// Shows the next change among the failing readings. Safe to cancel.
    pub async fn follow_readings(&mut self) {
        match self.update_due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
        self.update_due = None;
        let snapshot = self.reader.current();
        self.show(&snapshot, DriverProblem::Readings, self.failing_readings(&snapshot));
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
            let chips = self.name(&snapshot, view.off_bus.iter().map(|device| &device.id));
            let state = match &self.rescan_error {
                Some(error) => format!("the rescan fails: {error}"),
                None => "the agent rescans".to_owned(),
            };
            format!("{chips} may be off the bus since a reset, and {state}")
        });
        for (topic, problem) in [
            (DriverProblem::Slow, slow),
            (DriverProblem::Events, no_events.map(|error| npu_agent_engine::events_off(&error))),
            (DriverProblem::Controllers, self.silent_controllers(&snapshot)),
            (DriverProblem::Rescan, off_bus),
        ] {
            self.show(&snapshot, topic, problem);
        }
        if !self.failing.is_empty() {
            self.update_readings_soon();
        }
    }

    fn show(&self, snapshot: &Snapshot, topic: DriverProblem, problem: Option<String>) {
        let problem = problem.map(|words| snapshot.about(self.driver, words));
        self.reader.notice(ProblemKind::Driver(self.driver, topic), problem);
    }

    fn update_readings_soon(&mut self) {
        self.update_due.get_or_insert(Instant::now() + self.reader.timing.poll_interval);
    }

    fn silent_controllers(&self, snapshot: &Snapshot) -> Option<String> {
        let answering =
            snapshot.chips_under(self.driver).filter(|chip| chip.reported != ReportedHealth::Unknown);
        let silent: Vec<_> = answering
            .filter_map(|chip| Some((&chip.device.id, chip.controller_silent.as_ref()?)))
            .collect();
        let (_, why) = silent.first()?;
        let chips = self.name(snapshot, silent.iter().map(|(id, _)| *id));
        Some(format!("{chips}: the MCU does not answer, so its own faults are not seen: {why}"))
    }

    /// A chip that does not answer at all has a reason that says so.
    fn failing_readings(&self, snapshot: &Snapshot) -> Option<String> {
        let mut by_cause = BTreeMap::<&str, (&Error, Vec<&DeviceId>)>::new();
        for ((id, _), (error, _)) in &self.failing {
            if snapshot.chip(id).is_some_and(|chip| chip.reported != ReportedHealth::Unknown) {
                by_cause.entry(&error.detail).or_insert((error, Vec::new())).1.push(id);
            }
        }
        let mut causes: Vec<_> = (by_cause.values().take(MAX_FAILURES_SHOWN))
            .map(|(error, chips)| {
                format!("{}: {error}", self.name(snapshot, chips.iter().copied()))
            })
            .collect();
        if by_cause.len() > MAX_FAILURES_SHOWN {
            causes.push("and more, which `npu-agent doctor` lists".to_owned());
        }
        (!causes.is_empty()).then(|| format!("readings fail on {}", causes.join("; ")))
    }

    fn name<'a>(&self, snapshot: &Snapshot, chips: impl Iterator<Item = &'a DeviceId>) -> String {
        let mut ids: Vec<_> = chips.map(|id| id.0.as_str()).collect();
        ids.dedup();
        match ids.len() {
            count @ 2.. if count == snapshot.chips_under(self.driver).count() => {
                "all chips".to_owned()
            }
            _ => ids.join(", "),
        }
    }
}
