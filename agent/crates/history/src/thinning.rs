//! Chooses what to drop when a chip's history is too large.
//!
//! The largest class gives way, and within it the busiest hour of the busiest day. So a storm
//! displaces itself, and a fault from a calm day outlasts it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use npu_agent_model::Moment;

use crate::class::Class;
use crate::contents::Contents;
use crate::line::Line;

/// Room for the line that counts what was dropped.
const LOST_LINE_BYTES: usize = 128;

pub struct Item {
    pub class: Class,
    pub at: Moment,
    pub size: usize,
    /// It is dropped only when nothing else is left.
    pub ongoing: bool,
}

#[derive(Default)]
struct Share {
    size: usize,
    /// Each item's hour and index, oldest first.
    items: Vec<(u64, usize)>,
}

/// The longest run of items that lie in one period. Of equal ones it is the oldest.
fn busiest(items: &[(u64, usize)], hours: u64) -> Range<usize> {
    let (mut longest, mut start) = (0..0, 0);
    while let Some((hour, _)) = items.get(start) {
        let end = items.partition_point(|(other, _)| other / hours <= hour / hours);
        if end - start > longest.len() {
            longest = start..end;
        }
        start = end;
    }
    longest
}

impl Share {
    /// The place in `items` of the one to drop next.
    fn victim(&self, class: Class) -> usize {
        // Recent pods are the ones that people ask about, and a fault names its own.
        if class == Class::Pod {
            return 0;
        }
        let day = busiest(&self.items, 24);
        let hour = busiest(&self.items[day.clone()], 1);
        // The start and the end of a storm say the most about it.
        day.start + hour.start + hour.len() / 2
    }
}

/// The indices of the items to drop, so that the sizes of the others add up to at most `limit`.
pub fn victims(items: &[Item], limit: usize) -> BTreeSet<usize> {
    let mut shares = BTreeMap::<_, Share>::new();
    for (index, item) in items.iter().enumerate() {
        let share = shares.entry((item.ongoing, item.class)).or_default();
        share.size += item.size;
        share.items.push((item.at.since(Moment::default()).as_secs() / 3600, index));
    }
    for share in shares.values_mut() {
        share.items.sort_unstable();
    }
    let mut total: usize = items.iter().map(|item| item.size).sum();
    let mut dropped = BTreeSet::new();
    while total > limit {
        let filled = shares.iter_mut().filter(|(_, share)| !share.items.is_empty());
        let largest = filled.max_by_key(|((ongoing, _), share)| (!ongoing, share.size));
        let Some(((_, class), share)) = largest else { break };
        let (_, index) = share.items.remove(share.victim(*class));
        share.size -= items[index].size;
        total -= items[index].size;
        dropped.insert(index);
    }
    dropped
}

/// Drops lines until the file takes at most `limit` bytes. The chip's own line always stays.
pub fn thin(contents: &mut Contents, limit: usize) {
    let Contents { chip, entries, recordings, unknown, lost, .. } = contents;
    let ids: BTreeSet<_> = entries.iter().map(|(_, entry)| entry.id).collect();
    recordings.retain(|id, _| ids.contains(id));

    let item =
        |class, line: &Line, ongoing| Item { class, at: line.at, size: line.size(), ongoing };
    let mut items = Vec::new();
    items.extend(entries.iter().map(|(line, entry)| item(Class::of(entry), line, entry.ongoing)));
    items.extend(recordings.values().map(|line| item(Class::Readings, line, false)));
    items.extend(unknown.iter().map(|line| item(Class::Other, line, false)));
    let fixed = LOST_LINE_BYTES + chip.as_ref().map_or(0, |(line, _)| line.size());
    let dropped = victims(&items, limit.saturating_sub(fixed));

    // `retain` visits the items in the order in which they were listed above.
    let mut indices = 0..;
    let mut is_next_kept = || indices.next().is_some_and(|index| !dropped.contains(&index));
    entries.retain(|_| is_next_kept());
    recordings.retain(|_, _| is_next_kept());
    unknown.retain(|_| is_next_kept());
    lost.dropped = lost.dropped.saturating_add(dropped.len() as u64);
}
