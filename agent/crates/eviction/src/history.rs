//! What has become of evictions since the agent started.

use std::collections::BTreeMap;

use npu_agent_model::{
    Eviction, EvictionOutcome, EvictionState, EvictionView, Hold, Timestamp, Transition,
};
use npu_hal::DeviceId;

const MAX_RECENT: usize = 32;
/// Each count is a series of a metric. Beyond this many, further codes are counted as `other`.
const MAX_COUNTS: usize = 128;

#[derive(Default)]
pub struct History {
    /// Oldest first.
    pub recent: Vec<EvictionView>,
    pub counts: BTreeMap<(DeviceId, String, EvictionOutcome), u64>,
    /// Those since the last output.
    pub transitions: Vec<Transition>,
}

impl History {
    pub fn evicted(&mut self, eviction: &Eviction, now: Timestamp) {
        self.count(eviction, EvictionOutcome::Evicted);
        self.remember(eviction, EvictionState::Evicted, now);
        self.transitions.push(Transition::Evicted(eviction.clone()));
    }

    pub fn would_evict(&mut self, eviction: &Eviction, now: Timestamp) {
        self.count(eviction, EvictionOutcome::DryRun);
        self.remember(eviction, EvictionState::WouldEvict, now);
        self.transitions.push(Transition::WouldEvict(eviction.clone()));
    }

    pub fn held(&mut self, eviction: &Eviction, hold: &Hold) {
        self.count(eviction, EvictionOutcome::Held);
        self.transitions.push(Transition::EvictionHeld(eviction.clone(), hold.clone()));
    }

    pub fn called_off(&mut self, eviction: Eviction) {
        self.transitions.push(Transition::EvictionCalledOff(eviction));
    }

    fn remember(&mut self, eviction: &Eviction, state: EvictionState, since: Timestamp) {
        self.recent.retain(|earlier| earlier.eviction.uid != eviction.uid);
        self.recent.push(EvictionView { eviction: eviction.clone(), state, since });
        self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT));
    }

    fn count(&mut self, eviction: &Eviction, outcome: EvictionOutcome) {
        let mut key = (eviction.chip.clone(), eviction.code.clone(), outcome);
        if self.counts.len() >= MAX_COUNTS && !self.counts.contains_key(&key) {
            key.1 = "other".to_owned();
        }
        *self.counts.entry(key).or_default() += 1;
    }
}
