//! Finds an optical module whose light is too weak, too strong, uneven or noisy.

use npu_agent_model::{Check, Degradation, Observation, OpticalLimits};
use npu_hal::{Group, Light, OpticalModule, Quantity};

use crate::degradation::{Finding, Judge, Streak};
use crate::detector::Context;

/// For a module that states no limits: the widest of the vendor's alarm limits for any family.
const FALLBACK_MIN_DBM: f64 = -10.0;
const FALLBACK_MAX_DBM: f64 = 7.0;
/// A lane with less than this has no signal at all.
const DARK_DBM: f64 = -25.0;
/// The least power that a module can report, which stands in for zero.
const LEAST_MILLIWATTS: f64 = 0.0001;
/// The reason ends only once every figure is this far inside its limit.
const HYSTERESIS_DB: f64 = 0.5;

#[derive(Default)]
pub struct Optics {
    link_up: bool,
    out_of_range: Streak,
}

impl Judge for Optics {
    const CHECK: Check = Check::Optics;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context) {
        let Observation::Sample(_, group, sample, _) = observation else { return };
        if *group == Group::Network {
            self.link_up = sample.get(Quantity::LinkUp) == Some(1.0);
        }
        if *group != Group::Optical {
            return;
        }
        let modules = sample.optics.iter().map(|module| self.without_unused_lanes(module));
        let in_use: Vec<_> = modules.filter(|module| self.is_in_use(module)).collect();
        if in_use.is_empty() {
            return;
        }
        finding.note_reading(context);
        let limits = &context.policy.degradation.optics;
        let first_problem =
            |margin| in_use.iter().find_map(|module| problem(module, limits, margin));
        let evidence = first_problem(0.0);
        let is_marginal = finding.is_active() && first_problem(HYSTERESIS_DB).is_some();
        self.out_of_range.add(evidence.is_some() || is_marginal, Group::Optical, context);
        match evidence {
            Some(evidence) if self.out_of_range.is_bad() => {
                finding.report(Degradation::Optics, evidence, context);
            }
            _ if self.out_of_range.is_good() => finding.end(),
            _ => {}
        }
    }

    fn way_out(_finding: &Finding) -> &'static str {
        "ends once the signal has been well within its limits for three readings"
    }
}

impl Optics {
    /// Ethernet needs all of its lanes. So while the link is up, a lane that is dark both ways is
    /// one that the port does not use, or that the module does not measure.
    fn without_unused_lanes(&self, module: &OpticalModule) -> OpticalModule {
        let mut kept = module.clone();
        let (sent, received) = (&module.sent.milliwatts, &module.received.milliwatts);
        if module.port.is_none() && self.link_up && sent.len() == received.len() {
            let lanes = sent.iter().copied().zip(received.iter().copied());
            (kept.sent.milliwatts, kept.received.milliwatts) =
                lanes.filter(|(sent, received)| dbm(sent.max(*received)) > DARK_DBM).unzip();
        }
        kept
    }

    /// A module with no light on any lane has no fibre, or nothing at the far end. If that is a
    /// fault, the link is down and other reasons say so. A copper cable has no lanes.
    fn is_in_use(&self, module: &OpticalModule) -> bool {
        let lanes = &module.received.milliwatts;
        let is_lit = lanes.iter().any(|milliwatts| dbm(*milliwatts) > DARK_DBM);
        let is_only_port = module.port.is_none();
        module.present && !lanes.is_empty() && (is_lit || (is_only_port && self.link_up))
    }
}

/// The first figure that is not at least `margin` dB inside its limit.
fn problem(module: &OpticalModule, limits: &OpticalLimits, margin: f64) -> Option<String> {
    let directions = [("receives", &module.received), ("sends", &module.sent)];
    let power = |(verb, light)| power_problem(verb, light, limits, margin);
    let spread = |(verb, light)| spread_problem(verb, light, limits, margin);
    let problem = (directions.into_iter().find_map(power))
        .or_else(|| noise_problem(&module.snr_decibels, limits, margin))
        .or_else(|| directions.into_iter().find_map(spread))?;
    Some(match module.port {
        Some((die, port)) => format!("the module on port {port} of die {die} {problem}"),
        None => format!("the optical module {problem}"),
    })
}

fn power_problem(verb: &str, light: &Light, limits: &OpticalLimits, margin: f64) -> Option<String> {
    let own = |limit: Option<f64>| limit.filter(|milliwatts| *milliwatts > 0.0).map(dbm);
    let low = limits.min_dbm.or(own(light.low)).unwrap_or(FALLBACK_MIN_DBM);
    let high = limits.max_dbm.or(own(light.high)).unwrap_or(FALLBACK_MAX_DBM);
    let (weakest, strongest) = range(light)?;
    if weakest < low + margin {
        Some(format!(
            "{verb} {weakest:.1} dBm on its weakest lane, and the lower limit is {low:.1}"
        ))
    } else if strongest > high - margin {
        Some(format!(
            "{verb} {strongest:.1} dBm on its strongest lane, and the upper limit is {high:.1}"
        ))
    } else {
        None
    }
}

fn spread_problem(
    verb: &str,
    light: &Light,
    limits: &OpticalLimits,
    margin: f64,
) -> Option<String> {
    let (weakest, strongest) = range(light)?;
    let (spread, limit) = (strongest - weakest, limits.max_spread_db);
    (spread > limit - margin).then(|| {
        format!("{verb} {spread:.1} dB less on one lane than on another, and the limit is {limit}")
    })
}

fn noise_problem(lanes: &[f64], limits: &OpticalLimits, margin: f64) -> Option<String> {
    // A module that does not measure the ratio reports zero.
    let worst = lanes.iter().copied().filter(|ratio| *ratio > 0.0).min_by(f64::total_cmp)?;
    let limit = limits.min_snr_db;
    (worst < limit + margin).then(|| {
        format!("has a signal-to-noise ratio of {worst:.1} dB, and the lower limit is {limit}")
    })
}

/// The weakest and the strongest lane, in dBm.
fn range(light: &Light) -> Option<(f64, f64)> {
    let lanes = || light.milliwatts.iter().copied().map(dbm);
    Some((lanes().min_by(f64::total_cmp)?, lanes().max_by(f64::total_cmp)?))
}

fn dbm(milliwatts: f64) -> f64 {
    10.0 * milliwatts.max(LEAST_MILLIWATTS).log10()
}
