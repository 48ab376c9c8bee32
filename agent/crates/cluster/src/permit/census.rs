//! Counts the nodes that work must leave. When they are many, the likely cause is a false alarm,
//! and the evicted pods would have nowhere to go.

use std::fmt;
use std::str::FromStr;

use npu_agent_model::{Cause, ChipView, PermitRefusal, Snapshot};

/// `true` or `false` on every node with chips, whether or not its agent evicts. A node without it,
/// as under the vendor's plugin, would never report a fault, and so must not count as a sound one.
pub const LABEL: &str = "npu-agent.io/work-must-leave";

/// Up to this many affected nodes are never too many, so that a small cluster can evict at all.
pub const ALWAYS_ALLOWED: usize = 3;
const MAX_PERCENT: usize = 20;

/// The value of [`LABEL`]. A group that is being emptied for a reset counts too.
pub(crate) fn work_must_leave(snapshot: &Snapshot) -> bool {
    let is_emptying = |chip: &ChipView| {
        chip.reasons.iter().any(|reason| matches!(reason.cause, Cause::Emptying { .. }))
    };
    snapshot.chips.iter().any(|chip| chip.must_leave() || is_emptying(chip))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Census {
    pub affected: usize,
    pub total: usize,
}

impl Census {
    /// The node that asks counts itself as affected, since its own label may lag.
    pub fn with_own_node(others_affected: usize, others: usize) -> Self {
        Self { affected: others_affected + 1, total: others.max(others_affected) + 1 }
    }

    pub fn is_too_many(self) -> bool {
        self.affected > ALWAYS_ALLOWED
            && self.affected.saturating_mul(100) > self.total.saturating_mul(MAX_PERCENT)
    }

    pub fn refusal(self) -> PermitRefusal {
        let Self { affected, total } = self;
        PermitRefusal::TooManyNodes(format!(
            "work must leave {affected} of {total} NPU nodes, which is over {MAX_PERCENT}% and may \
             be a false alarm (kubectl get nodes -l {LABEL}=true)"
        ))
    }
}

/// The form in which one agent leaves its count on a slot for the others, such as `5/20`.
impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.affected, self.total)
    }
}

impl FromStr for Census {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (affected, total) = text.split_once('/').ok_or(())?;
        Ok(Self { affected: affected.parse().map_err(drop)?, total: total.parse().map_err(drop)? })
    }
}
