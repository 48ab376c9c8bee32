//! How often each group of readings is taken, and for how long it is believed.

use std::time::Duration;

use npu_hal::Group;
use serde::{Deserialize, Serialize};

use super::Timing;

/// The groups in which operators choose metrics. They are those of the vendor's exporter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricGroup {
    Version,
    NodeBase,
    Utilization,
    Npu,
    Hbm,
    Ddr,
    Network,
    Roce,
    Optical,
    Hccs,
    Pcie,
    Sio,
    Ub,
    Vnpu,
}

impl MetricGroup {
    pub const ALL: [(&str, Self); 14] = [
        ("version", Self::Version),
        ("nodeBase", Self::NodeBase),
        ("utilization", Self::Utilization),
        ("npu", Self::Npu),
        ("hbm", Self::Hbm),
        ("ddr", Self::Ddr),
        ("network", Self::Network),
        ("roce", Self::Roce),
        ("optical", Self::Optical),
        ("hccs", Self::Hccs),
        ("pcie", Self::Pcie),
        ("sio", Self::Sio),
        ("ub", Self::Ub),
        ("vnpu", Self::Vnpu),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rate {
    Off,
    Usual,
    Every(Duration),
}

/// What an operator has chosen, by [`MetricGroup`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates([Option<Rate>; MetricGroup::ALL.len()]);

impl Rates {
    pub const USUAL: Self = Self([None; MetricGroup::ALL.len()]);

    pub fn of(&self, group: MetricGroup) -> Rate {
        self.0[group as usize].unwrap_or(Rate::Usual)
    }

    /// Returns the choice that this replaces.
    pub fn set(&mut self, group: MetricGroup, rate: Rate) -> Option<Rate> {
        self.0[group as usize].replace(rate)
    }

    pub fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|group| self.0[group].or(other.0[group])))
    }
}

impl Timing {
    /// What verdicts and `status` rest on. A choice of metrics can only make these more frequent.
    pub fn schedule(&self) -> [(Group, Duration); 6] {
        use MetricGroup::*;
        let groups: [(_, _, &[_]); 6] = [
            (Group::Utilization, 1, &[Utilization]),
            (Group::Sensors, 5, &[Npu]),
            (Group::Memory, 5, &[Hbm, Ddr]),
            (Group::Processes, 5, &[Npu]),
            (Group::Ecc, 60, &[Hbm]),
            (Group::Network, 60, &[]),
        ];
        groups.map(|(group, polls, shown_in)| {
            let chosen = shown_in.iter().filter_map(|it| match self.rates.of(*it) {
                Rate::Every(interval) => Some(interval.max(self.poll_interval)),
                Rate::Off | Rate::Usual => None,
            });
            (group, chosen.fold(self.poll_interval * polls, Duration::min))
        })
    }

    /// The slow groups, which only metrics need. Those that are off are not read.
    pub fn link_schedule(&self) -> impl Iterator<Item = (Group, Duration)> {
        let groups = [
            (Group::Partitions, MetricGroup::Vnpu),
            (Group::Traffic, MetricGroup::Network),
            (Group::Roce, MetricGroup::Roce),
            (Group::Optical, MetricGroup::Optical),
            (Group::Ub, MetricGroup::Ub),
            (Group::Sio, MetricGroup::Sio),
            (Group::Hccs, MetricGroup::Hccs),
            (Group::Pcie, MetricGroup::Pcie),
        ];
        groups.into_iter().filter_map(|(group, shown_in)| match self.rates.of(shown_in) {
            Rate::Off => None,
            Rate::Usual => Some((group, self.poll_interval * 60)),
            Rate::Every(interval) => Some((group, interval)),
        })
    }

    /// The age past which a reading is no longer shown.
    pub fn max_age(&self, group: Group) -> Duration {
        // The slow groups share a lane, so each may have to wait for the others.
        let slow = self.link_schedule().map(|(group, interval)| (group, interval * 2));
        let mut all = self.schedule().into_iter().chain(slow);
        let interval = all.find(|(known, _)| *known == group);
        interval.map_or(Duration::ZERO, |(_, interval)| interval) + self.answer_timeout
    }
}
