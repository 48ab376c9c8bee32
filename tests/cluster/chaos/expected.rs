//! What the test has done to the node. The agent is judged by it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::Chips;

#[derive(Clone, Default)]
pub struct Expected {
    /// The chips that must not be offered, why, and since when.
    pub restrictions: BTreeMap<(u32, Restriction), SystemTime>,
    /// The chips that the agent has had a cause to call faulty in this round.
    pub may_be_faulty: Chips,
    /// The part of `may_be_faulty` that we have broken. It lacks healthy chips that a reset has hit.
    pub given_fault: Chips,
    /// Chips that have had a fault which a reset clears, each with when we cleared it.
    pub needed_reset: BTreeMap<u32, Option<SystemTime>>,
    /// Chips that are being cleared of pods, as for a repair.
    pub draining: Chips,
}

/// Why a chip must not be offered. One is added once the agent has shown or confirmed it, and is
/// removed before its cause ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Restriction {
    Separation,
    Cordon,
    PauseByCommand,
    PauseByLabel,
    /// The driver does not list the chip.
    Missing,
    /// This one ends by itself, when the acceptance test next passes on the chip.
    NeedsTest,
    /// The chip needs an acceptance test, and fails each one.
    FailsTest,
}

impl Restriction {
    /// The reason that `status` must show for it, where that is always the same.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self::Separation => Some("separation"),
            Self::Cordon => Some("cordon"),
            Self::PauseByCommand | Self::PauseByLabel => Some("paused"),
            Self::Missing | Self::NeedsTest | Self::FailsTest => None,
        }
    }

    pub fn is_pause(self) -> bool {
        matches!(self, Self::PauseByCommand | Self::PauseByLabel)
    }
}

impl Expected {
    pub fn restrict(&mut self, chip: u32, restriction: Restriction) {
        self.restrictions.insert((chip, restriction), SystemTime::now());
    }

    /// Returns whether the chip had this restriction.
    pub fn lift(&mut self, chip: u32, restriction: Restriction) -> bool {
        self.restrictions.remove(&(chip, restriction)).is_some()
    }

    pub fn chips_with(&self, wanted: Restriction) -> Chips {
        let matching = self.restrictions.keys().filter(|(_, restriction)| *restriction == wanted);
        matching.map(|(chip, _)| *chip).collect()
    }

    /// The start of the oldest pause that is still in force.
    pub fn paused_since(&self) -> Option<SystemTime> {
        let pauses = self.restrictions.iter().filter(|((_, kind), _)| kind.is_pause());
        pauses.map(|(_, since)| *since).min()
    }

    pub fn note_fault(&mut self, chip: u32) {
        self.may_be_faulty.insert(chip);
        self.given_fault.insert(chip);
    }
}
