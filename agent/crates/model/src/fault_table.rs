//! The built-in table of chip fault codes, `fault_codes.tsv`.

use std::sync::LazyLock;

use npu_hal::FaultCode;

use crate::level::Level;

/// The end of a meaning that names only the component.
const NO_KIND: &str = "kind of fault not public";

/// Sorted by code. Every policy shares it, and its texts stay in the program's file.
static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let mut rows: Vec<_> = include_str!("fault_codes.tsv").lines().filter_map(Row::parse).collect();
    rows.sort_unstable_by_key(|row| row.code);
    rows.shrink_to_fit();
    rows
});

pub(crate) struct Row {
    pub code: FaultCode,
    pub level: Level,
    pub meaning: &'static str,
    pub suspect: Option<Suspect>,
}

/// What to look at, for a fault that a reset does not cure.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Suspect {
    Cooling,
    Link,
    /// The card is worn or damaged.
    Card,
}

impl Row {
    /// `None` for a comment.
    fn parse(line: &'static str) -> Option<Self> {
        let mut columns = line.split('\t');
        let (code, level) = (columns.next()?.parse().ok()?, columns.next()?);
        Some(Self {
            code,
            level: *Level::ALL.iter().find(|known| known.name() == level)?,
            meaning: columns.next()?,
            suspect: columns.next().map(str::parse).transpose().ok()?,
        })
    }

    pub fn names_kind(&self) -> bool {
        !self.meaning.ends_with(NO_KIND)
    }
}

pub(crate) fn rows() -> &'static [Row] {
    &ROWS
}

pub(crate) fn row(code: FaultCode) -> Option<&'static Row> {
    let index = ROWS.binary_search_by_key(&code, |row| row.code).ok()?;
    ROWS.get(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_has_one_row_with_a_short_meaning() {
        let lines = include_str!("fault_codes.tsv").lines();
        for line in lines.filter(|line| !line.starts_with('#')) {
            let Some(Row { code, meaning, .. }) = Row::parse(line) else { panic!("{line}") };
            // A meaning is the value of a metric's label, and a part of a node's condition.
            assert!((5..=90).contains(&meaning.len()) && meaning.is_ascii(), "{line}");
            assert!(!meaning.contains([';', '"']), "{line}");
            assert_eq!(row(code).map(|row| row.meaning), Some(meaning));
        }
        assert!(rows().is_sorted_by(|first, second| first.code < second.code));
    }

    #[test]
    fn the_manual_has_the_tables_counts() {
        let count = |end| rows().iter().filter(|row| row.meaning.ends_with(end)).count();
        let (unconfirmed, without_kind) = (count("(unconfirmed)"), count(NO_KIND));
        let Some(manual) = npu_agent_reference::page("fault-codes.md") else { return };
        for count in [rows().len() - unconfirmed - without_kind, unconfirmed, without_kind] {
            assert!(manual.contains(&format!("| {count} |")), "{count}");
        }
    }
}
