//! Whether a chip can be tested now, and whether its test can go on.

use npu_agent_model::{Activity, Cause, Impact, Reason, Rule};
use npu_hal::LogicalId;

use super::record::Occasion;
use crate::facts::{ChipFacts, NodeFacts};

/// What the core knows about a chip, besides its [`ChipFacts`].
pub struct TestSubject {
    /// All of the chip's reasons.
    pub reasons: Vec<Reason>,
    /// `None` while it is not known, or may have changed since the driver was opened.
    pub logical: Option<LogicalId>,
}

/// Why a test must end early, or why its pass does not count.
#[derive(Clone)]
pub struct Interruption {
    pub why: String,
    /// The cause has nothing to do with the test, so the next one need not wait.
    pub postpones: bool,
}

impl Interruption {
    pub fn with_back_off(why: impl Into<String>) -> Self {
        Self { why: why.into(), postpones: false }
    }

    pub fn postponing(why: impl Into<String>) -> Self {
        Self { why: why.into(), postpones: true }
    }
}

/// Why a chip that has this reason needs a test once it has ended.
pub fn occasion(reason: &Reason) -> Option<Occasion> {
    match reason.cause {
        Cause::Escalation { rule, .. }
            if rule != Rule::Duration && reason.impact > Impact::Report =>
        {
            Some(Occasion::Separation)
        }
        // That is a fault of the host or its switches, on which a test of the chip says nothing.
        Cause::NodeAlarm { .. } => None,
        _ => (reason.impact == Impact::Evict).then_some(Occasion::Fault),
    }
}

/// Whether no automatic test starts while this cause withholds the chip.
pub fn delays_test(cause: &Cause) -> bool {
    // The operator who is to let the chip back will want to see the outcome first.
    !matches!(cause, Cause::Awaiting { .. }) && !cause.is_about_test()
}

impl TestSubject {
    /// The worst reason that rules a test out.
    fn obstacle(&self, despite_cordon: bool) -> Option<&Cause> {
        let withholding = self.reasons.iter().filter(|reason| reason.impact > Impact::Report);
        withholding.map(|reason| &reason.cause).find(|cause| match cause {
            Cause::Cordon { .. } | Cause::AnnotationCordon => !despite_cordon,
            _ => delays_test(cause),
        })
    }

    /// Why the chip is not well enough to be tested. An operator may be working on a cordoned chip,
    /// so that is tested only on request.
    pub(super) fn unwell(&self, chip: &ChipFacts, requested: bool) -> Option<String> {
        if let Some(cause) = self.obstacle(requested) {
            Some(format!("it is withheld ({}: {cause})", cause.kind()))
        } else if !chip.driver_open {
            Some("the driver is not open".to_owned())
        } else if self.logical.is_none() {
            Some("its logical id is not known".to_owned())
        } else if chip.condition.booting && !requested {
            // Its links may still be coming up, and a test of them would condemn the chip.
            Some("it has only just booted (boot-grace)".to_owned())
        } else {
            None
        }
    }

    /// Why a test that began with the logical id `tested` cannot go on, or its pass cannot count.
    pub(super) fn interruption(&self, tested: LogicalId) -> Option<Interruption> {
        match self.obstacle(true) {
            Some(Cause::Paused) => Some(Interruption::postponing("the node was paused")),
            Some(Cause::Resetting(_) | Cause::Emptying { .. }) => {
                Some(Interruption::postponing("the chip's group was to be reset"))
            }
            Some(cause) => {
                let why = format!("the chip was withheld ({}: {cause})", cause.kind());
                Some(Interruption::with_back_off(why))
            }
            None if self.logical != Some(tested) => {
                Some(Interruption::with_back_off("the chip's logical id may have changed"))
            }
            None => None,
        }
    }
}

/// Whether anything may be using the chip. The text is a whole clause.
pub fn activity(chip: &ChipFacts, facts: &NodeFacts) -> Activity {
    match &chip.activity {
        Activity::Busy(why) => Activity::Busy(format!("it {why}")),
        Activity::Unknown(why) => Activity::Unknown(format!("it {why}")),
        Activity::Idle => facts.unattributed_activity.clone(),
    }
}
