//! Finds a link that works badly: one to another chip that has lost lanes or has many errors, or a
//! network link with errors that it cannot correct.

use npu_agent_model::{Check, Degradation, LINK_DOWN, Observation};
use npu_hal::{Group, Health, Quantity, Sample};

use crate::degradation::{ErrorBursts, Finding, Judge, Streak};
use crate::detector::Context;

/// Stands for all of the chip's links together, in [`Finding::working_links`].
const ALL_LINKS: u8 = u8::MAX;

#[derive(Default)]
pub struct LinkDegraded {
    narrow: Streak,
    fabric_errors: ErrorBursts,
    network_errors: ErrorBursts,
    network_down: bool,
    /// The state of a port without an address is not read, so only its fault code says it is down.
    has_link_down_code: bool,
}

impl Judge for LinkDegraded {
    const CHECK: Check = Check::LinkDegraded;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context) {
        match observation {
            Observation::Sample(_, Group::Network, sample, _) => {
                self.network_down = sample.get(Quantity::LinkUp) == Some(0.0);
            }
            Observation::Health(_, Ok(Health::Present { codes: Ok(codes), .. })) => {
                self.has_link_down_code = codes.contains(&LINK_DOWN);
            }
            Observation::Sample(_, Group::LinkHealth, sample, _) => {
                self.judge(sample, finding, context);
            }
            _ => {}
        }
    }

    fn way_out(_finding: &Finding) -> &'static str {
        "ends once the links have had all their lanes and few errors for long enough"
    }
}

impl LinkDegraded {
    fn judge(&mut self, sample: &Sample, finding: &mut Finding, context: &Context) {
        let fabric = self.fabric_problem(sample, finding, context);
        let network = self.network_problem(sample, context);
        let needed = match finding.sign() {
            Some(Degradation::NetworkLink) => is_network_errors,
            _ => is_fabric_reading,
        };
        let is_read = sample.values.iter().any(|(quantity, _)| needed(*quantity));
        // With errors on both kinds of link, the reason must not change from reading to reading.
        let fabric_errors_last =
            finding.sign() == Some(Degradation::FabricLink) && !self.fabric_errors.is_quiet();
        if let Some(evidence) = fabric {
            finding.report(Degradation::FabricLink, evidence, context);
        } else if let Some(evidence) = network.filter(|_| !fabric_errors_last) {
            finding.report(Degradation::NetworkLink, evidence, context);
        } else if is_read {
            finding.note_reading(context);
            let fabric_is_well = finding.sign() == Some(Degradation::NetworkLink)
                || (!context.neighbours.any_booting && self.fabric_errors.is_quiet());
            if fabric_is_well && self.narrow.is_good() && self.network_errors.is_quiet() {
                finding.end();
            }
        }
    }

    fn fabric_problem(
        &mut self,
        sample: &Sample,
        finding: &mut Finding,
        context: &Context,
    ) -> Option<String> {
        let limits = &context.policy.degradation;
        // A chip that is booting or gone takes down the other end of its links too.
        if context.neighbours.any_booting {
            // The latest burst may have come from that chip's going, so it must not begin a reason.
            if finding.sign() == Some(Degradation::FabricLink) {
                self.fabric_errors.skip_reading(&limits.fabric_errors, context);
            } else {
                self.fabric_errors = ErrorBursts::default();
            }
            self.narrow.add(false, Group::LinkHealth, context);
            return None;
        }
        let narrow = narrow_links(sample, limits.fabric_lanes, &mut finding.working_links);
        self.narrow.add(narrow.is_some(), Group::LinkHealth, context);
        let excess =
            self.fabric_errors.observe(sample, is_fabric_errors, &limits.fabric_errors, context);
        let errors = excess.and_then(|excess| match excess.quantity {
            Quantity::HccsCrcErrors(link) => Some((link, excess.describe("CRC errors"))),
            Quantity::HccsRetries(link) => Some((link, excess.describe("retries"))),
            _ => None,
        });
        let errors = errors.map(|(link, errors)| format!("HCCS link {link} had {errors}"));
        narrow.filter(|_| self.narrow.is_bad()).or(errors)
    }

    fn network_problem(&mut self, sample: &Sample, context: &Context) -> Option<String> {
        let limit = &context.policy.degradation.network_errors;
        // A port without a signal may count noise.
        if self.network_down || self.has_link_down_code {
            self.network_errors.skip_reading(limit, context);
            return None;
        }
        let excess = self.network_errors.observe(sample, is_network_errors, limit, context)?;
        let errors = excess.describe("uncorrectable codewords");
        Some(match excess.quantity {
            Quantity::FecUncorrected(Some((die, port))) => {
                format!("port {port} of die {die} had {errors}")
            }
            _ => format!("the network port had {errors}"),
        })
    }
}

/// Describes the links that lack lanes. One that has never worked may lead to an empty socket.
fn narrow_links(sample: &Sample, normal_lanes: u64, working: &mut Vec<u8>) -> Option<String> {
    let mut has_worked = |link, works_now: bool| {
        if works_now && !working.contains(&link) {
            working.push(link);
        }
        working.contains(&link)
    };
    let mut narrow = Vec::new();
    for &(quantity, lanes) in &sample.values {
        if let Quantity::HccsLanes(link) = quantity
            && has_worked(link, lanes > 0.0)
            && lanes < normal_lanes as f64
        {
            narrow.push(format!("HCCS link {link} has {lanes} of {normal_lanes} lanes"));
        }
    }
    if let Some(healthy) = sample.get(Quantity::HccsHealthy).map(|healthy| healthy > 0.0)
        && has_worked(ALL_LINKS, healthy)
        && !healthy
        && narrow.is_empty()
    {
        narrow.push("the driver says that an HCCS link is not healthy".to_owned());
    }
    (!narrow.is_empty()).then(|| narrow.join("; "))
}

fn is_fabric_errors(quantity: Quantity) -> bool {
    matches!(quantity, Quantity::HccsCrcErrors(_) | Quantity::HccsRetries(_))
}

fn is_fabric_reading(quantity: Quantity) -> bool {
    is_fabric_errors(quantity) || matches!(quantity, Quantity::HccsLanes(_) | Quantity::HccsHealthy)
}

/// Corrected errors are not judged, since a healthy port has millions.
fn is_network_errors(quantity: Quantity) -> bool {
    matches!(quantity, Quantity::FecUncorrected(_))
}
