//! The settings that are times, and how often each group of readings is taken.

use std::time::Duration;

use npu_hal::Group;
use serde::{Deserialize, Serialize};

use crate::intervals::Intervals;
use crate::metric_groups::{MetricGroup, Rate, Rates};
use crate::time::Moment;

/// Each field is the setting of the same name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub poll_interval: Duration,
    pub answer_timeout: Duration,
    pub recovery_delay: Duration,
    /// `None` on a host without pods, where any process may use a chip.
    pub process_grace: Option<Duration>,
    pub boot_grace: Duration,
    pub boot_timeout: Duration,
    pub reset_idle: Duration,
    /// The `metric-groups` setting.
    pub rates: Rates,
}

impl Timing {
    /// The default settings, for the tests of crates that do not read settings.
    pub const USUAL: Self = Self {
        poll_interval: Duration::from_secs(1),
        answer_timeout: Duration::from_secs(10),
        recovery_delay: Duration::from_secs(5),
        process_grace: Some(Duration::from_secs(60)),
        boot_grace: Duration::from_secs(60),
        boot_timeout: Duration::from_secs(180),
        reset_idle: Duration::from_secs(60),
        rates: Rates::USUAL,
    };

    pub fn intervals(&self) -> Intervals {
        Intervals::new(self.poll_interval)
    }

    /// How long a chip has to answer while the driver is slow. The driver also counts as slow for
    /// this long after its last slow answer.
    pub fn slow_timeout(&self) -> Duration {
        self.answer_timeout * 6
    }

    /// When a wait for an answer that began at `since` ends, if the driver counts as slow until
    /// `slow_until`.
    pub fn answer_deadline(&self, since: Moment, slow_until: Option<Moment>) -> Moment {
        let (usual, longest) = (since + self.answer_timeout, since + self.slow_timeout());
        slow_until.map_or(usual, |until| until.clamp(usual, longest))
    }

    /// The groups that verdicts and `status` need. The choice of metrics can make them more
    /// frequent, and cannot make them rarer or switch them off.
    pub fn schedule(&self) -> [(Group, Duration); 6] {
        self.schedule_with(self.poll_interval, self.intervals().frequent_readings)
    }

    /// The same for a chip with no process, no load and no fault. No detector needs its load or
    /// memory, so those are read only often enough to be as fresh as the vendor's exporter has them.
    pub fn resting_schedule(&self) -> [(Group, Duration); 6] {
        let Intervals { resting_load, resting_memory, .. } = self.intervals();
        self.schedule_with(resting_load, resting_memory)
    }

    fn schedule_with(&self, load: Duration, memory: Duration) -> [(Group, Duration); 6] {
        let Intervals { frequent_readings, slow_readings, .. } = self.intervals();
        let groups: [(_, _, &[_]); 6] = [
            (Group::Utilization, load, &[MetricGroup::Utilization]),
            (Group::Sensors, frequent_readings, &[MetricGroup::Npu]),
            (Group::Memory, memory, &[MetricGroup::Hbm, MetricGroup::Ddr]),
            (Group::Processes, frequent_readings, &[MetricGroup::Npu]),
            (Group::Ecc, slow_readings, &[MetricGroup::Hbm]),
            (Group::Network, slow_readings, &[]),
        ];
        groups.map(|(group, mut interval, shown_in)| {
            for metric_group in shown_in {
                if let Rate::Every(chosen) = self.rates.of(*metric_group) {
                    interval = interval.min(chosen.max(self.poll_interval));
                }
            }
            (group, interval)
        })
    }

    /// The slow groups. Detectors need the first three, which the choice of metrics cannot make
    /// rarer or switch off. Only metrics need the others, so those that are off are not read.
    pub fn link_schedule(&self) -> impl Iterator<Item = (Group, Duration)> {
        let usual = self.intervals().slow_readings;
        let interval = move |shown_in| match self.rates.of(shown_in) {
            Rate::Off => None,
            Rate::Usual => Some(usual),
            Rate::Every(interval) => Some(interval),
        };
        let optical = interval(MetricGroup::Optical).map_or(usual, |chosen| chosen.min(usual));
        let for_detectors =
            [(Group::LinkHealth, usual), (Group::EccRecords, usual), (Group::Optical, optical)];
        let for_metrics = [
            (Group::Partitions, MetricGroup::Vnpu),
            (Group::Traffic, MetricGroup::Network),
            (Group::Roce, MetricGroup::Roce),
            (Group::Ub, MetricGroup::Ub),
            (Group::Sio, MetricGroup::Sio),
            (Group::Hccs, MetricGroup::Hccs),
            (Group::Pcie, MetricGroup::Pcie),
        ];
        let shown = for_metrics
            .into_iter()
            .filter_map(move |(group, shown_in)| Some((group, interval(shown_in)?)));
        for_detectors.into_iter().chain(shown)
    }

    /// The age past which a reading is no longer shown.
    pub fn max_age(&self, group: Group) -> Duration {
        // The slow groups share one thread, so each may have to wait for the others.
        let slow = self.link_schedule().map(|(group, interval)| (group, interval * 2));
        let mut all = self.resting_schedule().into_iter().chain(slow);
        let interval = all.find(|(known, _)| *known == group);
        interval.map_or(Duration::ZERO, |(_, interval)| interval) + self.answer_timeout
    }
}
