//! An entry that is in memory because it can still change.

use npu_agent_model::{Moment, Timestamp};

use crate::entry::{Entry, add_listed, kind};

/// What all records share.
pub struct Context {
    pub now: Timestamp,
    /// Counts every change of any record.
    pub revision: u64,
    /// The revision of the last change that should be written without delay.
    pub urgent_revision: u64,
    pub next_id: u64,
}

impl Context {
    pub fn change(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }
}

pub struct Live {
    pub entry: Entry,
    /// It is equal for equal occurrences.
    pub key: String,
    pub created: Moment,
    pub changed: Moment,
    pub revision: u64,
    pub folded: bool,
    /// An earlier agent began it.
    pub resumed: bool,
    /// The agent has not been watching, so it may have ended some time ago.
    pub unconfirmed: bool,
    /// Its line of readings until that is written, with the revision that added it.
    pub recording: Option<(u64, String)>,
}

/// A reason whose text or pods have changed is still the same reason.
pub fn key_of(entry: &Entry) -> String {
    let Entry { kind, name, code, level, impact, text, pods, summary, .. } = entry;
    let details = (kind != kind::REASON && !summary).then_some((text, pods));
    format!("{:?}", (kind, name, code, level, impact, summary, details))
}

pub fn summary_of(entry: &Entry) -> Entry {
    let (codes, text) = (entry.code.iter().cloned().collect(), String::new());
    Entry { summary: true, code: None, codes, text, ..entry.clone() }
}

impl Live {
    pub fn new(entry: Entry, now: Moment) -> Self {
        let (key, folded) = (key_of(&entry), entry.summary);
        let (created, changed) = (now, now);
        Self {
            entry,
            key,
            created,
            changed,
            revision: 0,
            folded,
            resumed: false,
            unconfirmed: false,
            recording: None,
        }
    }

    pub fn touch(&mut self, context: &mut Context) {
        self.changed = context.now.at;
        self.revision = context.change();
    }

    pub fn reopen(&mut self, context: &mut Context) {
        self.entry.ongoing = true;
        self.entry.ended_unix_ms = None;
        self.entry.end_unseen = false;
        self.unconfirmed = false;
        self.touch(context);
    }

    pub fn count(&mut self, again: &Entry, context: &mut Context) {
        self.entry.count = self.entry.count.saturating_add(again.count);
        self.entry.last_unix_ms = Some(context.now.unix_ms.max(self.entry.unix_ms));
        add_listed(&mut self.entry.pods, &again.pods);
        add_listed(&mut self.entry.codes, &again.codes);
        if again.ongoing { self.reopen(context) } else { self.touch(context) }
    }

    /// Takes over the text and the pods that a reason has now.
    pub fn refresh(&mut self, now: &Entry, context: &mut Context) {
        // The text of other reasons may change with every reading. It is written with the entry's
        // next change.
        let changes_seldom = now.code.is_some() || now.is_named(&["cordon", "memory-wear"]);
        let has_new_meaning = changes_seldom && self.entry.text != now.text;
        self.entry.text.clone_from(&now.text);
        if add_listed(&mut self.entry.pods, &now.pods) || has_new_meaning {
            self.touch(context);
        }
    }
}
