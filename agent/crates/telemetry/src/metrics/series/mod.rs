//! The declarations of the agent's own metrics, from which their reference page is generated.

#[cfg(test)]
mod reference;

pub use list::*;
use npu_agent_model::Latency;

use super::families::{Families, Labels};

macro_rules! declare {
    ($(
        $([$part:literal])?
        $(#[doc = $meaning:literal])+
        $constant:ident: $type:ident = $name:literal {$($label:ident),*} $help:literal;
    )*) => {
        $(
            $(#[doc = $meaning])+
            pub const $constant: $type = $type(Declaration {
                name: $name,
                help: $help,
                #[cfg(debug_assertions)]
                labels: &[$(stringify!($label)),*],
            });
        )*

        #[cfg(test)]
        pub(super) const ROWS: &[super::reference::Row] = &[$(super::reference::Row {
            begins_part: concat!($($part)?),
            name: $name,
            kind: stringify!($type),
            labels: &[$(stringify!($label)),*],
            meaning: &[$($meaning),+],
        }),*];
    };
}

// This stands below the macro, since it uses it.
mod list;

pub struct Gauge(Declaration);
pub struct Counter(Declaration);
pub struct Histogram(Declaration);

struct Declaration {
    name: &'static str,
    help: &'static str,
    #[cfg(debug_assertions)]
    labels: &'static [&'static str],
}

impl Gauge {
    pub fn add(&self, families: &mut Families, labels: &Labels, value: f64) {
        #[cfg(debug_assertions)]
        self.0.check(labels);
        families.gauge(self.0.name, self.0.help, labels, value);
    }
}

impl Counter {
    pub fn add(&self, families: &mut Families, labels: &Labels, value: f64) {
        #[cfg(debug_assertions)]
        self.0.check(labels);
        families.counter(self.0.name, self.0.help, labels, value);
    }
}

impl Histogram {
    pub fn add(&self, families: &mut Families, labels: &Labels, latency: &Latency) {
        #[cfg(debug_assertions)]
        self.0.check(labels);
        families.histogram(self.0.name, self.0.help, labels, latency);
    }
}

#[cfg(debug_assertions)]
impl Declaration {
    /// Makes every test that scrapes a series check its declared labels. `backend` is the one label
    /// that a series may lack.
    fn check(&self, labels: &Labels) {
        let matches = labels.iter().map(|(name, _)| name).eq(self.labels);
        let is_first_backend = labels.is_empty() && self.labels == ["backend"];
        assert!(matches || is_first_backend, "{} is declared with {:?}", self.name, self.labels);
    }
}
