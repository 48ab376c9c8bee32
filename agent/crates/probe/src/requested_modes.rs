//! The modes that the settings ask for, and whether a chip supports them.

use npu_agent_model::{BackendCapabilities, BackendKind};
use npu_hal::Device;
use npu_hal::ascend::Options;
use serde::{Deserialize, Serialize};

use crate::config::DriverConfig;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RequestedModes {
    shares: bool,
    soft_shares: bool,
    dynamic_partitions: bool,
    mixed_insert: bool,
    single_die: Option<bool>,
}

impl RequestedModes {
    pub fn of(driver: BackendKind, config: &DriverConfig) -> Self {
        if !BackendCapabilities::of(driver).divisible {
            return Self::default();
        }
        let soft_shares = config.soft_share_dir.is_some();
        Self {
            shares: config.share_count > 1 && !soft_shares,
            soft_shares,
            dynamic_partitions: config.dynamic_vnpu,
            mixed_insert: config.mixed_insert,
            single_die: config.single_die,
        }
    }

    /// Keeps only the mode that decides the chips' names, for a probe that must change nothing.
    pub fn names_only(self) -> Self {
        Self { mixed_insert: self.mixed_insert, ..Self::default() }
    }

    /// Whether the probe has to set any mode in the driver.
    pub fn changes_driver(&self) -> bool {
        self.shares || self.soft_shares || self.single_die.is_some()
    }

    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.mixed_insert = self.mixed_insert;
        options.shared = self.shares || self.soft_shares;
        options.single_die = self.single_die;
        options
    }

    /// The message for the first requested mode that the chip does not support.
    pub fn conflict(&self, device: &Device) -> Option<String> {
        let modes = device.modes;
        // Whether the chip will still be usable only together with the rest of its group.
        let stays_tied = match self.single_die {
            Some(single_die) if modes.single_die => !single_die,
            _ => modes.tied_to_group,
        };
        let conflicts = [
            (self.shares && !modes.shares, "share-count", "cannot be shared without quotas"),
            (self.soft_shares && !modes.soft_shares, "soft-share-dir", "has no soft sharing"),
            (
                self.soft_shares && stays_tied,
                "soft-share-dir",
                "can be shared only with single-die on",
            ),
            (
                self.dynamic_partitions && !modes.dynamic_partitions,
                "dynamic-vnpu",
                "cannot make vNPUs on demand",
            ),
            (
                self.mixed_insert && !modes.named_by_product,
                "mixed-insert",
                "is not on a card that can be mixed",
            ),
            (self.single_die == Some(true) && !modes.single_die, "single-die", "has no such mode"),
        ];
        let (_, setting, why) = conflicts.into_iter().find(|(applies, ..)| *applies)?;
        let Device { id, identity: chip, .. } = device;
        let board = chip.board.as_deref().unwrap_or("unknown board");
        Some(format!("{setting} conflicts with the hardware: {id} ({}, {board}) {why}", chip.name))
    }
}
