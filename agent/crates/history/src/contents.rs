//! What one history file holds. Lines are only appended, and the last line about a thing counts.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{HOUR, Moment, Timestamp};
use serde::{Deserialize, Serialize};

use crate::entry::Entry;
use crate::identity::Identity;
use crate::line::{self, Line};

pub const MAX_AGE: Duration = HOUR.saturating_mul(24 * 90);

/// What a file no longer has. The counts of all such lines add up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lost {
    /// Entries and recordings for which there was no room.
    pub dropped: u64,
    pub damaged: u64,
}

#[derive(Default)]
pub struct Contents<'a> {
    pub chip: Option<(Line<'a>, Identity)>,
    /// In the order in which they began, whatever the wall clock said.
    pub entries: Vec<(Line<'a>, Entry)>,
    /// By the id of their entry. They are long, so they are parsed only for a reader who wants them.
    pub recordings: BTreeMap<u64, Line<'a>>,
    /// Intact lines that a later release has written.
    pub unknown: Vec<Line<'a>>,
    pub lost: Lost,
    /// The damaged lines that are still in the file. `lost` includes them.
    pub damaged_lines: u64,
}

fn recording_id(value: &str) -> Option<u64> {
    value.strip_prefix(r#"{"id":"#)?.split_once(',')?.0.parse().ok()
}

/// The agent's own clock decides, since the wall clock may be wrong by years. That clock can jump
/// too, when another state file is put in place, so an entry stays if its date is recent.
fn has_expired(at: Moment, entry: &Entry, now: Timestamp) -> bool {
    let age_ms = now.unix_ms.checked_sub(entry.latest_unix_ms());
    let looks_recent = age_ms.is_some_and(|age_ms| Duration::from_millis(age_ms) < MAX_AGE);
    !entry.ongoing && now.at.since(at) > MAX_AGE && !looks_recent
}

impl<'a> Contents<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let (mut contents, mut places) = (Self::default(), BTreeMap::new());
        for text in bytes.split(|byte| *byte == b'\n').filter(|text| !text.is_empty()) {
            let line = Line::decode(text).or_else(|| {
                contents.damaged_lines += 1;
                Line::salvage(text)
            });
            if let Some(line) = line
                && contents.add(line, &mut places).is_none()
            {
                contents.unknown.push(line);
            }
        }
        contents.lost.damaged = contents.lost.damaged.saturating_add(contents.damaged_lines);
        contents
    }

    /// `places` has each entry's index, by its id. Returns `None` if the line is not understood.
    fn add(&mut self, line: Line<'a>, places: &mut BTreeMap<u64, usize>) -> Option<()> {
        match line.tag {
            line::CHIP => self.chip = Some((line, serde_json::from_str(line.value).ok()?)),
            line::ENTRY => {
                let entry: Entry = serde_json::from_str(line.value).ok()?;
                let place = *places.entry(entry.id).or_insert(self.entries.len());
                match self.entries.get_mut(place) {
                    Some(earlier) => *earlier = (line, entry),
                    None => self.entries.push((line, entry)),
                }
            }
            line::READINGS => {
                self.recordings.insert(recording_id(line.value)?, line);
            }
            line::LOST => {
                let Lost { dropped, damaged } = serde_json::from_str(line.value).ok()?;
                self.lost.dropped = self.lost.dropped.saturating_add(dropped);
                self.lost.damaged = self.lost.damaged.saturating_add(damaged);
            }
            _ => return None,
        }
        Some(())
    }

    /// Removes what is older than 90 days, and returns whether the file should be written again.
    pub fn expire(&mut self, now: Timestamp) -> bool {
        let before = self.entries.len() + self.unknown.len();
        self.entries.retain(|(line, entry)| !has_expired(line.at, entry, now));
        self.unknown.retain(|line| now.at.since(line.at) <= MAX_AGE);
        let mut changed = self.entries.len() + self.unknown.len() < before;
        // The agent's clock starts again when the state file is deleted, and so do these ages.
        for line in self.entries.iter_mut().map(|(line, _)| line).chain(&mut self.unknown) {
            if line.at.since(now.at) > HOUR {
                line.at = now.at;
                changed = true;
            }
        }
        changed
    }

    /// The file without its damaged and superseded lines.
    pub fn encode(&self, now: Moment) -> String {
        let mut text: String = self.chip.iter().map(|(line, _)| line.encode()).collect();
        if self.lost != Lost::default() {
            text += &line::encode(now, line::LOST, &self.lost);
        }
        for (line, entry) in &self.entries {
            text += &line.encode();
            text.extend(self.recordings.get(&entry.id).map(Line::encode));
        }
        text.extend(self.unknown.iter().map(Line::encode));
        text
    }
}
