//! A chip's last acceptance test, as a status shows it.

use std::time::Duration;

use npu_agent_engine::clock::rfc3339;
use npu_agent_model::{ChipView, TestOutcome, format_duration};
use serde::{Deserialize, Serialize};

/// The table shows this many of the output's last lines. The JSON has all that was kept.
const SHOWN_LINES: usize = 10;

/// The result of a chip's last [acceptance test](acceptance.md).
///
/// `output` is a list because printed JSON has no line feed within a string.
#[derive(Serialize, Deserialize)]
pub struct LastTest {
    /// `passed`, `failed` or `inconclusive`.
    pub outcome: String,
    /// How the test ended, in words.
    pub summary: String,
    /// When the test ended, in RFC 3339 form.
    pub ended: String,
    /// How long the test ran.
    pub duration_seconds: u64,
    /// The last lines that the test printed.
    pub output: Vec<String>,
}

impl LastTest {
    pub(super) fn of(chip: &ChipView) -> Option<Self> {
        let result = chip.tests.as_ref()?.last.as_ref()?;
        Some(Self {
            outcome: result.outcome.name().to_owned(),
            summary: result.summary.clone(),
            ended: rfc3339(result.ended),
            duration_seconds: result.duration.as_secs(),
            output: result.output.lines().map(str::to_owned).collect(),
        })
    }

    /// Indented lines for a terminal. The output of a test that passed is left out.
    pub(super) fn lines(&self, chip: &str) -> Vec<String> {
        let Self { outcome, summary, ended, .. } = self;
        let duration = format_duration(Duration::from_secs(self.duration_seconds));
        let mut lines = vec![format!("  {chip}: {outcome} at {ended} after {duration}: {summary}")];
        if outcome != TestOutcome::Passed.name() {
            let hidden = self.output.len().saturating_sub(SHOWN_LINES);
            lines.extend(self.output.iter().skip(hidden).map(|line| format!("    | {line}")));
        }
        lines
    }
}
