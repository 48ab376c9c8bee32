//! Numbers each version of the state, and tracks which of them is on disk.

use npu_agent_model::StorageStatus;
use npu_agent_state::PersistedState;

pub struct Checkpoint {
    /// The state that was last handed out to be written.
    latest: PersistedState,
    status: StorageStatus,
}

impl Checkpoint {
    pub fn new(on_disk: PersistedState) -> Self {
        Self { latest: on_disk, status: StorageStatus::default() }
    }

    pub fn status(&self) -> &StorageStatus {
        &self.status
    }

    /// Returns the state if it has changed, and so must be written.
    pub fn update(&mut self, state: PersistedState) -> Option<PersistedState> {
        if state == self.latest {
            return None;
        }
        self.status.latest = self.status.next_revision();
        self.latest = state.clone();
        Some(state)
    }

    pub fn stored(&mut self, revision: u64) {
        self.status.stored = revision;
        self.status.error = None;
    }

    pub fn failed(&mut self, error: String) {
        self.status.error = Some(error);
    }
}
