//! Finds a link to the host that is narrower or slower than both of its ends allow, or that has many
//! errors.

use npu_agent_model::{Check, Degradation, Observation};
use npu_hal::{Group, PcieError, PcieLinkError, Quantity, Sample};

use crate::degradation::{ErrorBursts, Finding, Judge, Streak};
use crate::detector::Context;

#[derive(Default)]
pub struct PcieDegraded {
    reduced: Streak,
    errors: ErrorBursts,
}

/// The link's width or speed.
#[derive(Clone, Copy)]
struct Figure {
    actual: f64,
    possible: f64,
}

impl Figure {
    /// `None` unless the slot's limit is known, since a slot may offer less than its card can use.
    fn read(sample: &Sample, [actual, card, slot]: [Quantity; 3]) -> Option<Self> {
        let known = |quantity| sample.get(quantity).filter(|value| *value > 0.0);
        Some(Self { actual: known(actual)?, possible: known(card)?.min(known(slot)?) })
    }

    fn shortfall(self, unit: &str) -> Option<String> {
        let Self { actual, possible } = self;
        (actual < possible).then(|| format!("{actual} of {possible} {unit}"))
    }
}

impl Judge for PcieDegraded {
    const CHECK: Check = Check::PcieDegraded;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context) {
        use Quantity::{
            PcieGigatransfers, PcieLanes, PcieMaxGigatransfers, PcieMaxLanes,
            PcieSlotMaxGigatransfers, PcieSlotMaxLanes,
        };
        let Observation::Sample(_, Group::LinkHealth, sample, _) = observation else { return };
        let lanes = Figure::read(sample, [PcieLanes, PcieMaxLanes, PcieSlotMaxLanes]);
        let speed = Figure::read(
            sample,
            [PcieGigatransfers, PcieMaxGigatransfers, PcieSlotMaxGigatransfers],
        );
        let has_counters =
            sample.values.iter().any(|(quantity, _)| errors_name(*quantity).is_some());
        if lanes.is_none() && speed.is_none() && !has_counters {
            return;
        }
        finding.note_reading(context);

        let narrow = lanes.and_then(|lanes| lanes.shortfall("lanes"));
        let slow = speed.and_then(|speed| speed.shortfall("GT/s under load"));
        // An idle link may slow down to save power, which shows neither a problem nor a cure.
        let may_save_power = slow.is_some() && context.is_loaded() != Some(true);
        let shortfalls: Vec<_> =
            narrow.into_iter().chain(slow.filter(|_| !may_save_power)).collect();
        if may_save_power && shortfalls.is_empty() {
            self.reduced = Streak::default();
        } else {
            self.reduced.add(!shortfalls.is_empty(), Group::LinkHealth, context);
        }

        let limit = &context.policy.degradation.pcie_errors;
        let is_counter = |quantity| errors_name(quantity).is_some();
        let excess = self.errors.observe(sample, is_counter, limit, context);
        if self.reduced.is_bad() {
            let evidence = format!("the PCIe link has {}", shortfalls.join(" and "));
            finding.report(Degradation::Pcie, evidence, context);
        } else if let Some(excess) = excess {
            let errors = excess.describe(errors_name(excess.quantity).unwrap_or_default());
            finding.report(Degradation::Pcie, format!("the PCIe link had {errors}"), context);
        } else if self.reduced.is_good() && self.errors.is_quiet() {
            finding.end();
        }
    }

    fn way_out(_finding: &Finding) -> &'static str {
        "ends once the link has had its full width and speed, and few errors, for long enough"
    }
}

/// `None` for a quantity that is no counter of PCIe errors.
fn errors_name(quantity: Quantity) -> Option<&'static str> {
    match quantity {
        Quantity::PcieErrors(PcieError::Correctable) => Some("corrected errors"),
        Quantity::PcieErrors(_) => Some("uncorrected errors"),
        Quantity::PcieLinkErrors(PcieLinkError::Retry) => Some("retries"),
        Quantity::PcieLinkErrors(_) => Some("errors in what it received"),
        _ => None,
    }
}
