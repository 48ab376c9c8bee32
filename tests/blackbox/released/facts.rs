//! Reduces an output to lines that hold no time, path or reading, and so are the same in every run.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::page::Page;

pub type Facts = BTreeSet<String>;

/// The path and type of every value, such as `.chips[].offered: boolean`.
///
/// Scripts compare some values with fixed words. The keys in `fixed` have their values listed too.
pub fn of_json(document: &Value, fixed: &[&str]) -> Facts {
    let mut facts = Facts::new();
    describe("", document, fixed, &mut facts);
    facts
}

fn describe(path: &str, value: &Value, fixed: &[&str], facts: &mut Facts) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                describe(&format!("{path}[]"), item, fixed, facts);
            }
            "array"
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                describe(&format!("{path}.{key}"), field, fixed, facts);
                if fixed.contains(&key.as_str()) && field.is_string() {
                    facts.insert(format!("{path}.{key} = {field}"));
                }
            }
            "object"
        }
    };
    if !path.is_empty() {
        facts.insert(format!("{path}: {kind}"));
    }
}

/// Each metric's help, type and label names, and the bounds of each histogram.
pub fn of_metrics(text: &str) -> Facts {
    let mut facts = Facts::new();
    for line in text.lines() {
        for keyword in ["HELP", "TYPE"] {
            if let Some(comment) = line.strip_prefix(&format!("# {keyword} ")) {
                let (name, words) = comment.split_once(' ').unwrap();
                facts.insert(format!("{name} {keyword} {words}"));
            }
        }
    }
    for series in Page::parse(text).0 {
        let labels: Vec<_> = series.labels.keys().map(String::as_str).collect();
        facts.insert(format!("{} LABELS {{{}}}", series.name, labels.join(",")));
        if let Some(bound) = series.labels.get("le") {
            facts.insert(format!("{} BOUND {bound}", series.name));
        }
    }
    facts
}

/// The names and types of the fields in a JSON log.
pub fn of_log(log: &str) -> Facts {
    // The last line may be half written.
    let entries = log.lines().filter_map(|line| serde_json::from_str(line).ok());
    entries.flat_map(|entry| of_json(&entry, &[])).collect()
}
