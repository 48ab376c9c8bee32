//! What happened to the chips in the last day: a strip for each chip, and the newest entries.
//!
//! The page needs no login, so this shows less than `npu-agent history`. It leaves out die ids,
//! operators' notes, what tests printed, and pods that met no trouble.

use std::fmt::Write;
use std::time::Duration;

use maud::{Markup, html};
use npu_agent_history::{Entry, Query, Report, kind};
use npu_agent_model::{HOUR, format_duration};

use super::timeline_list::List;

/// The strips cover the shortest of these that holds every entry.
const SPANS: [Duration; 4] = [Duration::from_secs(600), HOUR, Duration::from_secs(6 * 3600), DAY];
const DAY: Duration = Duration::from_secs(24 * 3600);
const ENTRIES_PER_CHIP: usize = 50;
const MAX_STRIPS: usize = 16;
/// The width of a strip in SVG units.
const WIDTH: u64 = 600;
/// Reasons that the agent or an operator causes. They are drawn, and the list has the act instead.
const DELIBERATE: [&str; 5] = ["cordon", "paused", "resetting", "testing", "untested"];

#[derive(Default)]
pub enum Timeline {
    /// The agent keeps no history, or it has not been read yet.
    #[default]
    Absent,
    Unreadable,
    Read {
        strips: Vec<Strip>,
        /// Whether any entry or chip is left out.
        shortened: bool,
    },
}

pub struct Strip {
    /// The chip's slot.
    name: String,
    entries: Vec<Entry>,
}

/// How an entry is drawn. Later ones are drawn over earlier ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mark {
    Reported,
    Withheld,
    Faulty,
    Act,
}

impl Mark {
    const ALL: [Self; 4] = [Self::Reported, Self::Withheld, Self::Faulty, Self::Act];

    pub fn of(entry: &Entry) -> Self {
        match entry.impact.as_deref() {
            _ if entry.kind != kind::REASON => Self::Act,
            Some("evict") => Self::Faulty,
            Some("withhold") => Self::Withheld,
            _ => Self::Reported,
        }
    }

    /// The `data-tone` attribute, by which the style picks a colour and a thickness.
    pub fn tone(self) -> &'static str {
        match self {
            Self::Reported => "warn",
            Self::Withheld => "held",
            Self::Faulty => "bad",
            Self::Act => "act",
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Reported => "degraded",
            Self::Withheld => "withheld",
            Self::Faulty => "faulty",
            Self::Act => "act or change",
        }
    }
}

impl Timeline {
    pub fn query() -> Query {
        Query { since: Some(DAY), limit: ENTRIES_PER_CHIP, ..Query::default() }
    }

    /// Keeps only what the page can show, since this stays in memory.
    pub fn of(report: Report) -> Self {
        let mut shortened = report.chips.iter().any(|chip| chip.omitted > 0);
        let mut strips = Vec::new();
        for chip in report.chips {
            let slot = chip.chip.slot;
            let name = if chip.present { slot } else { format!("{slot} (left)") };
            let entries: Vec<_> = chip.entries.into_iter().filter(is_shown).collect();
            if !entries.is_empty() {
                strips.push(Strip { name, entries });
            }
        }
        while strips.len() > MAX_STRIPS {
            let least = (0..strips.len()).rev().min_by_key(|index| strips[*index].importance());
            strips.remove(least.unwrap_or_default());
            shortened = true;
        }
        Self::Read { strips, shortened }
    }

    pub fn render(&self, now_ms: u64) -> Markup {
        let content = match self {
            Self::Absent => return html! { div {} },
            Self::Unreadable => html! { p { "The history cannot be read just now." } },
            Self::Read { strips, shortened } => strips_and_list(strips, *shortened, now_ms),
        };
        html! { div { section.timeline id="timeline" { h2 { "Timeline" } (content) } } }
    }
}

impl Strip {
    /// A chip with a fault of its own comes before one that was only paused or reset with others.
    fn importance(&self) -> Option<(Option<Mark>, u64)> {
        let rank = |entry: &Entry| {
            let is_trouble = entry.kind == kind::REASON && !is_deliberate(entry);
            (is_trouble.then(|| Mark::of(entry)), latest_ms(entry))
        };
        self.entries.iter().map(rank).max()
    }
}

fn is_shown(entry: &Entry) -> bool {
    match entry.kind.as_str() {
        kind::POD | kind::VERSIONS => false,
        kind::SLOT => entry.name.as_deref() != Some("first-seen"),
        _ => true,
    }
}

fn is_deliberate(entry: &Entry) -> bool {
    entry.kind == kind::REASON && entry.name.as_deref().is_some_and(|it| DELIBERATE.contains(&it))
}

/// When the entry last began.
pub(super) fn latest_ms(entry: &Entry) -> u64 {
    entry.last_unix_ms.unwrap_or(entry.unix_ms)
}

fn end_ms(entry: &Entry, now_ms: u64) -> u64 {
    if entry.ongoing { now_ms } else { entry.latest_unix_ms() }
}

fn strips_and_list(strips: &[Strip], shortened: bool, now_ms: u64) -> Markup {
    let age = |unix_ms| Duration::from_millis(now_ms.saturating_sub(unix_ms));
    let mut rows = Vec::new();
    let mut listed = Vec::new();
    for strip in strips {
        // The timeline is read again only when the history changes, so entries grow old in it.
        let entries: Vec<_> =
            strip.entries.iter().filter(|entry| age(end_ms(entry, now_ms)) <= DAY).collect();
        let to_list = entries.iter().filter(|entry| !is_deliberate(entry));
        listed.extend(to_list.map(|entry| (strip.name.as_str(), *entry)));
        if !entries.is_empty() {
            rows.push((&strip.name, entries));
        }
    }
    let all = rows.iter().flat_map(|(_, entries)| entries);
    let Some(oldest) = all.map(|entry| age(entry.unix_ms)).max() else {
        return html! { p.quiet { "Nothing has happened to a chip in the last 24 hours." } };
    };
    let span = SPANS.into_iter().find(|span| oldest <= *span).unwrap_or(DAY);
    let list = List::new(listed);
    html! {
        div.strips {
            @for (name, entries) in &rows { span { (name) } (strip(name, entries, span, now_ms)) }
            span {}
            p.row.quiet aria-hidden="true" { span { (format_duration(span)) " ago" } span { "now" } }
        }
        p.legend.quiet aria-hidden="true" {
            @for mark in Mark::ALL { span data-tone=(mark.tone()) { (mark.words()) } }
        }
        (list.render(now_ms))
        @if shortened || list.shortened {
            p.quiet { code { "npu-agent history" } " has more." }
        }
    }
}

fn strip(name: &str, entries: &[&Entry], span: Duration, now_ms: u64) -> Markup {
    let span_ms = span.as_millis() as u64;
    let x = |unix_ms| WIDTH - now_ms.saturating_sub(unix_ms).min(span_ms) * WIDTH / span_ms;
    let mut paths = Vec::new();
    let mut counts = Vec::new();
    for mark in Mark::ALL {
        let (mut path, mut count) = (String::new(), 0_u64);
        for entry in entries.iter().filter(|entry| Mark::of(entry) == mark) {
            let (from, to) = (x(entry.unix_ms), x(end_ms(entry, now_ms)));
            let _ = match mark {
                Mark::Act => write!(path, "M{} 0V20", x(latest_ms(entry))),
                _ => write!(path, "M{from} 10H{to}"),
            };
            count = count.saturating_add(entry.count);
        }
        if !path.is_empty() {
            paths.push((mark, path));
            counts.push(format!("{count} {}", mark.words()));
        }
    }
    html! {
        svg.strip viewBox={ "0 0 " (WIDTH) " 20" } preserveAspectRatio="none" role="img"
            aria-label={ "Entries of " (name) ": " (counts.join(", ")) } {
            @for (mark, path) in paths { path data-tone=(mark.tone()) d=(path) {} }
        }
    }
}

#[cfg(test)]
mod tests {
    use npu_agent_history::ChipHistory;

    use super::*;

    const NOW_MS: u64 = 1_800_000_000_000;

    fn reason(name: &str, impact: &str, seconds_ago: u64) -> Entry {
        Entry {
            kind: kind::REASON.to_owned(),
            name: Some(name.to_owned()),
            impact: Some(impact.to_owned()),
            unix_ms: NOW_MS - seconds_ago * 1000,
            count: 1,
            ..Entry::default()
        }
    }

    fn timeline(chips: impl Iterator<Item = Vec<Entry>>) -> Timeline {
        let mut report = Report::default();
        for (number, entries) in chips.enumerate() {
            let mut chip = ChipHistory { present: true, entries, ..ChipHistory::default() };
            chip.chip.slot = format!("chip-{number}");
            report.chips.push(chip);
        }
        Timeline::of(report)
    }

    #[test]
    fn a_large_nodes_timeline_is_small_and_keeps_the_chip_that_failed() {
        let entries = |chip| match chip {
            150 => vec![reason("lost", "evict", 7200)],
            _ => vec![reason("paused", "withhold", 60); ENTRIES_PER_CHIP],
        };
        let page = timeline((0..160).map(entries)).render(NOW_MS).into_string();
        assert!(page.contains("chip-150: 1 faulty") && page.contains("6h ago"), "{page}");
        assert!(page.contains("has more") && page.len() < 16 << 10, "{}", page.len());
    }

    #[test]
    fn the_repair_of_a_group_does_not_push_its_fault_out_of_the_list() {
        let reset = |step: u64| Entry {
            kind: kind::RESET.to_owned(),
            text: format!("step {step}"),
            ..reason("issued", "", 100 - step)
        };
        let entries = |chip| {
            let fault = (chip == 5).then(|| reason("lost", "evict", 200));
            fault.into_iter().chain((0..20).map(reset)).collect()
        };
        let page = timeline((0..8).map(entries)).render(NOW_MS).into_string();
        assert!(page.contains("chip-5 <b>lost</b>"), "{page}");
        assert!(
            page.contains("8 chips <b>reset</b>: step 19") && page.contains("has more"),
            "{page}"
        );
    }

    #[test]
    fn an_entry_leaves_the_timeline_a_day_after_its_end() {
        let ongoing = Entry { ongoing: true, ..reason("lost", "evict", 60) };
        let timeline = timeline([vec![reason("lost", "evict", 60)], vec![ongoing]].into_iter());
        let page = timeline.render(NOW_MS + DAY.as_millis() as u64).into_string();
        assert!(!page.contains("chip-0") && page.contains("chip-1"), "{page}");
    }
}
