//! Tests of the tracker and the archive together, on real files and a clock that the test moves.
#![allow(clippy::unwrap_used)]

mod chips;
mod files;
mod fuzz;
mod recording;
mod storms;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use npu_agent_engine::Decision;
use npu_agent_model::{
    BackendKind, Cause, ChipView, ContainerRef, DriverState, DriverView, EndCondition, HOUR, Level,
    Moment, Reason, Snapshot, Timestamp, Transition,
};
use npu_hal::{Device, DeviceId, FaultCode};

use crate::archive::{self, Archive, Outcome};
use crate::directory::{Directory, file_name};
use crate::recorder::Recorder;
use crate::tracker::Tracker;
use crate::{ChipHistory, Entry, MAX_ENTRIES, MAX_RECORDINGS, Query, kind};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = HOUR.saturating_mul(24);
const HARMFUL: u64 = 0x80E0_1801;

struct Bench {
    dir: tempfile::TempDir,
    snapshot: Snapshot,
    tracker: Tracker,
    recorder: Recorder,
    now: Timestamp,
    max_bytes: u64,
}

fn slot(number: usize) -> DeviceId {
    DeviceId(format!("Ascend910-{number}"))
}

impl Bench {
    /// The chips have the die ids `D0`, `D1` and so on.
    fn new(chips: usize) -> Self {
        let chip = |number| {
            let mut device = Device::default();
            device.id = slot(number);
            device.identity.uuid = Some(format!("D{number}"));
            ChipView { device: Arc::new(device), ..ChipView::default() }
        };
        let driver = DriverView { state: DriverState::Open, ..DriverView::default() };
        let now = Timestamp { at: Moment::default(), unix_ms: 1_800_000_000_000 };
        Self {
            dir: tempfile::tempdir().unwrap(),
            snapshot: Snapshot {
                chips: (0..chips).map(chip).collect(),
                drivers: [(BackendKind::Ascend, driver)].into(),
                ..Snapshot::default()
            },
            tracker: Tracker::new(0, now),
            recorder: Recorder::default(),
            now,
            max_bytes: 16 << 20,
        }
    }

    fn directory(&self) -> Directory {
        Directory::within(self.dir.path())
    }

    fn path(&self, die_id: &str) -> PathBuf {
        self.directory().path.join(file_name("die", die_id))
    }

    fn wait(&mut self, time: Duration) -> &mut Self {
        self.now.at = self.now.at + time;
        self.now.unix_ms += time.as_millis() as u64;
        self
    }

    fn decide(&mut self) -> &mut Self {
        self.decide_with(Vec::new())
    }

    fn decide_with(&mut self, transitions: Vec<Transition>) -> &mut Self {
        let (snapshot, transitions) = (Arc::new(self.snapshot.clone()), transitions.into());
        let decision = Decision { now: self.now, snapshot, transitions, reset: None };
        self.tracker.follow(&decision, &self.recorder);
        self
    }

    fn raise(&mut self, chip: usize, code: u64, level: Level) -> &mut Self {
        self.snapshot.chips[chip].reasons.push(Reason {
            cause: Cause::Fault { code: FaultCode(code), level, meaning: "a meaning".to_owned() },
            impact: level.impact(),
            since: self.now,
            end_condition: EndCondition::Clears,
        });
        self
    }

    fn clear(&mut self, chip: usize) -> &mut Self {
        self.snapshot.chips[chip].reasons.clear();
        self
    }

    /// A fault that comes and goes within 10 ms.
    fn blip(&mut self, chip: usize, code: u64, level: Level) -> &mut Self {
        self.raise(chip, code, level).decide().wait(SECOND / 200);
        self.clear(chip).decide().wait(SECOND / 200)
    }

    fn run_pods(&mut self, chip: usize, pods: &[&str]) -> &mut Self {
        let holder = |pod: &&str| ContainerRef {
            namespace: "team".to_owned(),
            pod: (*pod).to_owned(),
            container: "main".to_owned(),
        };
        self.snapshot.chips[chip].holders = pods.iter().map(holder).collect();
        self
    }

    fn device(&mut self, chip: usize) -> &mut Device {
        Arc::make_mut(&mut self.snapshot.chips[chip].device)
    }

    fn set_die(&mut self, chip: usize, die_id: Option<&str>) -> &mut Self {
        self.device(chip).identity.uuid = die_id.map(str::to_owned);
        self
    }

    fn try_write(&mut self, sweep: bool) -> Outcome {
        let archive = Archive::with_limit(self.dir.path(), self.max_bytes, self.now);
        let outcome = archive.update(&self.tracker.additions(), &self.tracker.owners(), sweep);
        self.tracker.note_outcome(&outcome, self.tracker.context.revision, self.now.at);
        outcome
    }

    fn write(&mut self) -> &mut Self {
        assert_eq!(self.try_write(false).error, None);
        self
    }

    /// What was not written is lost.
    fn restart(&mut self) -> &mut Self {
        self.wait(SECOND);
        self.tracker = Tracker::new(self.tracker.context.next_id + 1000, self.now);
        self.tracker.resume(archive::resume(&self.directory(), self.now.at));
        self
    }

    /// What is on disk for this chip.
    fn stored(&self, die_id: &str) -> ChipHistory {
        self.parse(&fs::read(self.path(die_id)).unwrap())
    }

    fn parse(&self, bytes: &[u8]) -> ChipHistory {
        let query = Query { limit: MAX_ENTRIES, recordings: MAX_RECORDINGS, ..Query::default() };
        query.select(crate::contents::Contents::parse(bytes), self.now)
    }

    fn entries(&self, die_id: &str, kind: &str) -> Vec<Entry> {
        self.stored(die_id).entries.into_iter().filter(|entry| entry.kind == kind).collect()
    }

    fn descriptions(&self, die_id: &str, kind: &str) -> Vec<String> {
        self.entries(die_id, kind).iter().map(Entry::describe).collect()
    }
}
