//! A bench that also sends readings, at their usual intervals.

use npu_hal::{OpticalModule, Quantity, Throttle};

use super::*;

pub const MINUTE: u64 = 60;
pub const NO_KINDS: [&str; 0] = [];

/// Two chips. The test changes the readings of chip 0, and chip 1 works at full speed.
pub struct Rig {
    pub bench: Bench,
    pub samples: BTreeMap<Group, Sample>,
    /// What each counter of [`Group::LinkHealth`] grows by in a minute.
    pub growth: Vec<(Quantity, f64)>,
    seconds: u64,
}

pub fn sample_of(values: &[(Quantity, f64)]) -> Sample {
    let mut sample = Sample::default();
    sample.values = values.to_vec();
    sample
}

fn sensors(megahertz: f64) -> Sample {
    sample_of(&[(Quantity::CoreMegahertz, megahertz), (Quantity::RatedCoreMegahertz, 1800.0)])
}

impl Rig {
    pub fn new() -> Self {
        let mut bench = Bench::with(2, |_| {});
        bench.tick();
        Self { bench, samples: BTreeMap::new(), growth: Vec::new(), seconds: 0 }
    }

    pub fn withholding(check: Check) -> Self {
        let mut rig = Self::new();
        rig.bench.change_policy(|policy| _ = policy.withhold.insert(check));
        rig
    }

    pub fn set(&mut self, group: Group, quantity: Quantity, value: f64) -> &mut Self {
        let values = &mut self.samples.entry(group).or_default().values;
        values.retain(|(known, _)| *known != quantity);
        values.push((quantity, value));
        self
    }

    pub fn link(&mut self, quantity: Quantity, value: f64) -> &mut Self {
        self.set(Group::LinkHealth, quantity, value)
    }

    pub fn work(&mut self, load: f64, megahertz: f64, causes: &[Throttle]) -> &mut Self {
        self.samples.insert(Group::Sensors, sensors(megahertz));
        for cause in causes {
            self.set(Group::Sensors, Quantity::Throttled(*cause), 1.0);
        }
        self.set(Group::Utilization, Quantity::CorePercent, load)
    }

    pub fn overheat(&mut self) -> &mut Self {
        self.work(100.0, 800.0, &[Throttle::Heat]).set(Group::Sensors, Quantity::Celsius, 104.0)
    }

    pub fn idle(&mut self) -> &mut Self {
        self.work(0.0, 800.0, &[])
    }

    /// Plugs in a module whose lower limit is 0.2 mW, or -7 dBm, with this light on its lanes.
    pub fn light(&mut self, milliwatts: &[f64]) -> &mut OpticalModule {
        let mut module = OpticalModule::default();
        module.present = true;
        module.received.milliwatts = milliwatts.to_vec();
        module.received.low = Some(0.2);
        let modules = &mut self.samples.entry(Group::Optical).or_default().optics;
        *modules = vec![module];
        &mut modules[0]
    }

    fn send(&mut self, chip: u32, group: Group, sample: Sample) {
        self.bench.observe(Observation::Sample(device(chip).id, group, sample, Uptime::default()));
    }

    pub fn play(&mut self, seconds: u64) -> &mut Self {
        for _ in 0..seconds / 5 {
            self.bench.skip(5 * SECOND);
            self.seconds += 5;
            let slow_groups_due = self.seconds.is_multiple_of(MINUTE);
            for (quantity, growth) in self.growth.clone().into_iter().filter(|_| slow_groups_due) {
                let count = self.samples.get(&Group::LinkHealth).and_then(|it| it.get(quantity));
                self.link(quantity, count.unwrap_or(0.0) + growth);
            }
            for (group, sample) in self.samples.clone() {
                if slow_groups_due || matches!(group, Group::Utilization | Group::Sensors) {
                    self.send(0, group, sample);
                }
            }
            self.send(1, Group::Utilization, sample_of(&[(Quantity::CorePercent, 90.0)]));
            self.send(1, Group::Sensors, sensors(1800.0));
        }
        self
    }

    /// The chips answer their polls, and chip 0 gives no readings.
    pub fn gap(&mut self, seconds: u64) -> &mut Self {
        let samples = std::mem::take(&mut self.samples);
        let growth = std::mem::take(&mut self.growth);
        self.play(seconds);
        (self.samples, self.growth) = (samples, growth);
        self
    }

    fn degradation(&mut self) -> Vec<Reason> {
        let mut reasons = self.bench.chip().reasons;
        reasons.retain(|reason| matches!(reason.cause, Cause::Degraded { .. }));
        reasons
    }

    pub fn kinds(&mut self) -> Vec<&'static str> {
        self.degradation().iter().map(|reason| reason.cause.kind()).collect()
    }

    pub fn reason(&mut self) -> Reason {
        self.degradation().pop().expect("no degradation")
    }

    pub fn evidence(&mut self) -> String {
        self.reason().cause.detailed()
    }

    /// Plays, and checks after each step that nothing has been found.
    #[track_caller]
    pub fn stays_well(&mut self, seconds: u64) -> &mut Self {
        for _ in 0..seconds / 5 {
            assert_eq!(self.play(5).kinds(), NO_KINDS);
        }
        self
    }
}
