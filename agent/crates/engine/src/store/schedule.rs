//! Decides when the state is written. On a calm node that is at every change. In a storm of faults
//! the changes that can wait are written together.

use std::time::Duration;

use npu_agent_model::Intervals;
use tokio::time::Instant;

use super::pending::Urgency;
use crate::handle::Revisions;

/// Each kind of change is written at once for its first burst, and then once an interval.
const PROMPT_BURST: u32 = 20;
const PROMPT_INTERVAL: Duration = Duration::from_secs(1);
const ROUTINE_BURST: u32 = 10;
const ROUTINE_INTERVAL: Duration = Duration::from_secs(10);
/// A state with running timers is written at least this often, which bounds the time that they
/// lose in a power cut.
const HEARTBEAT: Duration = Duration::from_secs(600);

/// One visit to the disk.
#[derive(Clone, Copy)]
pub struct Job {
    /// Whether to write the latest state. If not, the last one is checked.
    pub writes: bool,
    /// Whether to bring the spare up to date too.
    pub with_spare: bool,
}

pub enum Next {
    Now(Job),
    /// Ask again then, or when anything changes.
    NotBefore(Instant),
}

/// A token bucket.
struct Pace {
    burst: u32,
    interval: Duration,
    /// When all the writes so far will have been paid for.
    settled: Instant,
}

impl Pace {
    fn allows_in(&self, now: Instant) -> Duration {
        let owed = self.settled.saturating_duration_since(now);
        owed.saturating_sub(self.interval * (self.burst - 1))
    }

    fn spend(&mut self, now: Instant) {
        self.settled = self.settled.max(now) + self.interval;
    }
}

pub struct Schedule {
    intervals: Intervals,
    prompt: Pace,
    routine: Pace,
    /// The revisions that each file has, or has failed to take.
    pub attempted: Revisions,
    failed: bool,
    /// The spare lacks more than routine changes.
    spare_is_owed: bool,
    next_check: Instant,
    next_heartbeat: Option<Instant>,
}

impl Schedule {
    pub fn new(intervals: Intervals, now: Instant) -> Self {
        Self {
            intervals,
            prompt: Pace { burst: PROMPT_BURST, interval: PROMPT_INTERVAL, settled: now },
            routine: Pace { burst: ROUTINE_BURST, interval: ROUTINE_INTERVAL, settled: now },
            attempted: Revisions::default(),
            failed: false,
            spare_is_owed: true,
            next_check: now,
            next_heartbeat: None,
        }
    }

    /// `unwritten` is the urgency of what has changed since the last write. Callers are waiting for
    /// the revisions in `awaited`.
    pub fn next(&mut self, unwritten: Option<Urgency>, awaited: Revisions, now: Instant) -> Next {
        let spare_is_awaited = awaited.spare > self.attempted.spare;
        let pace = match unwritten {
            Some(Urgency::Prompt) => Some(&mut self.prompt),
            Some(Urgency::Routine) => Some(&mut self.routine),
            Some(Urgency::Immediate) | None => None,
        };
        let mut writes =
            unwritten == Some(Urgency::Immediate) || awaited.state > self.attempted.state;
        let mut wake = self.next_check;
        if let Some(pace) = pace.filter(|_| !writes) {
            let wait = pace.allows_in(now);
            wake = wake.min(now + wait);
            writes = wait.is_zero();
            if writes {
                pace.spend(now);
            }
        }
        if writes {
            self.spare_is_owed |= unwritten != Some(Urgency::Routine);
            return Next::Now(Job { writes, with_spare: spare_is_awaited });
        }
        if !spare_is_awaited && now < self.next_check {
            return Next::NotBefore(wake);
        }
        // The next write leaves this state in the spare anyway. Copying it now would double the
        // writes of a storm, so that is done only if it matters and the next write is far off.
        let catches_up = match unwritten {
            None => true,
            Some(urgency) => urgency == Urgency::Routine && self.spare_is_owed,
        };
        let writes = self.failed || self.next_heartbeat.is_some_and(|due| now >= due);
        Next::Now(Job { writes, with_spare: spare_is_awaited || catches_up })
    }

    /// The state of this revision is about to be written.
    pub fn writing(&mut self, revision: u64, has_clocks: bool, now: Instant) {
        self.attempted.state = revision;
        self.next_heartbeat = has_clocks.then(|| now + HEARTBEAT);
    }

    pub fn finished(&mut self, job: Job, failed: bool, now: Instant) {
        self.failed = failed;
        if failed || job.with_spare {
            self.attempted.spare = self.attempted.state;
        }
        self.spare_is_owed &= failed || !job.with_spare;
        let Intervals { store_catch_up, store_check, .. } = self.intervals;
        let spare_lags = job.writes && !job.with_spare && !failed;
        self.next_check = now + if spare_lags { store_catch_up } else { store_check };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    /// How many files are written in ten minutes, if each step brings the change that `change` gives it.
    fn writes(change: impl Fn(u32) -> Option<Urgency>) -> u32 {
        let start = Instant::now();
        let mut schedule = Schedule::new(Intervals::new(Duration::from_secs(1)), start);
        let (mut unwritten, mut spare_lags, mut count) = (None, false, 0);
        for step in 0..60_000 {
            let now = start + STEP * step;
            unwritten = change(step).or(unwritten);
            if let Next::Now(job) = schedule.next(unwritten, Revisions::default(), now) {
                if job.writes {
                    (unwritten, spare_lags, count) = (None, true, count + 1);
                }
                if job.with_spare && spare_lags {
                    (spare_lags, count) = (false, count + 1);
                }
                schedule.finished(job, false, now);
            }
        }
        count
    }

    #[test]
    fn a_storm_is_written_at_its_pace_and_the_spare_does_not_double_that() {
        assert_eq!(writes(|_| Some(Urgency::Routine)), 70);
        assert_eq!(writes(|_| Some(Urgency::Prompt)), 619);
        assert_eq!(writes(|_| Some(Urgency::Immediate)), 60_000);
    }

    #[test]
    fn a_lone_change_reaches_both_files_and_then_nothing_is_written() {
        assert_eq!(writes(|step| (step == 7).then_some(Urgency::Routine)), 2);
    }
}
