//! Generates the tables of settings in `docs/reference/settings.md`.

use npu_agent_reference::{assert_current, one_line, table};

use super::settings::{ROWS, key_of};

pub struct Row {
    /// Empty if the row is in the same section as the one before it.
    pub begins_section: &'static str,
    pub field: &'static str,
    pub variable_suffix: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    pub details: &'static [&'static str],
}

fn cells(row: &Row) -> [String; 3] {
    let default = match row.default {
        "" => "Not set".to_owned(),
        value => format!("`{value}`"),
    };
    let meaning = one_line(&[&format!("{}.", row.help), &one_line(row.details)]);
    [format!("`{}`", key_of(row.field)), default, meaning]
}

#[test]
fn the_reference_of_the_settings_is_current() {
    let mut text = String::new();
    for rows in ROWS.chunk_by(|_, next| next.begins_section.is_empty()) {
        let settings = table(["Setting", "Default", "Meaning"], rows.iter().map(cells));
        text += &format!("### {}\n\n{settings}\n", rows[0].begins_section);
    }
    assert_current("settings.md", "settings", &text);
}

/// The page gives this rule in place of a list of variables.
#[test]
fn each_variable_is_named_after_its_setting() {
    for row in ROWS {
        assert_eq!(row.variable_suffix, row.field.to_uppercase());
    }
}
