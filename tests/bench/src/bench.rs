//! What every part of the benchmark works with.

use crate::lab::Lab;
use crate::plan::Plan;
use crate::report::Report;
use crate::side::Side;

pub struct Bench {
    pub lab: Lab,
    pub plan: Plan,
    pub report: Report,
    pub ours: Side,
    pub vendor: Option<Side>,
}

impl Bench {
    pub fn sides(&self) -> impl Iterator<Item = &Side> {
        std::iter::once(&self.ours).chain(&self.vendor)
    }
}
