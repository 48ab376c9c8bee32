//! The things that keep a chip, or its reset group, from being idle.

/// One pod, claim, vNPU or process, or one thing that is not known.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub kind: ObstacleKind,
    pub text: String,
}

/// What the end of the group's pods does to an obstacle. Obstacles are shown in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObstacleKind {
    /// Nothing, so a reset could not follow.
    Lasting,
    /// It goes with some pod, and the agent cannot tell which.
    UnnamedPod,
    /// It goes with a pod that kubelet lists for the chip.
    Pod,
}

impl Obstacle {
    pub fn new(kind: ObstacleKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }
}
