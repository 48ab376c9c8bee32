//! The settings that let the agent move work off a chip, repair it and test it. All are opt-in.

use std::time::Duration;

use strum::{IntoStaticStr, VariantArray};

use crate::value::{Value, one_of, parse_choice};

/// Apart from `has_acceptance_test`, each field is the setting of the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recovery {
    pub evict_pods: EvictPods,
    pub evict_delay: Duration,
    pub evict_limit: u32,
    pub reset_when_busy: ResetWhenBusy,
    pub reset_hold_timeout: Duration,
    pub container_recovery: ContainerRecovery,
    pub has_acceptance_test: bool,
    pub acceptance_timeout: Duration,
}

impl Recovery {
    /// Whether the node may come to need a [`crate::Permit`].
    pub fn needs_permit(&self) -> bool {
        self.evict_pods != EvictPods::Off || self.reset_when_busy != ResetWhenBusy::Wait
    }

    /// Whether Evictions are sent, be it only as dry runs.
    pub fn may_evict(&self) -> bool {
        self.evict_pods != EvictPods::Off
    }
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            evict_pods: EvictPods::Off,
            evict_delay: Duration::from_secs(10),
            evict_limit: 3,
            reset_when_busy: ResetWhenBusy::Wait,
            reset_hold_timeout: Duration::from_secs(60 * 60),
            container_recovery: ContainerRecovery::Never,
            has_acceptance_test: false,
            acceptance_timeout: Duration::from_secs(30 * 60),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EvictPods {
    Off,
    DryRun,
    On,
}

impl Value for EvictPods {
    const SWITCH: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match bool::parse(text) {
            Ok(true) => Ok(Self::On),
            Ok(false) => Ok(Self::Off),
            Err(_) => {
                one_of(text, &[("true", Self::On), ("false", Self::Off), ("dry-run", Self::DryRun)])
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum ResetWhenBusy {
    Wait,
    Hold,
    Evict,
}

impl Value for ResetWhenBusy {
    fn parse(text: &str) -> Result<Self, String> {
        parse_choice(text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum ContainerRecovery {
    Never,
    Chip,
    Group,
}

impl Value for ContainerRecovery {
    fn parse(text: &str) -> Result<Self, String> {
        parse_choice(text)
    }
}
