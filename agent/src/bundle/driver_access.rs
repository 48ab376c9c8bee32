//! Whether the driver may be used now.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use npu_agent_engine::store::peek;
use npu_agent_probe::privileges::Privileges;
use npu_agent_telemetry::status::{Reason, Status};

use super::collect::Deadline;
use super::files::STATE_FILE;
use crate::admin::Request;
use crate::config::{BackendChoice, Settings};
use crate::doctor::in_container;

const PAUSED: &str = "the node is paused";

pub struct DriverAccess {
    pub settings: Arc<Settings>,
    /// The agent's socket, for as long as it answers there.
    pub agent: Option<PathBuf>,
    pub state_dir: PathBuf,
    pub deadline: Deadline,
}

impl DriverAccess {
    /// Call this before each use, since a pause or a reset may begin while the bundle is collected.
    /// A driver's installer fails if a chip is open, and so can a reset.
    pub async fn check(&mut self) -> Result<()> {
        let settings = self.settings.clone();
        self.deadline.blocking(move || check_privileges(&settings)).await?;
        if let Some(socket) = self.agent.take()
            && let Ok(status) = self.deadline.ask::<Status>(socket.clone(), Request::Status).await
        {
            self.agent = Some(socket);
            ensure!(!status.paused, PAUSED);
            let mut reasons = status.chips.iter().flat_map(|chip| &chip.reasons);
            ensure!(!reasons.any(is_reset), "a reset is under way");
            return Ok(());
        }
        let state_dir = self.state_dir.clone();
        self.deadline.blocking(move || check_stored_pause(&state_dir)).await
    }
}

/// The hold of a busy group has the same kind, and a time at which it gives up. It can last for an
/// hour, during which the chips are in use as ever.
fn is_reset(reason: &Reason) -> bool {
    reason.kind == "resetting" && reason.ends_in_seconds.is_none()
}

/// In a container that lacks a privilege, the driver gives it the chips and locks workloads out.
fn check_privileges(settings: &Settings) -> Result<()> {
    if settings.backend != BackendChoice::Mock
        && let Some(shortfall) = Privileges::of_this_process()?.shortfall()
        && (!settings.allow_unprivileged || in_container(&settings.host_root))
    {
        bail!("this process runs {shortfall}");
    }
    Ok(())
}

fn check_stored_pause(state_dir: &Path) -> Result<()> {
    match peek(state_dir) {
        Some(file) => ensure!(file.state.pause.is_none(), PAUSED),
        None => ensure!(
            matches!(state_dir.join(STATE_FILE).try_exists(), Ok(false)),
            "the state cannot be read, so the node may be paused"
        ),
    }
    Ok(())
}
