//! Closes the driver while the node is paused, and opens it again afterwards.

use npu_agent_model::{DriverState, Input};
use tokio::time::Instant;

use super::Supervisor;
use crate::supervisor::open_probes::Role;

const PAUSED: &str = "the node was paused";

impl Supervisor {
    pub(super) fn must_close(&self) -> bool {
        self.view_matches(|view| view.must_close)
    }

    /// When to end the probes, if any must end. A partition call gets its time to finish first.
    pub(super) fn close_time(&self) -> Option<Instant> {
        let has_probe = self.opening.is_some()
            || self.open.serving.is_some()
            || !self.open.retained_chips().is_empty();
        if !has_probe || !self.must_close() {
            return None;
        }
        if self.pending_partition_commands.is_empty() {
            // This is in the past, so the timer fires even while reports keep coming.
            return Some(self.last_partition_command);
        }
        Some(self.last_partition_command + self.config.timing.answer_timeout)
    }

    pub(super) async fn close_probes(&mut self) {
        self.discard_opening();
        for role in [Role::Serving, Role::Retained] {
            if let Some(probe) = self.open.take(role) {
                self.close(probe, PAUSED).await;
            }
        }
        self.publish_pid();
        self.abandon_partition_commands(PAUSED).await;
        self.next_start = Instant::now();
    }

    /// Call this only once every probe has ended: operators start the driver's installer on it.
    pub(super) async fn report_closed(&mut self) {
        self.absent = false;
        self.reported_closed = true;
        self.engine.send([Input::DriverNotOpen(self.driver, DriverState::Paused)]).await;
    }

    pub(super) async fn resume_if_due(&mut self) {
        let was_paused = self.paused;
        self.paused = self.must_close();
        // A pause that has ended before the serving probe did changes nothing.
        if self.paused || !was_paused || self.open.serving.is_some() {
            return;
        }
        self.discard_opening();
        self.reported_closed = false;
        self.failure_backoff.reset();
        self.next_start = Instant::now();
        if !self.absent {
            self.engine.send([Input::DriverNotOpen(self.driver, DriverState::Opening)]).await;
        }
    }
}
