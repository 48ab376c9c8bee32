//! A question about the history, and its answer. Scripts read the answer, so keys may be added but
//! not changed.

use std::io;
use std::path::Path;
use std::time::Duration;

use npu_agent_engine::clock::unix_time;
use npu_agent_model::Timestamp;
use serde::{Deserialize, Serialize};

use crate::archive::Addition;
use crate::class::Class;
use crate::contents::Contents;
use crate::directory::Directory;
use crate::entry::Entry;
use crate::identity::Identity;
use crate::point::Recording;

/// For one chip.
pub const MAX_ENTRIES: usize = 2000;
pub const MAX_RECORDINGS: usize = 20;
/// For all chips of an answer together, which bounds the memory that it takes.
const MAX_TOTAL_ENTRIES: usize = 4000;
const MAX_TOTAL_RECORDINGS: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// A physical id, a device id or a die id. `None` is every chip, and those that have left.
    pub chip: Option<String>,
    /// Leaves out what had ended before this long ago.
    pub since: Option<Duration>,
    /// The most entries for each chip.
    pub limit: usize,
    /// How many of each chip's newest recordings are added to their faults.
    pub recordings: usize,
}

impl Default for Query {
    fn default() -> Self {
        Self { chip: None, since: None, limit: 200, recordings: 0 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// In the order of `status`, followed by those that have left.
    pub chips: Vec<ChipHistory>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChipHistory {
    pub chip: Identity,
    pub present: bool,
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// Entries that are stored, and are over the query's limit.
    pub omitted: u64,
    /// Entries and recordings for which there was no room.
    pub dropped: u64,
    /// Lines of the file that could not be read.
    pub damaged: u64,
}

/// Reads every file in a history directory, whatever `query.chip` is. It needs no agent, takes no
/// lock and changes nothing. This blocks.
pub fn read_directory(directory: &Path, query: &Query) -> io::Result<Report> {
    let directory = Directory { path: directory.to_owned() };
    let file = |name| Addition { name, ..Addition::default() };
    let files: Vec<_> = directory.sizes()?.into_keys().map(file).collect();
    // Without the agent's clock, nothing counts as expired.
    let now = Timestamp { unix_ms: unix_time().as_millis() as u64, ..Timestamp::default() };
    Ok(query.answer(&directory, &files, now))
}

impl Query {
    /// Answers from each chip's file, and from the lines that are in memory for it. This blocks.
    pub(crate) fn answer(
        &self,
        directory: &Directory,
        chips: &[Addition],
        now: Timestamp,
    ) -> Report {
        let share = |total: usize| total / chips.len().max(1);
        let query = Self {
            limit: self.limit.min(MAX_ENTRIES).min(share(MAX_TOTAL_ENTRIES)),
            recordings: self.recordings.min(MAX_RECORDINGS).min(share(MAX_TOTAL_RECORDINGS)),
            ..self.clone()
        };
        let mut report = Report::default();
        for Addition { name, absorbs, chip_line, lines, .. } in chips {
            let unreadable = |error: io::Error| {
                report
                    .notes
                    .push(format!("cannot read {}: {error}", directory.path.join(name).display()));
                Vec::new()
            };
            let mut bytes =
                directory.read([name].into_iter().chain(absorbs)).unwrap_or_else(unreadable);
            bytes.extend([chip_line.as_bytes(), lines.as_bytes()].concat());
            report.chips.push(query.select(Contents::parse(&bytes), now));
        }
        if let Ok(newer @ 1..) = directory.count_newer() {
            report.notes.push(format!(
                "a newer release has written {newer} of the files in {}, and those are not shown",
                directory.path.display()
            ));
        }
        report
    }

    pub(crate) fn select(&self, mut contents: Contents, now: Timestamp) -> ChipHistory {
        contents.expire(now);
        let Contents { chip, entries, recordings, lost, .. } = contents;
        let since_ms =
            self.since.map_or(u64::MAX, |since| since.as_millis().try_into().unwrap_or(u64::MAX));
        let earliest = now.unix_ms.saturating_sub(since_ms);
        let mut entries: Vec<_> = entries.into_iter().map(|(_, entry)| entry).collect();
        entries.retain(|entry| entry.ongoing || entry.latest_unix_ms() >= earliest);

        let omitted = entries.len().saturating_sub(self.limit);
        for rank in 0..=MOST_IMPORTANT {
            let mut excess = entries.len().saturating_sub(self.limit);
            entries.retain(|entry| {
                let is_omitted = excess > 0 && importance(entry) == rank;
                excess -= usize::from(is_omitted);
                !is_omitted
            });
        }
        let recorded =
            entries.iter_mut().rev().filter_map(|entry| Some((recordings.get(&entry.id)?, entry)));
        for (line, entry) in recorded.take(self.recordings) {
            if let Ok(recording) = serde_json::from_str::<Recording>(line.value) {
                entry.readings = recording.points();
            }
        }
        let chip = chip.map(|(_, identity)| identity).unwrap_or_default();
        let (dropped, damaged) = (lost.dropped, lost.damaged);
        ChipHistory {
            present: !chip.left,
            chip,
            entries,
            omitted: omitted as u64,
            dropped,
            damaged,
        }
    }
}

const MOST_IMPORTANT: u8 = 3;

/// Over the limit, the least important entries are left out, oldest first.
fn importance(entry: &Entry) -> u8 {
    match Class::of(entry) {
        Class::Separation => MOST_IMPORTANT,
        class if class.is_routine() => u8::from(entry.ongoing),
        _ if entry.ongoing => MOST_IMPORTANT,
        Class::Condition | Class::Eviction => 1,
        _ => 2,
    }
}
