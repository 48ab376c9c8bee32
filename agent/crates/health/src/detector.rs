//! The interface of a check that needs nothing but one chip's observations.

use npu_agent_model::{Observation, Policy, Reason, Timestamp, Timing};
use npu_agent_state::PersistedChip;
use npu_hal::Device;

use crate::workload::Workload;

/// What a detector may know besides its own state.
pub struct Context<'a> {
    pub device: &'a Device,
    pub policy: &'a Policy,
    pub timing: &'a Timing,
    pub now: Timestamp,
    /// The chip is away, paused or being reset, or is in the grace period after that.
    pub booting: bool,
    pub workload: Workload,
    pub neighbours: Neighbours,
}

impl Context<'_> {
    /// Whether the chip has work. `None` if its load is not known.
    pub fn is_loaded(&self) -> Option<bool> {
        self.workload.is_loaded(self.policy, self.timing, self.now.at)
    }
}

/// The other chips of the same driver, as of the last decision.
#[derive(Clone, Copy, Default)]
pub struct Neighbours {
    /// This chip counts too.
    pub any_booting: bool,
    /// The highest clock among those that have work.
    pub working_megahertz: Option<f64>,
}

/// Each chip has its own instance of each detector.
pub trait Detector: Send {
    /// Called with each observation about the chip. `shared` says that the chip has vNPUs or
    /// several pods, so that its readings describe no single job.
    fn observe(&mut self, _observation: &Observation, _shared: bool, _context: &Context) {}

    /// Called before each decision.
    fn advance(&mut self, _context: &Context) {}

    /// The reason that the chip has now, if any.
    fn reason(&self, context: &Context) -> Option<Reason>;

    /// An operator has run `release`. Only for a detector whose cause is releasable.
    fn release(&mut self) {}

    /// The slot now holds another chip.
    fn chip_replaced(&mut self) {}

    /// Only for a detector whose finding must survive a restart.
    fn save(&self, _stored: &mut PersistedChip) {}

    fn restore(&mut self, _stored: &PersistedChip) {}
}
