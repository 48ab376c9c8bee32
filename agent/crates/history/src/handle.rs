//! How the servers read the history.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use npu_agent_engine::{BlockingError, BlockingWorker, NodeReader};
use npu_agent_model::{Snapshot, excerpt, is_called};
use npu_hal::DeviceId;
use thiserror::Error;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::directory::Directory;
use crate::point::Point;
use crate::query::{Query, Report};
use crate::recorder::Recorder;
use crate::tracker::Tracker;

/// Ids stay below 2^53, so that JavaScript and `jq` read them exactly.
const MAX_FIRST_ID: u64 = 1 << 48;

#[derive(Debug, Error)]
pub enum ReadError {
    #[error(
        "there is no history of a chip {0:?}; `npu-agent history` lists the chips and their hardware ids"
    )]
    UnknownChip(String),
    #[error("{0} could be several chips; give a device id or a hardware id")]
    AmbiguousChip(String),
    #[error("cannot read the history: {0}")]
    Disk(#[from] BlockingError),
}

#[derive(Clone)]
pub struct History(pub(crate) Arc<Shared>);

/// The locks are never held across a wait or a call to the disk.
pub(crate) struct Shared {
    pub reader: NodeReader,
    /// `None` for the exporter.
    pub state_dir: Option<PathBuf>,
    /// Whether the tracker knows what is on disk.
    pub resumed: watch::Sender<bool>,
    tracker: Mutex<Tracker>,
    recorder: Mutex<Recorder>,
    reads: BlockingWorker,
}

impl Shared {
    pub fn tracker(&self) -> MutexGuard<'_, Tracker> {
        self.tracker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn recorder(&self) -> MutexGuard<'_, Recorder> {
        self.recorder.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl History {
    /// Without a state directory it has only the recent readings.
    pub fn new(state_dir: Option<PathBuf>, reader: NodeReader) -> Self {
        Self(Arc::new(Shared {
            tracker: Mutex::new(Tracker::new(fastrand::u64(..MAX_FIRST_ID), reader.clock.now())),
            recorder: Mutex::default(),
            resumed: watch::Sender::new(false),
            reads: BlockingWorker::default(),
            state_dir,
            reader,
        }))
    }

    pub fn is_stored(&self) -> bool {
        self.0.state_dir.is_some()
    }

    /// It changes whenever an entry does.
    pub fn revision(&self) -> u64 {
        self.0.tracker().context.revision
    }

    /// The chip's readings of the last 10 minutes, oldest first.
    pub fn recent(&self, chip: &DeviceId) -> Vec<Point> {
        let now = self.0.reader.clock.now();
        self.0.recorder().ring(chip).map(|ring| ring.points(now)).unwrap_or_default()
    }

    /// The answer includes the entries that are not on disk yet.
    pub async fn read(&self, query: Query) -> Result<Report, ReadError> {
        let Some(state_dir) = &self.0.state_dir else { return Ok(Report::default()) };
        let (mut resumed, limit) = (self.0.resumed.subscribe(), BlockingWorker::USUAL_LIMIT);
        if timeout(limit, resumed.wait_for(|resumed| *resumed)).await.is_err() {
            return Err(BlockingError::TimedOut(limit).into());
        }
        let (snapshot, now) = (self.0.reader.current(), self.0.reader.clock.now());
        let (chips, notes) = {
            let tracker = self.0.tracker();
            let (names, notes) = match &query.chip {
                Some(chip) => find(&tracker, &snapshot, chip.trim())?,
                None => (all_files(&tracker, &snapshot), Vec::new()),
            };
            let in_memory =
                |name: &String| Some(tracker.records.get(name)?.addition(name, true, now.at));
            (names.into_iter().filter_map(in_memory).collect::<Vec<_>>(), notes)
        };
        let directory = Directory::within(state_dir);
        let mut report = self.0.reads.run(move || query.answer(&directory, &chips, now)).await?;
        report.notes.extend(notes);
        Ok(report)
    }
}

fn all_files<'a>(tracker: &'a Tracker, snapshot: &Snapshot) -> Vec<&'a String> {
    let listed = snapshot.chips.iter().filter_map(|chip| tracker.files.get(&chip.device.id));
    let mut names: Vec<_> = listed.collect();
    let mut others: Vec<_> =
        tracker.records.iter().filter(|(name, _)| !names.contains(name)).collect();
    others.sort_by_key(|(_, record)| &record.identity.slot);
    names.extend(others.into_iter().map(|(name, _)| name));
    names
}

/// The files of the chip called `chip`, and a note for each other chip that was last in its slot.
fn find<'a>(
    tracker: &'a Tracker,
    snapshot: &Snapshot,
    chip: &str,
) -> Result<(Vec<&'a String>, Vec<String>), ReadError> {
    let mut devices = snapshot.chips.iter().map(|chip| &chip.device);
    let device = devices.find(|device| is_called(device, chip, snapshot.primary));
    if devices.any(|device| is_called(device, chip, snapshot.primary)) {
        return Err(ReadError::AmbiguousChip(excerpt(chip)));
    }
    if let Some((slot, name)) = device.and_then(|device| tracker.files.get_key_value(&device.id)) {
        let identities = tracker.records.values().map(|record| &record.identity);
        let former = identities.filter(|other| other.left && other.slot == slot.0);
        let note = |die_id| format!("{slot} was another chip before: see `history {die_id}`");
        return Ok((
            vec![name],
            former.filter_map(|other| other.die_id.as_ref()).map(note).collect(),
        ));
    }
    let mut names = Vec::new();
    for (name, record) in &tracker.records {
        let mut ids = record.identity.die_id.iter().chain([&record.identity.slot]);
        if ids.any(|id| id.eq_ignore_ascii_case(chip)) {
            names.push(name);
        }
    }
    if names.is_empty() {
        Err(ReadError::UnknownChip(excerpt(chip)))
    } else {
        Ok((names, Vec::new()))
    }
}
