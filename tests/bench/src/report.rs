//! The figures as Markdown, and the samples behind them as JSON.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;

use crate::samples::{Samples, Unit, rounded};
use crate::side::Side;

/// A row that both sides have.
#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub unit: Unit,
    /// Ours should be at most the vendor's divided by this.
    pub target: Option<u32>,
}

impl Row {
    pub const fn new(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, target: None }
    }

    pub const fn target(self, divisor: u32) -> Self {
        Self { target: Some(divisor), ..self }
    }
}

struct Comparison {
    row: Row,
    ours: Option<f64>,
    vendor: Option<f64>,
}

pub struct Report {
    began: Instant,
    comparisons: RefCell<Vec<Comparison>>,
    sections: RefCell<Vec<String>>,
    samples: RefCell<BTreeMap<String, Vec<f64>>>,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            began: Instant::now(),
            comparisons: RefCell::default(),
            sections: RefCell::default(),
            samples: RefCell::default(),
        }
    }
}

impl Report {
    pub fn progress(&self, text: &str) {
        eprintln!("bench: {:>3} s: {text}", self.began.elapsed().as_secs());
    }

    pub fn figure(&self, side: &Side, row: Row, value: f64) {
        self.progress(&format!("{}: {}: {}", side.name(), row.name, row.unit.show(value)));
        let mut all = self.comparisons.borrow_mut();
        let at = all.iter().position(|comparison| comparison.row.name == row.name).unwrap_or_else(
            || {
                all.push(Comparison { row, ours: None, vendor: None });
                all.len() - 1
            },
        );
        match side {
            Side::Ours(_) => all[at].ours = Some(value),
            Side::Vendor(_) => all[at].vendor = Some(value),
        }
    }

    pub fn median(&self, side: &Side, row: Row, samples: &Samples) {
        self.keep(&format!("{}: {}", side.name(), row.name), samples);
        self.figure(side, row, samples.median());
    }

    pub fn keep(&self, name: &str, samples: &Samples) {
        self.samples.borrow_mut().insert(name.to_owned(), samples.0.clone());
    }

    pub fn section(&self, markdown: String) {
        self.sections.borrow_mut().push(markdown);
    }

    pub fn markdown(&self) -> String {
        let all = self.comparisons.borrow();
        let rows = |targets: bool, columns: usize| -> Vec<_> {
            let chosen = all.iter().filter(|comparison| comparison.row.target.is_some() == targets);
            chosen.map(|comparison| comparison.cells()[..columns].to_vec()).collect()
        };
        let ratios = table(
            &["Against the targets", "Ours", "Vendor", "Ratio", "Target", ""],
            &rows(true, 6),
        );
        let others = table(&["Other figures", "Ours", "Vendor", "Ratio"], &rows(false, 4));
        let sections = [ratios, others].into_iter().chain(self.sections.borrow().clone());
        sections.filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
    }

    /// In seconds and bytes.
    pub fn samples(&self) -> serde_json::Result<String> {
        serde_json::to_string(&*self.samples.borrow())
    }
}

impl Comparison {
    fn cells(&self) -> [String; 6] {
        let show =
            |value: Option<f64>| value.map(|value| self.row.unit.show(value)).unwrap_or_default();
        let ratio = self.ours.zip(self.vendor).map(|(ours, vendor)| ours / vendor);
        let ratio = ratio.filter(|ratio| ratio.is_normal());
        let fraction = |ratio: f64| match ratio < 1.0 {
            true => format!("1/{}", rounded(ratio.recip())),
            false => rounded(ratio),
        };
        let verdict = |(ratio, divisor): (f64, u32)| verdict(ratio * f64::from(divisor));
        [
            self.row.name.to_owned(),
            show(self.ours),
            show(self.vendor),
            ratio.map(fraction).unwrap_or_default(),
            self.row.target.map(|divisor| format!("1/{divisor}")).unwrap_or_default(),
            ratio.zip(self.row.target).map(verdict).unwrap_or_default(),
        ]
    }
}

pub fn verdict(times_the_limit: f64) -> String {
    match times_the_limit {
        ..=1.0 => "met".to_owned(),
        over => format!("missed: {} times the limit", rounded(over)),
    }
}

/// Nothing, if there are no rows.
pub fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let rows: String = rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
    format!("| {} |\n|{}\n{rows}", header.join(" | "), "---|".repeat(header.len()))
}
