//! Finds a job that holds a chip and makes no progress. A failed reading never counts as evidence.

use npu_agent_model::{
    Cause, EndCondition, HangRule, JOB_HUNG, Level, Moment, Observation, Reason, Timestamp,
};
use npu_agent_state::PersistedChip;
use npu_hal::{Group, Memory, Quantity, Sample};

use crate::detector::{Context, Detector};

#[derive(Default)]
pub struct Hang {
    current: Round,
    previous: Option<Round>,
    round_ends: Moment,
    stalled_rounds: u32,
    since: Option<Timestamp>,
}

/// The signs of progress in one round. Each is `None` if it could not be read.
#[derive(Default)]
struct Round {
    peak_load: Option<f64>,
    memory_percent: Option<f64>,
    /// Each PID with its CPU time in milliseconds, sorted.
    processes: Option<Vec<(u32, u64)>>,
    /// Always 0 on a chip with no port in use.
    packets: Option<f64>,
}

impl Round {
    /// `None` if a reading is missing.
    fn stalled_since(&self, earlier: &Self, rule: &HangRule) -> Option<bool> {
        let (now, then) = (self.processes.as_ref()?, earlier.processes.as_ref()?);
        let same_processes = now.iter().map(|(pid, _)| pid).eq(then.iter().map(|(pid, _)| pid));
        Some(
            !now.is_empty()
                && same_processes
                && self.peak_load? < rule.load_percent
                && self.memory_percent? - earlier.memory_percent? <= rule.memory_growth_percent
                && (self.packets? - earlier.packets?).abs() < rule.packets
                && cpu_seconds(now) - cpu_seconds(then) < rule.cpu_seconds,
        )
    }
}

impl Hang {
    fn end_round(&mut self, network: &Sample, rule: &HangRule, context: &Context) {
        let without_port = network.errors.is_empty().then_some(0.0);
        self.current.packets = network.get(Quantity::NetworkPackets).or(without_port);
        if let Some(previous) = &self.previous {
            if self.current.stalled_since(previous, rule) == Some(true) {
                self.stalled_rounds = self.stalled_rounds.saturating_add(1);
                if self.stalled_rounds >= rule.rounds {
                    self.since.get_or_insert(context.now);
                }
            } else {
                self.stalled_rounds = 0;
                self.since = None;
            }
        }
        self.previous = Some(std::mem::take(&mut self.current));
        self.round_ends = context.now.at + context.timing.intervals().hang_round;
    }
}

impl Detector for Hang {
    fn observe(&mut self, observation: &Observation, shared: bool, context: &Context) {
        let Observation::Sample(_, group, sample, _) = observation else { return };
        let Some(rule) = context.policy.hang.filter(|_| !shared) else {
            *self = Self::default();
            return;
        };
        match group {
            Group::Utilization => {
                let load = sample.get(Quantity::CorePercent).unwrap_or(f64::INFINITY);
                let peak = self.current.peak_load.map_or(load, |peak| peak.max(load));
                self.current.peak_load = Some(peak);
            }
            Group::Memory => self.current.memory_percent = memory_percent(sample),
            Group::Processes => self.current.processes = cpu_times(sample),
            // The network is the slowest group, so it ends a round. It is also read out of turn
            // after a link changes, which must not cut a round short.
            Group::Network if context.now.at >= self.round_ends => {
                self.end_round(sample, &rule, context);
            }
            _ => {}
        }
    }

    fn reason(&self, context: &Context) -> Option<Reason> {
        let since = self.since.filter(|_| context.policy.hang.is_some())?;
        let level = context.policy.level(JOB_HUNG).unwrap_or(Level::NotHandle);
        Some(Reason {
            cause: Cause::Hang(level),
            impact: context.policy.impact(JOB_HUNG, level),
            since,
            end_condition: EndCondition::Described("ends when the job makes progress or ends"),
        })
    }

    fn save(&self, stored: &mut PersistedChip) {
        stored.hung_since = self.since.map(Into::into);
    }

    fn restore(&mut self, stored: &PersistedChip) {
        self.since = stored.hung_since.map(Into::into);
    }
}

fn cpu_times(sample: &Sample) -> Option<Vec<(u32, u64)>> {
    let mut times = Vec::new();
    for process in sample.processes.as_ref()? {
        times.push((process.pid, process.cpu_milliseconds?));
    }
    times.sort_unstable();
    Some(times)
}

fn cpu_seconds(processes: &[(u32, u64)]) -> f64 {
    processes.iter().map(|(_, milliseconds)| *milliseconds as f64 / 1000.0).sum()
}

fn memory_percent(sample: &Sample) -> Option<f64> {
    let percent = |memory| {
        let used = sample.get(Quantity::UsedMebibytes(memory))?;
        Some(used / sample.get(Quantity::TotalMebibytes(memory))? * 100.0)
    };
    percent(Memory::Hbm).or_else(|| percent(Memory::Ddr))
}
