//! How many samples are taken, for how long, and at which moments.

use std::time::Duration;

/// A multiple of every period at which either side polls or retries.
const CYCLE: Duration = Duration::from_secs(5);

pub struct Plan {
    /// Each costs a chip.
    pub recoveries: usize,
    pub starts: usize,
    /// Each gives every chip one fault.
    pub fault_rounds: usize,
    pub restarts: usize,
    pub calls: usize,
    pub scrapes: usize,
    /// Each admits a pod for every chip.
    pub volcano_rounds: usize,
    /// The slowest readings come once a minute, so a window is a whole number of these.
    pub minute: Duration,
    pub storm: Duration,
    /// Enough for their table to be more than a pipe holds.
    pub fleet_nodes: usize,
    seed: u64,
}

impl Plan {
    pub fn new(quick: bool, seed: u64) -> Self {
        let pick = |full, few| if quick { few } else { full };
        Self {
            recoveries: pick(5, 1),
            starts: pick(7, 2),
            fault_rounds: pick(2, 1),
            restarts: pick(7, 2),
            calls: pick(300, 20),
            scrapes: pick(40, 5),
            volcano_rounds: pick(3, 1),
            minute: Duration::from_secs(pick(60, 5) as u64),
            storm: Duration::from_secs(pick(5, 2) as u64),
            fleet_nodes: pick(5000, 1200),
            seed,
        }
    }

    pub fn random(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.seed)
    }

    /// One random moment in each equal slice of the cycle, in order, and the same for both sides.
    /// A few of these give a steadier median than many drawn freely.
    pub fn phases(&self, count: usize) -> Vec<Duration> {
        let mut random = self.random();
        (0..count)
            .map(|slice| CYCLE.mul_f64((slice as f64 + random.f64()) / count as f64))
            .collect()
    }
}
