//! The timeline's entries in words.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use maud::{Markup, html};
use npu_agent_history::{Entry, kind, time_text};
use npu_agent_model::format_duration;

use super::timeline::{Mark, latest_ms};

const MAX_ITEMS: usize = 12;
const MAX_PODS: usize = 3;
const MAX_NAMED_CHIPS: usize = 2;
/// Like entries of several chips are one item if they are this close, as those of a group's reset are.
const TOGETHER_MS: u64 = 60_000;

pub struct List<'a> {
    /// Newest first.
    items: Vec<Item<'a>>,
    /// Whether any entry is left out.
    pub shortened: bool,
}

struct Item<'a> {
    entry: &'a Entry,
    chips: BTreeSet<&'a str>,
}

impl<'a> List<'a> {
    /// Each entry comes with its chip's name.
    pub fn new(mut entries: Vec<(&'a str, &'a Entry)>) -> Self {
        // Faults are chosen first, so that the steps of their repair cannot push them out.
        entries.sort_by_key(|(_, entry)| Reverse((entry.is_fault(), latest_ms(entry), entry.id)));
        // A reason whose impact changes gets another entry with the same start. The newer is listed.
        let mut seen = BTreeSet::new();
        entries.retain(|(chip, entry)| {
            entry.kind != kind::REASON || seen.insert((*chip, entry.unix_ms, entry.what()))
        });
        let mut list = Self { items: Vec::new(), shortened: false };
        for (chip, entry) in entries {
            let can_join =
                |item: &&mut Item| !item.chips.contains(chip) && are_alike(item.entry, entry);
            if let Some(item) = list.items.iter_mut().find(can_join) {
                item.chips.insert(chip);
            } else if list.items.len() < MAX_ITEMS {
                list.items.push(Item { entry, chips: BTreeSet::from([chip]) });
            } else {
                list.shortened = true;
            }
        }
        list.items.sort_by_key(|item| Reverse((latest_ms(item.entry), item.entry.id)));
        list
    }

    pub fn render(&self, now_ms: u64) -> Markup {
        html! { ol { @for item in &self.items { (list_item(item, now_ms)) } } }
    }
}

fn are_alike(a: &Entry, b: &Entry) -> bool {
    latest_ms(a).abs_diff(latest_ms(b)) <= TOGETHER_MS
        && (a.what(), public_text(a)) == (b.what(), public_text(b))
        && (a.count, a.ongoing, &a.pods) == (b.count, b.ongoing, &b.pods)
}

fn public_text(entry: &Entry) -> &str {
    match entry.kind.as_str() {
        _ if entry.summary => "more than are listed",
        kind::REASON | kind::RESET | kind::EVICTION | kind::OPERATOR | kind::LIFTED => &entry.text,
        // The text of any other kind may hold a die id, or what a program printed.
        _ => entry.name.as_deref().unwrap_or_default(),
    }
}

fn list_item(Item { entry, chips }: &Item, now_ms: u64) -> Markup {
    let name = if chips.len() > MAX_NAMED_CHIPS {
        format!("{} chips", chips.len())
    } else {
        Vec::from_iter(chips.iter().copied()).join(", ")
    };
    let between =
        |from: u64, to: u64| format_duration(Duration::from_millis(to.saturating_sub(from)));
    let began = time_text(latest_ms(entry));
    let text = public_text(entry);
    let mut facts = Vec::new();
    if entry.count > 1 {
        facts.push(format!("{} times", entry.count));
    }
    match entry.ended_unix_ms {
        _ if entry.ongoing => facts.push("not over".to_owned()),
        Some(end) if entry.count == 1 && !entry.end_unseen => {
            facts.push(format!("lasted {}", between(entry.unix_ms, end)));
        }
        _ => {}
    }
    facts.extend(entry.pods.iter().take(MAX_PODS).map(|pod| format!("pod {pod}")));
    if entry.pods.len() > MAX_PODS {
        facts.push("and more pods".to_owned());
    }
    html! {
        li data-tone=(Mark::of(entry).tone()) {
            time.quiet datetime=(began) title=(began) { (between(latest_ms(entry), now_ms)) " ago" }
            p {
                (name) " " b { (entry.what()) }
                @if !text.is_empty() { ": " (text) }
                @if !facts.is_empty() { " " span.quiet { "(" (facts.join(", ")) ")" } }
            }
        }
    }
}
