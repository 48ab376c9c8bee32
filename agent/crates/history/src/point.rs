//! A chip's readings at one time, and the table in which a file holds many of them.

use serde::{Deserialize, Serialize};

/// The names of a point's values, in the order of [`Values`].
pub const COLUMNS: [&str; 10] = [
    "load_percent",
    "celsius",
    "memory_celsius",
    "megahertz",
    "rated_megahertz",
    "watts",
    "volts",
    "memory_used_mib",
    "single_bit_errors",
    "double_bit_errors",
];

pub type Values = [Option<f64>; COLUMNS.len()];

/// A value that was not read is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Point {
    pub unix_ms: u64,
    pub load_percent: Option<f64>,
    pub celsius: Option<f64>,
    pub memory_celsius: Option<f64>,
    /// The clock of the AI cores.
    pub megahertz: Option<f64>,
    pub rated_megahertz: Option<f64>,
    pub watts: Option<f64>,
    pub volts: Option<f64>,
    pub memory_used_mib: Option<f64>,
    /// The main memory's ECC counts since the chip booted.
    pub single_bit_errors: Option<f64>,
    pub double_bit_errors: Option<f64>,
}

impl Point {
    pub(crate) fn new(unix_ms: u64, values: Values) -> Self {
        Self {
            unix_ms,
            load_percent: values[0],
            celsius: values[1],
            memory_celsius: values[2],
            megahertz: values[3],
            rated_megahertz: values[4],
            watts: values[5],
            volts: values[6],
            memory_used_mib: values[7],
            single_bit_errors: values[8],
            double_bit_errors: values[9],
        }
    }
}

/// The readings before a fault.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recording {
    /// The fault's entry. It comes first, so that a reader can skip the rest.
    pub id: u64,
    /// When the recording ends.
    pub unix_ms: u64,
    pub columns: Vec<String>,
    /// The milliseconds before the end, and a value for each column. Oldest first.
    pub rows: Vec<(u64, Vec<Option<f64>>)>,
}

impl Recording {
    /// Columns that this build does not know are left out.
    pub fn points(&self) -> Vec<Point> {
        let places = COLUMNS.map(|name| self.columns.iter().position(|column| column == name));
        let point = |(before, row): &(u64, Vec<Option<f64>>)| {
            let values = places.map(|place| *row.get(place?)?);
            Point::new(self.unix_ms.saturating_sub(*before), values)
        };
        self.rows.iter().map(point).collect()
    }
}
