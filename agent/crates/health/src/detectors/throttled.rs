//! Finds a chip that runs below its rated clock while it has work.

use std::time::Duration;

use npu_agent_model::{Check, Degradation, Moment, Observation, format_duration};
use npu_hal::{Group, Quantity, Sample, Throttle};

use crate::degradation::{Finding, Judge};
use crate::detector::Context;

/// Ending the reason takes this many times as long at full speed as beginning it took below that.
const RECOVERY_FACTOR: u32 = 5;
/// An idle chip cools down, which proves nothing, so it is given work again to find out. Once it
/// has been throttled this often in a row, being idle no longer ends the reason.
const MAX_TIMES: u32 = 3;

#[derive(Default)]
pub struct Throttled {
    last_reading: Option<Moment>,
    slow_since: Option<Moment>,
    /// The time under load at full speed since the chip was last found throttled.
    full_speed: Duration,
}

impl Judge for Throttled {
    const CHECK: Check = Check::Throttled;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context) {
        let Observation::Sample(_, Group::Sensors, sample, _) = observation else { return };
        let (Some(megahertz), Some(rated), Some(loaded)) = (
            sample.get(Quantity::CoreMegahertz).filter(|megahertz| *megahertz > 0.0),
            sample.get(Quantity::RatedCoreMegahertz),
            context.is_loaded(),
        ) else {
            return;
        };
        finding.note_reading(context);
        let (limits, now) = (&context.policy.degradation.throttle, context.now.at);
        let step = self.last_reading.replace(now).map(|last| now.since(last));
        let step = step.filter(|step| *step <= context.timing.max_age(Group::Sensors));
        let slow_since = self.slow_since.take().filter(|_| step.is_some());
        let slow = megahertz * 100.0 < rated * limits.clock_percent as f64;

        if !loaded || (slow && only_saves_power(sample)) {
            if finding.times < MAX_TIMES {
                finding.end_if_unseen_for(limits.idle_hold, context);
            }
        } else if slow {
            let lasted = now.since(*self.slow_since.insert(slow_since.unwrap_or(now)));
            if lasted >= limits.after {
                self.full_speed = Duration::ZERO;
                report(Slowdown { megahertz, rated, lasted }, sample, finding, context);
            }
        } else {
            self.full_speed += step.unwrap_or_default();
            if self.full_speed >= limits.after * RECOVERY_FACTOR {
                finding.end();
                finding.times = 0;
            }
        }
    }

    fn way_out(finding: &Finding) -> &'static str {
        if finding.times < MAX_TIMES {
            "ends once the chip has worked at full speed, or has been idle, for long enough"
        } else {
            "ends once the chip has worked at full speed, or with `npu-agent release`"
        }
    }
}

struct Slowdown {
    megahertz: f64,
    rated: f64,
    lasted: Duration,
}

fn causes(sample: &Sample) -> impl Iterator<Item = Throttle> {
    Throttle::ALL.into_iter().filter(|cause| sample.get(Quantity::Throttled(*cause)) == Some(1.0))
}

/// A chip lowers its clock by itself when it has little to do, as just after a job has begun.
fn only_saves_power(sample: &Sample) -> bool {
    causes(sample).next().is_some() && causes(sample).all(|cause| meaning(cause).is_none())
}

/// `None` for a cause that is no problem.
fn meaning(cause: Throttle) -> Option<(Degradation, &'static str)> {
    Some(match cause {
        Throttle::Idle | Throttle::LoadManagement => return None,
        Throttle::Heat => (Degradation::Overheated, "too hot"),
        Throttle::Current => (Degradation::PowerLimited, "too much current"),
        Throttle::BoardPower => (Degradation::PowerLimited, "over the mainboard's power limit"),
        Throttle::SupplyNoise => (Degradation::PowerLimited, "a noisy power supply"),
        Throttle::PowerCap => (Degradation::PowerLimited, "the BMC caps power"),
        _ => (Degradation::Slowed, "a cause that has no name here"),
    })
}

fn report(slowdown: Slowdown, sample: &Sample, finding: &mut Finding, context: &Context) {
    let Slowdown { megahertz, rated, lasted } = slowdown;
    let celsius = sample.get(Quantity::Celsius);
    let mut causes: Vec<_> = causes(sample).collect();
    let is_hot = celsius >= Some(context.policy.degradation.throttle.hot_celsius as f64);
    if is_hot && !causes.contains(&Throttle::Heat) {
        causes.insert(0, Throttle::Heat);
    }
    let (mut signs, words): (Vec<_>, Vec<_>) = causes.into_iter().filter_map(meaning).unzip();
    if !finding.is_active() {
        finding.times = finding.times.saturating_add(1);
    }

    let mut evidence = format!("{megahertz:.0} of {rated:.0} MHz for {}", rounded(lasted));
    if let Some(celsius) = celsius {
        evidence += &format!(" at {celsius:.0} °C");
    }
    if words.is_empty() {
        evidence += ": the driver gives no cause";
    } else {
        evidence += &format!(": {}", words.join(", "));
    }
    match context.neighbours.working_megahertz {
        Some(fastest) if fastest >= rated => {
            evidence += &format!("; its neighbours run at {fastest:.0}");
        }
        Some(fastest) => evidence += &format!("; its neighbours run at {fastest:.0} or less"),
        None => {}
    }
    if finding.times > 1 {
        evidence += &format!("; throttled {} times in a row", finding.times);
    }

    // The causes come and go from one reading to the next, and each new sign is written to the
    // Node and the state file. So the reason keeps the most telling sign that it has had.
    signs.extend(finding.sign());
    let mut most_telling = [Degradation::Overheated, Degradation::PowerLimited].into_iter();
    let sign = most_telling.find(|sign| signs.contains(sign)).unwrap_or(Degradation::Slowed);
    finding.report(sign, evidence, context);
}

/// In whole minutes, once it is a minute.
fn rounded(time: Duration) -> String {
    let seconds = time.as_secs();
    format_duration(Duration::from_secs(if seconds < 60 { seconds } else { seconds / 60 * 60 }))
}
