//! Generates the tables of `docs/reference/agent-metrics.md`.

use npu_agent_reference::{assert_current, files_in, one_line, table};

use super::list::ROWS;

pub struct Row {
    /// Empty if the row is in the same part of the page as the one before it.
    pub begins_part: &'static str,
    pub name: &'static str,
    pub kind: &'static str,
    pub labels: &'static [&'static str],
    pub meaning: &'static [&'static str],
}

fn cells(row: &Row) -> [String; 4] {
    let labels = Vec::from_iter(row.labels.iter().map(|label| format!("`{label}`")));
    [format!("`{}`", row.name), row.kind.to_lowercase(), labels.join(", "), one_line(row.meaning)]
}

#[test]
fn the_reference_of_the_agents_metrics_is_current() {
    for rows in ROWS.chunk_by(|_, next| next.begins_part.is_empty()) {
        let text = table(["Name", "Type", "Labels", "Meaning"], rows.iter().map(cells));
        assert_current("agent-metrics.md", rows[0].begins_part, &text);
    }
}

#[test]
fn no_metric_of_the_agents_is_added_without_a_declaration() {
    for (file, source) in files_in("agent/crates/telemetry/src/metrics") {
        assert!(!source.contains("\"npu_agent_"), "declare the metric of {file} in series/list.rs");
    }
}

#[cfg(debug_assertions)]
#[test]
#[should_panic(expected = "npu_agent_kubelet_registered is declared with [\"resource\"]")]
fn a_series_with_other_labels_than_declared_fails_a_test() {
    super::KUBELET_REGISTERED.add(&mut super::Families::default(), &[("name", "a")], 1.0);
}
