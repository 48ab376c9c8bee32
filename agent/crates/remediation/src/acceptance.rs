//! Decides which chips must pass the acceptance test, and when each is tested.
//!
//! One chip is tested at a time, because a real test can take 40 GB of the host's memory. A reset
//! comes first: its reason stops a test in its group, and until the test's processes have gone
//! [`Acceptance::activity`] keeps the reset from being issued.

mod readiness;
mod reasons;
mod record;
mod run;
mod schedule;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{
    Activity, BackendCapabilities, InventoryChange, Moment, Observation, Recovery, TestHistory,
    TestOrder, TestOutcome, TestReport, TestResult, Timestamp, Timing, Transition,
};
use npu_agent_state::{PersistedChip, PersistedState};
use npu_hal::{Device, DeviceId};

use self::readiness::Interruption;
pub use self::readiness::TestSubject;
pub(crate) use self::readiness::delays_test;
use self::record::{Occasion, TestRecord};
use self::run::{Aftermath, Phase, Run};

pub struct Acceptance {
    timing: Timing,
    /// `None` if there is no test.
    timeout: Option<Duration>,
    /// The chips that the test is for.
    chips: BTreeMap<DeviceId, Chip>,
    run: Option<Run>,
    runs_started: u64,
    transitions: Vec<Transition>,
}

#[derive(Default)]
struct Chip {
    record: TestRecord,
    aftermath: Option<Aftermath>,
    /// Its latest test is included in [`TestRecord::tests_with_faults`].
    fault_counted: bool,
    /// Why the test that it waits for has not started.
    delayed_by: Option<String>,
    /// See [`TestHistory::counts`].
    counts: [u64; 3],
}

fn is_testable(device: &Device) -> bool {
    BackendCapabilities::of(device.backend).testable
}

impl Acceptance {
    pub fn restore(
        timing: Timing,
        recovery: Recovery,
        stored: &PersistedState,
        now: Timestamp,
    ) -> Self {
        let mut acceptance = Self {
            timing,
            timeout: recovery.has_acceptance_test.then_some(recovery.acceptance_timeout),
            chips: BTreeMap::new(),
            run: None,
            runs_started: 0,
            transitions: Vec::new(),
        };
        for chip in stored.chips.iter().filter(|chip| is_testable(&chip.device)) {
            let (id, record) = (&chip.device.id, TestRecord::restore(&chip.record.tests));
            let was_cut_short = record.under_way;
            acceptance.chips.insert(id.clone(), Chip { record, ..Chip::default() });
            if was_cut_short {
                let result = TestResult {
                    outcome: TestOutcome::Inconclusive,
                    summary: "the agent stopped during the test".to_owned(),
                    output: Arc::default(),
                    ended: now,
                    duration: Duration::ZERO,
                };
                acceptance.conclude(id, result, false);
            }
        }
        acceptance
    }

    /// Fills in this part of each chip that `stored` lists.
    pub fn save(&self, stored: &mut PersistedState) {
        for stored_chip in &mut stored.chips {
            if let Some(chip) = self.chips.get(&stored_chip.device.id) {
                stored_chip.record.tests = chip.record.save();
            }
        }
    }

    pub fn set_record(&mut self, stored: &PersistedChip) {
        if let Some(chip) = self.chips.get_mut(&stored.device.id) {
            chip.record = TestRecord::restore(&stored.record.tests);
        }
    }

    /// `had_chips` says that the node had chips when the agent started. Otherwise the first ones
    /// are not new in their slots: it is the agent that is new.
    pub fn apply(&mut self, change: &InventoryChange, had_chips: bool, now: Timestamp) {
        match change {
            InventoryChange::Added(device) if is_testable(device) => {
                self.chips.insert(device.id.clone(), Chip::default());
                if had_chips {
                    self.note_arrival(&device.id, now);
                }
            }
            InventoryChange::Added(_) | InventoryChange::Updated(_) => {}
            InventoryChange::Replaced(device) => {
                self.abandon_test(&device.id);
                if let Some(chip) = self.chips.get_mut(&device.id) {
                    chip.record = TestRecord::default();
                }
                self.note_arrival(&device.id, now);
            }
            InventoryChange::Renamed { from, to } => {
                self.abandon_test(from);
                if let Some(chip) = self.chips.remove(from) {
                    self.chips.insert(to.clone(), chip);
                }
            }
            InventoryChange::Removed(id) => {
                self.abandon_test(id);
                self.chips.remove(id);
            }
        }
    }

    /// The chip is new in its slot.
    pub fn note_arrival(&mut self, id: &DeviceId, now: Timestamp) {
        self.need(id, Occasion::Arrival, now);
    }

    fn need(&mut self, id: &DeviceId, after: Occasion, now: Timestamp) {
        if let Some(chip) = self.chips.get_mut(id).filter(|_| self.timeout.is_some()) {
            chip.record.need(after, now);
        }
    }

    /// The slot no longer has the chip whose test may be under way.
    fn abandon_test(&mut self, id: &DeviceId) {
        if let Some(run) = self.run.as_mut().filter(|run| run.order.chip == *id) {
            run.orphaned = true;
        }
        if let Some(chip) = self.chips.get_mut(id) {
            chip.aftermath = None;
            chip.record.under_way = false;
        }
        self.interrupt(id, Interruption::postponing("the chip left its slot"));
    }

    /// Stops the chip's test, or cancels a pass that does not count yet.
    fn interrupt(&mut self, id: &DeviceId, interruption: Interruption) {
        let aftermath = self.chips.get_mut(id).and_then(|chip| chip.aftermath.as_mut());
        if let Some(pass) = aftermath.and_then(|aftermath| aftermath.pass.take()) {
            let summary = format!("{}, but {}", pass.summary, interruption.why);
            let result = TestResult { outcome: TestOutcome::Inconclusive, summary, ..pass };
            self.conclude(id, result, interruption.postpones);
        }
        let Some(run) = self.run.as_mut().filter(|run| run.order.chip == *id) else { return };
        match run.phase {
            Phase::Storing { .. } => {
                self.run = None;
                if let Some(chip) = self.chips.get_mut(id) {
                    chip.record.under_way = false;
                }
            }
            Phase::Running => run.phase = Phase::Stopping(interruption),
            Phase::Stopping(_) => {}
        }
    }

    fn conclude(&mut self, id: &DeviceId, result: TestResult, postponed: bool) {
        let Some(chip) = self.chips.get_mut(id) else { return };
        let result = Arc::new(result);
        chip.counts[result.outcome as usize] += 1;
        chip.record.conclude(result.clone(), postponed, &self.timing);
        self.transitions.push(Transition::TestEnded { chip: id.clone(), result });
    }

    pub fn report(&mut self, report: TestReport, now: Timestamp) {
        let Some(run) = self.run.as_ref().filter(|run| run.has_processes()) else { return };
        let id = run.order.chip.clone();
        match report {
            TestReport::OtherProcess(pid) => {
                let why = format!("process {pid}, which is not the test's, used the chip");
                self.interrupt(&id, Interruption::with_back_off(why));
            }
            TestReport::Ended { end, output } => {
                let result = run.result(end, output, now);
                let postponed = run.interruption().is_some_and(|stop| stop.postpones);
                let mut aftermath = Aftermath::new(run, &self.timing, now.at);
                if !run.orphaned {
                    match result.outcome {
                        TestOutcome::Passed => aftermath.pass = Some(result),
                        _ => self.conclude(&id, result, postponed),
                    }
                }
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.aftermath = Some(aftermath);
                }
                self.run = None;
            }
        }
    }

    pub fn observe(&mut self, observation: &Observation, now: Moment) {
        let chip = observation.chip().and_then(|id| self.chips.get_mut(id));
        if let Some(aftermath) = chip.and_then(|chip| chip.aftermath.as_mut()) {
            aftermath.observe(observation, now);
        }
    }

    /// Lets a chip back without a pass.
    pub fn waive(&mut self, id: &DeviceId) {
        self.interrupt(id, Interruption::postponing("an operator released the chip"));
        if let Some(chip) = self.chips.get_mut(id) {
            chip.record.stop_waiting();
            chip.record.failed = None;
        }
    }

    fn run_on(&self, id: &DeviceId) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.order.chip == *id)
    }

    fn aftermath(&self, id: &DeviceId) -> Option<&Aftermath> {
        self.chips.get(id)?.aftermath.as_ref()
    }

    /// Whether the chip is withheld for its test, or will be once its other reasons have ended.
    pub fn withholds(&self, id: &DeviceId) -> bool {
        self.run_on(id).is_some() || self.chips.get(id).is_some_and(|chip| chip.record.withholds())
    }

    /// Why only an operator can bring the chip back, even if a reset clears its fault.
    pub fn why_reset_is_futile(&self, id: &DeviceId) -> Option<&'static str> {
        let record = &self.chips.get(id)?.record;
        if record.failed.is_some() {
            Some("the chip has failed its acceptance test, so a reset would not bring it back")
        } else if record.has_faults_in_each_test() {
            Some("the chip keeps having faults during its acceptance test")
        } else {
            None
        }
    }

    /// Whether a fault that the chip reports now may have been provoked by the test.
    pub fn may_have_caused_faults(&self, id: &DeviceId) -> bool {
        self.run_on(id).is_some_and(Run::has_processes)
            || self.aftermath(id).is_some_and(|aftermath| !aftermath.is_polled())
    }

    /// Whether the processes that the driver lists on the chip now are taken to be the test's.
    pub fn owns_processes(&self, id: &DeviceId, now: Moment) -> bool {
        self.run_on(id).is_some_and(Run::has_processes)
            || self.aftermath(id).is_some_and(|aftermath| !aftermath.is_fresh(now))
    }

    /// A running test leaves its chip idle, so that a reset can begin, which stops the test. From
    /// then on the chip is not known to be idle until its processes have been listed again.
    pub fn activity(&self, id: &DeviceId) -> Activity {
        let is_ending = self.run_on(id).is_some_and(|run| run.interruption().is_some())
            || self.aftermath(id).is_some_and(Aftermath::may_list_test_processes);
        if is_ending {
            Activity::Unknown("may still have processes of its last acceptance test".to_owned())
        } else {
            Activity::Idle
        }
    }

    pub fn order(&self) -> Option<TestOrder> {
        let run = self.run.as_ref().filter(|run| run.has_processes())?;
        Some(TestOrder { stop: run.interruption().is_some(), ..run.order.clone() })
    }

    /// `None` for a chip that has not been tested, and will not be.
    pub fn history(&self, id: &DeviceId) -> Option<TestHistory> {
        let chip = self.chips.get(id)?;
        let history = TestHistory { last: chip.record.last.clone(), counts: chip.counts };
        (self.timeout.is_some() || history.last.is_some()).then_some(history)
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.transitions)
    }
}
