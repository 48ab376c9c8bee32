//! The modes that the settings ask for, and the chips that rule them out.

use npu_hal::Device;
use npu_hal::ascend::Options;
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use npu_agent_model::{BackendKind, BackendCapabilities};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RequestedModes {
    shares: bool,
    soft_shares: bool,
    dynamic_partitions: bool,
    mixed_insert: bool,
    single_die: Option<bool>,
}

impl RequestedModes {
    pub fn of(driver: BackendKind, settings: &Settings) -> Self {
        if !BackendCapabilities::of(driver).divisible {
            return Self::default();
        }
        let soft_shares = settings.soft_share_dir.is_some();
        Self {
            shares: settings.share_count.0 > 1 && !soft_shares,
            soft_shares,
            dynamic_partitions: settings.dynamic_vnpu,
            mixed_insert: settings.mixed_insert,
            single_die: settings.single_die,
        }
    }

    /// Only what decides the names of chips, for a caller that must change nothing.
    pub fn names_only(self) -> Self {
        Self { mixed_insert: self.mixed_insert, ..Self::default() }
    }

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

    pub fn conflict(&self, device: &Device) -> Option<String> {
        let modes = device.modes;
        let stays_tied =
            self.single_die.filter(|_| modes.single_die).map_or(modes.tied_to_group, |on| !on);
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
        let (id, chip) = (&device.id, &device.identity);
        let board = chip.board.as_deref().unwrap_or("unknown board");
        Some(format!("{setting} conflicts with the hardware: {id} ({}, {board}) {why}", chip.name))
    }
}
