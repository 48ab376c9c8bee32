//! What the checks found. Scripts read the JSON: add fields, and change none.

use npu_agent_model::printable;
use serde::Serialize;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Skipped,
    Pass,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub status: Status,
    pub seen: Vec<String>,
    pub cures: Vec<String>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    /// No check failed.
    pub ok: bool,
    checks: Vec<Check>,
}

impl Finding {
    pub fn skipped(why: impl Into<String>) -> Self {
        Self { status: Status::Skipped, seen: vec![why.into()], cures: Vec::new() }
    }

    pub fn pass(seen: impl Into<String>) -> Self {
        Self { status: Status::Pass, ..Self::skipped(seen) }
    }

    pub fn warn(seen: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Status::Warn, seen: vec![seen.into()], cures: vec![cure.into()] }
    }

    pub fn fail(seen: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Status::Fail, ..Self::warn(seen, cure) }
    }

    pub fn fail_or_warn(fails: bool, seen: impl Into<String>, cure: impl Into<String>) -> Self {
        if fails { Self::fail(seen, cure) } else { Self::warn(seen, cure) }
    }

    /// Both findings, with the worse status and each cure once.
    pub fn and(mut self, mut other: Self) -> Self {
        other.cures.retain(|cure| !self.cures.contains(cure));
        self.status = self.status.max(other.status);
        self.seen.extend(other.seen);
        self.cures.extend(other.cures);
        self
    }

    /// All the findings as one, or `None` if there are none.
    pub fn combine(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        findings.into_iter().reduce(Self::and)
    }
}

impl Report {
    pub fn new(checks: impl Into<Vec<Check>>) -> Self {
        let checks = checks.into();
        let ok = checks.iter().all(|check| check.finding.status != Status::Fail);
        Self { version: env!("CARGO_PKG_VERSION"), ok, checks }
    }

    pub fn failures(&self) -> Vec<&'static str> {
        let failed = self.checks.iter().filter(|check| check.finding.status == Status::Fail);
        failed.map(|check| check.name).collect()
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for Check { name, finding } in &self.checks {
            let status = match finding.status {
                Status::Skipped => "skipped",
                Status::Pass => "pass",
                Status::Warn => "WARN",
                Status::Fail => "FAIL",
            };
            let mut heading = format!("{status:9}{name}");
            let cures = finding.cures.iter().map(|cure| format!("Cure: {cure}"));
            for line in finding.seen.iter().cloned().chain(cures) {
                text += &format!("{heading:24}{}\n", printable(&line));
                // Only a check's first line has the heading.
                heading.clear();
            }
        }
        text
    }
}
