//! The state that waits to be written, and how soon each change in it must be.

use npu_agent_state::{PersistedChip, PersistedState};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    /// Only the faults and alarms that are active have changed. The driver reports those again.
    Routine,
    /// Anything else that can change as often as a fault occurs, above all a count.
    Prompt,
    /// A decision, or something that the core waits to see on disk.
    Immediate,
}

/// The engine replaces this with each new revision. The writer may skip revisions, so their urgency
/// is remembered here.
pub struct PendingState {
    pub(super) revision: u64,
    pub(super) state: PersistedState,
    last_prompt: u64,
    last_immediate: u64,
}

impl PendingState {
    pub(crate) fn new(state: PersistedState) -> Self {
        Self { revision: 0, state, last_prompt: 0, last_immediate: 0 }
    }

    pub(crate) fn update(&mut self, revision: u64, state: PersistedState) {
        let before = std::mem::replace(&mut self.state, state);
        self.revision = revision;
        if !same_decisions(&before, &self.state) {
            self.last_immediate = revision;
        } else if !same_but_for_faults(before, &self.state) {
            self.last_prompt = revision;
        }
    }

    /// That of the most urgent change after this revision. `None` if there is no change.
    pub(super) fn urgency_after(&self, revision: u64) -> Option<Urgency> {
        if self.last_immediate > revision {
            Some(Urgency::Immediate)
        } else if self.last_prompt > revision {
            Some(Urgency::Prompt)
        } else {
            (self.revision > revision).then_some(Urgency::Routine)
        }
    }
}

fn same_decisions(old: &PersistedState, new: &PersistedState) -> bool {
    old.allocation == new.allocation
        && old.id_mappings == new.id_mappings
        && old.reset == new.reset
        && old.containers == new.containers
        && old.hold == new.hold
        && old.absent == new.absent
        && old.pause == new.pause
        && old.chips.len() == new.chips.len()
        && old.chips.iter().zip(&new.chips).all(|(old, new)| same_chip_decisions(old, new))
}

/// The times inside a separation change with every further fault, so only the codes are compared.
fn same_chip_decisions(old: &PersistedChip, new: &PersistedChip) -> bool {
    let (old, new) = (&old.record, &new.record);
    old.cordon == new.cordon
        && old.overrides == new.overrides
        && old.budget == new.budget
        && old.tests == new.tests
        && old.repeat_faults.separated.keys().eq(new.repeat_faults.separated.keys())
        && old.escalations.frequent.keys().eq(new.escalations.frequent.keys())
}

fn same_but_for_faults(mut old: PersistedState, new: &PersistedState) -> bool {
    old.alarms.clone_from(&new.alarms);
    for (old, new) in old.chips.iter_mut().zip(&new.chips) {
        old.record.faults.clone_from(&new.record.faults);
    }
    old == *new
}

#[cfg(test)]
mod tests {
    use npu_agent_model::Moment;
    use npu_agent_state::health::Separation;
    use npu_hal::FaultCode;

    use super::*;

    #[test]
    fn a_change_keeps_its_urgency_until_it_is_written_even_if_it_is_undone() {
        let start = PersistedState { chips: vec![PersistedChip::default()], ..Default::default() };
        let (mut pending, mut state) = (PendingState::new(start.clone()), start.clone());
        let code = FaultCode(1);
        assert_eq!(pending.urgency_after(0), None);

        state.chips[0].record.faults.last_poll.1.push(code);
        pending.update(1, state.clone());
        assert_eq!(pending.urgency_after(0), Some(Urgency::Routine));

        state.chips[0].record.repeat_faults.counts.insert(code, vec![Moment::default()]);
        pending.update(2, state.clone());
        assert_eq!(pending.urgency_after(0), Some(Urgency::Prompt));

        let (since, last_reached, rule) = Default::default();
        let separation = Separation { since, last_reached, rule };
        state.chips[0].record.repeat_faults.separated.insert(code, separation);
        pending.update(3, state);
        pending.update(4, start.clone());
        pending.update(5, start);
        assert_eq!(pending.urgency_after(2), Some(Urgency::Immediate));
        assert_eq!(pending.urgency_after(4), Some(Urgency::Routine));
    }
}
