//! Repeated measurements, and how a figure is written.

use std::time::Duration;

#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// In seconds.
    pub fn push(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64());
    }

    /// The least sample that this share of them do not exceed.
    pub fn quantile(&self, share: f64) -> f64 {
        let sorted = self.sorted();
        sorted[((share * sorted.len() as f64).ceil() as usize).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        let sorted = self.sorted();
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }
}

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    /// Bytes of memory.
    Memory,
    /// Bytes of a file or a page.
    Size,
    Cores,
    Count,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Seconds if value < 1.0 => format!("{} ms", rounded(value * 1e3)),
            Self::Seconds => format!("{} s", rounded(value)),
            Self::Memory => format!("{} MiB", rounded(value / f64::from(1 << 20))),
            Self::Size if value < 1e6 => format!("{} kB", rounded(value / 1e3)),
            Self::Size => format!("{} MB", rounded(value / 1e6)),
            Self::Cores => format!("{}%", rounded(value * 100.0)),
            Self::Count if value.fract() == 0.0 => value.to_string(),
            Self::Count => rounded(value),
        }
    }
}

/// To three digits, or to a whole number.
pub fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 4.0) as usize)
}
