//! One thing that happened to a chip. The files and `history --json` both have these keys, so keys
//! may be added, with a default, and never changed.

use std::time::Duration;

use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{Timestamp, abridged, format_duration, printable};
use serde::{Deserialize, Serialize};

use crate::point::Point;

/// The most pods, and the most codes, that one entry names.
pub const MAX_LISTED: usize = 16;

/// The values of [`Entry::kind`]. A later release may add more.
pub mod kind {
    pub const REASON: &str = "reason";
    pub const POD: &str = "pod";
    pub const RESET: &str = "reset";
    pub const TEST: &str = "test";
    pub const EVICTION: &str = "eviction";
    pub const CONTAINERS: &str = "containers";
    pub const OPERATOR: &str = "operator";
    pub const LIFTED: &str = "lifted";
    pub const SLOT: &str = "slot";
    pub const VERSIONS: &str = "versions";
    pub const GAP: &str = "gap";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub id: u64,
    pub kind: String,
    /// A reason's kind, or the outcome or command that the entry is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// When it happened or began.
    pub unix_ms: u64,
    /// When it last happened again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_unix_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_unix_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_false")]
    pub ongoing: bool,
    /// The agent did not see it end, so it may have ended before `ended_unix_ms`.
    #[serde(skip_serializing_if = "is_false")]
    pub end_unseen: bool,
    /// How many occurrences the entry stands for.
    pub count: u64,
    /// The device id that the chip had then.
    pub slot: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub impact: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// It counts different occurrences that came too fast for an entry each.
    #[serde(skip_serializing_if = "is_false")]
    pub summary: bool,
    /// The first codes that a summary counts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub codes: Vec<String>,
    /// The readings before a fault. In a file they are on a line of their own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub readings: Vec<Point>,
}

pub fn is_false(value: &bool) -> bool {
    !value
}

/// Untrusted text, as an entry may hold it.
pub fn bounded(text: &str) -> String {
    printable(&abridged(text))
}

/// RFC 3339.
pub fn time_text(unix_ms: u64) -> String {
    rfc3339(Timestamp { unix_ms, ..Timestamp::default() })
}

/// Adds the items that `list` lacks, as far as it has room. Returns whether it has grown.
pub fn add_listed(list: &mut Vec<String>, items: &[String]) -> bool {
    let before = list.len();
    for item in items {
        if list.len() < MAX_LISTED && !list.contains(item) {
            list.push(item.clone());
        }
    }
    list.len() > before
}

fn list_text(list: &[String]) -> String {
    let more = if list.len() >= MAX_LISTED { ", ..." } else { "" };
    format!("{}{more}", list.join(", "))
}

impl Entry {
    pub(crate) fn new(kind: &str, name: Option<&str>, text: &str) -> Self {
        let (kind, name) = (kind.to_owned(), name.map(str::to_owned));
        Self { kind, name, text: bounded(text), count: 1, ..Self::default() }
    }

    pub(crate) fn is_named(&self, names: &[&str]) -> bool {
        self.name.as_deref().is_some_and(|name| names.contains(&name))
    }

    /// Whether it is a reason that kept work off the chip.
    pub fn is_harmful(&self) -> bool {
        self.kind == kind::REASON && self.impact.as_deref().is_some_and(|impact| impact != "report")
    }

    /// Whether it is a harmful reason that the hardware gave, unlike a cordon or a pause.
    pub fn is_fault(&self) -> bool {
        self.is_harmful()
            && (self.level.is_some() || self.is_named(&["lost", "alarm", "no-answer"]))
    }

    /// Whether it is something that the agent or an operator did about the chip.
    pub fn is_attempt(&self) -> bool {
        [kind::RESET, kind::TEST, kind::EVICTION, kind::CONTAINERS, kind::OPERATOR]
            .contains(&self.kind.as_str())
    }

    /// The last time at which it is known to have changed.
    pub fn latest_unix_ms(&self) -> u64 {
        self.unix_ms.max(self.last_unix_ms.max(self.ended_unix_ms).unwrap_or(0))
    }

    /// A short label, such as `fault 80E01801`.
    pub fn what(&self) -> String {
        let label = match &self.name {
            Some(name) if self.kind == kind::REASON => name,
            _ => &self.kind,
        };
        printable(&match &self.code {
            Some(code) => format!("{label} {code}"),
            None => label.clone(),
        })
    }

    /// One line with all but the label and the time at which it began.
    pub fn describe(&self) -> String {
        let mut parts = Vec::new();
        if self.summary {
            let name = self.name.as_ref().filter(|_| self.kind != kind::REASON);
            let name = name.map(|name| format!(" ({name})")).unwrap_or_default();
            parts.push(format!("{} more{name}, too many to list", self.count));
        } else if !self.text.is_empty() {
            parts.push(self.text.clone());
        }
        if !self.codes.is_empty() {
            parts.push(list_text(&self.codes));
        }
        parts.extend(self.level.clone());
        match &self.pods[..] {
            [] => {}
            pods if self.kind == kind::POD => parts.push(list_text(pods)),
            [pod] => parts.push(format!("pod {pod}")),
            pods => parts.push(format!("pods {}", list_text(pods))),
        }
        if self.count > 1 && !self.summary {
            parts.push(format!("{} times", self.count));
        }
        parts.extend(self.duration_text());
        printable(&parts.join("; "))
    }

    fn duration_text(&self) -> Option<String> {
        if self.ongoing {
            return Some("ongoing".to_owned());
        }
        let end = self.ended_unix_ms.or(self.last_unix_ms)?;
        let duration = format_duration(Duration::from_millis(end.saturating_sub(self.unix_ms)));
        Some(if self.end_unseen {
            format!("for at most {duration}")
        } else if self.count > 1 {
            format!("within {duration}")
        } else {
            format!("for {duration}")
        })
    }
}
