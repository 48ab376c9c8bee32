//! The interface of a check that needs nothing but one chip's observations.

use npu_agent_model::{Observation, Policy, Reason, Timestamp, Timing};
use npu_agent_state::PersistedChip;
use npu_hal::Device;

/// What a detector may know besides its own state.
pub struct Context<'a> {
    pub device: &'a Device,
    pub policy: &'a Policy,
    pub timing: &'a Timing,
    pub now: Timestamp,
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

    /// Only for a detector whose finding must survive a restart.
    fn save(&self, _stored: &mut PersistedChip) {}

    fn restore(&mut self, _stored: &PersistedChip) {}
}
