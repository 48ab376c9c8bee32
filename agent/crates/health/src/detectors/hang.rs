//! Notices a job that holds a chip and makes no progress. A reading that failed is never evidence.

use npu_hal::{Group, Memory, Quantity, Sample};

use super::policy::{HangRule, JOB_HUNG};
use super::{Cause, Level, Moment, Policy, Reason, Timestamp, Timing, EndCondition};

/// The network is also sampled out of turn, and a short round would prove nothing.
const MIN_POLLS_PER_ROUND: u32 = 50;

#[derive(Default)]
pub struct HangWatch {
    current: Progress,
    /// As the last round ended.
    previous: Option<Progress>,
    round_ends: Moment,
    idle_rounds: u32,
    pub since: Option<Timestamp>,
}

#[derive(Default)]
struct Progress {
    peak_load: Option<f64>,
    memory_percent: Option<f64>,
    /// Each process and its CPU time.
    processes: Option<Vec<(u32, u64)>>,
    /// Always 0 on a chip with no port in use.
    packets: Option<f64>,
}

impl Progress {
    fn stalled_since(&self, earlier: &Self, rule: &HangRule) -> Option<bool> {
        let (now, then) = (self.processes.as_ref()?, earlier.processes.as_ref()?);
        let cpu = |all: &[(u32, u64)]| {
            all.iter().map(|(_, milliseconds)| *milliseconds as f64 / 1000.0).sum::<f64>()
        };
        Some(
            !now.is_empty()
                && now.iter().map(|(pid, _)| pid).eq(then.iter().map(|(pid, _)| pid))
                && self.peak_load? < rule.load_percent
                && self.memory_percent? - earlier.memory_percent? <= rule.memory_growth_percent
                && (self.packets? - earlier.packets?).abs() < rule.packets
                && cpu(now) - cpu(then) < rule.cpu_seconds,
        )
    }
}

impl HangWatch {
    pub fn recall(since: Option<Timestamp>) -> Self {
        Self { since, ..Self::default() }
    }

    /// Each sample of the network, the slowest group, ends a round.
    pub fn sampled(
        &mut self,
        group: Group,
        sample: &Sample,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) {
        let Some(rule) = &policy.hang else { return *self = Self::default() };
        let current = &mut self.current;
        match group {
            Group::Utilization => {
                let load = sample.get(Quantity::CorePercent).unwrap_or(f64::INFINITY);
                current.peak_load = Some(current.peak_load.map_or(load, |peak| peak.max(load)));
            }
            Group::Memory => current.memory_percent = memory_percent(sample),
            Group::Processes => {
                let timed = sample
                    .processes
                    .as_ref()
                    .map(|all| all.iter().map(|it| Some((it.pid, it.cpu_milliseconds?))));
                current.processes = timed.and_then(Iterator::collect);
                current.processes.iter_mut().for_each(|all| all.sort_unstable());
            }
            Group::Network if now.at >= self.round_ends => {
                current.packets = sample
                    .get(Quantity::NetworkPackets)
                    .or(sample.errors.is_empty().then_some(0.0));
                if let Some(previous) = &self.previous {
                    let stalled = current.stalled_since(previous, rule) == Some(true);
                    self.idle_rounds = if stalled { self.idle_rounds.saturating_add(1) } else { 0 };
                    self.since = self
                        .since
                        .or((self.idle_rounds >= rule.rounds).then_some(now))
                        .filter(|_| stalled);
                }
                self.previous = Some(std::mem::take(current));
                self.round_ends = now.at + timing.poll_interval * MIN_POLLS_PER_ROUND;
            }
            _ => {}
        }
    }

    pub fn reason(&self, policy: &Policy) -> Option<Reason> {
        let level = policy.level(JOB_HUNG).unwrap_or(Level::NotHandle);
        Some(Reason {
            since: self.since.filter(|_| policy.hang.is_some())?,
            cause: Cause::Hang(level),
            impact: policy.impact(JOB_HUNG, level),
            end_condition: EndCondition::Described("ends when the job makes progress or ends"),
        })
    }
}

fn memory_percent(sample: &Sample) -> Option<f64> {
    let share = |memory| {
        Some(
            sample.get(Quantity::UsedMebibytes(memory))?
                / sample.get(Quantity::TotalMebibytes(memory))?,
        )
    };
    share(Memory::Hbm).or_else(|| share(Memory::Ddr)).map(|share| share * 100.0)
}
