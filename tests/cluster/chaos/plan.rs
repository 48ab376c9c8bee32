//! Chooses the failures of a round: their order, their lengths and their chips.

use std::time::Duration;

use fastrand::Rng;

use super::pauses::PausedBy;
use super::testbed::{CHIPS, reset_group};

/// Whether a round may end the agent's process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restarts {
    Allowed,
    Never,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// A chip in the resident job's group needs a reset, which it must not get.
    FaultyNeighbour {
        chip: u32,
    },
    FaultStorm {
        faulty: u32,
    },
    Repair {
        chip: u32,
    },
    Separation {
        chip: u32,
    },
    Cordon {
        chip: u32,
    },
    FailingTest {
        chip: u32,
    },
    LateChip {
        chip: u32,
        restarts: Restarts,
    },
    Pause {
        by: PausedBy,
    },
    HungChip {
        chip: u32,
    },
    HungDriver,
    CrashingDriver,
    KillAgent,
    KillProbe,
    KubeletRestart,
    ApiOutage,
    ApiStall,
    FullDisk {
        separating: u32,
        restarts: Restarts,
    },
    BadPolicy,
    /// The host starts again after its cards were changed, and one chip is late.
    Boot {
        paused_by: PausedBy,
        late: u32,
    },
}

pub struct Failure {
    pub kind: Kind,
    /// From the start of the round.
    pub after: Duration,
    pub length: Duration,
    pub random: Rng,
}

/// The resident job's chip never becomes faulty. A neighbour needs a reset throughout.
pub fn round(random: &mut Rng, resident: u32, restarts: Restarts) -> Vec<Failure> {
    let mut others = Vec::from_iter((0..CHIPS).filter(|chip| *chip != resident));
    random.shuffle(&mut others);
    let late = *random.choice(&others).unwrap();
    let mut take = |wanted: &dyn Fn(&u32) -> bool| {
        let at = others.iter().position(wanted).unwrap();
        others.remove(at)
    };
    let near = reset_group(resident);
    let neighbour = take(&|chip| near.contains(chip));
    let mut kinds = vec![
        Kind::FaultStorm { faulty: neighbour },
        Kind::Repair { chip: take(&|chip| !near.contains(chip)) },
        Kind::Separation { chip: take(&|_| true) },
        Kind::FullDisk { separating: take(&|_| true), restarts },
        Kind::Cordon { chip: random.choice([resident, take(&|_| true)]).unwrap() },
        Kind::FailingTest { chip: take(&|_| true) },
        Kind::LateChip { chip: late, restarts },
        Kind::Pause { by: PausedBy::Command },
        Kind::Pause { by: PausedBy::Label },
        Kind::HungChip { chip: random.u32(..CHIPS) },
        Kind::HungDriver,
        Kind::CrashingDriver,
        Kind::KillProbe,
        Kind::KubeletRestart,
        Kind::ApiOutage,
        Kind::ApiStall,
        Kind::BadPolicy,
    ];
    if restarts == Restarts::Allowed {
        kinds.push(Kind::KillAgent);
    }
    random.shuffle(&mut kinds);
    kinds.insert(0, Kind::FaultyNeighbour { chip: neighbour });
    schedule(kinds, random)
}

/// A boot, and two failures while the agent finds the cards again.
pub fn boot(random: &mut Rng, paused_by: PausedBy) -> Vec<Failure> {
    let failures =
        [Kind::KillAgent, Kind::KillProbe, Kind::HungDriver, Kind::CrashingDriver, Kind::ApiStall];
    let mut kinds = vec![Kind::Boot { paused_by, late: random.u32(..CHIPS) }];
    kinds.extend(random.choose_multiple(failures, 2));
    schedule(kinds, random)
}

fn schedule(kinds: Vec<Kind>, random: &mut Rng) -> Vec<Failure> {
    let mut after = Duration::ZERO;
    let next = |kind| {
        after += Duration::from_millis(random.u64(500..5000));
        let length = Duration::from_millis(random.u64(2000..7000));
        Failure { kind, after, length, random: random.fork() }
    };
    kinds.into_iter().map(next).collect()
}
