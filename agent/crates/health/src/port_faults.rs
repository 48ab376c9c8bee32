//! What it means that a chip's ports are down. The driver's codes for that are harmless in
//! themselves: the level comes from how many ports, and how many chips, are hit.

use npu_hal::{BackendKind, FaultCode, Quantity, Sample};
use serde::{Deserialize, Serialize};

use super::chip::Chip;
use super::{ReportedHealth, Cause, Core, Impact, Level, Moment, Policy, Reason, Timestamp, Timing, EndCondition};

/// The driver's own code.
const FABRIC_PORT_DOWN: FaultCode = FaultCode(0x81B1_8603);
const CUT_OFF: FaultCode = FaultCode(0x2000_1002);
const REROUTED: FaultCode = FaultCode(0x2000_0002);
const ONE_NETWORK_PORT_DOWN: FaultCode = FaultCode(0x1_1000_0002);
const BOTH_NETWORK_PORTS_DOWN: FaultCode = FaultCode(0x1_1000_1024);
pub const PORT_CODES: [FaultCode; 4] =
    [CUT_OFF, REROUTED, ONE_NETWORK_PORT_DOWN, BOTH_NETWORK_PORTS_DOWN];
const FAILURES_TO_FORGET: u32 = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortFaults {
    /// As last read, apart from the driver's faults.
    fabric_down: bool,
    network: Option<(FaultCode, Timestamp)>,
    failed_readings: u32,
    outage: Option<Outage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Outage {
    since: Timestamp,
    /// Since when the driver has listed it without a break.
    reported: Option<Moment>,
    cleared: Option<Moment>,
    everywhere: bool,
    /// Ports come back one by one, and the last chip must not lose its job for that.
    was_everywhere: bool,
    evicts: bool,
}

/// How the node's chips are, taken together.
struct Others {
    all_down: bool,
    /// The last time that one which answers was read to have its ports up.
    one_spared: Option<Moment>,
    /// One is booting, which takes down the ports at the other end of its links too.
    one_booting: bool,
}

impl PortFaults {
    pub fn sampled(&mut self, sample: &Sample, now: Timestamp) {
        let fabric = sample.get(Quantity::FabricPortsDown);
        let held = self.fabric_down || self.network.is_some();
        // A failed reading says neither up nor down, so the last one stands for a while.
        if held && fabric.is_none() && !sample.errors.is_empty() {
            self.failed_readings = self.failed_readings.saturating_add(1);
            if self.failed_readings < FAILURES_TO_FORGET {
                return;
            }
        }
        let code = match sample.get(Quantity::NetworkPortsDown).unwrap_or(0.0) as u32 {
            0 => None,
            1 => Some(ONE_NETWORK_PORT_DOWN),
            _ => Some(BOTH_NETWORK_PORTS_DOWN),
        };
        self.network = code.map(|code| (code, self.network.map_or(now, |(_, since)| since)));
        (self.fabric_down, self.failed_readings) = (fabric.is_some_and(|down| down > 0.0), 0);
    }

    fn advance(&mut self, reported: bool, others: &Others, timing: &Timing, now: Timestamp) {
        if !reported && !self.fabric_down {
            self.outage.take_if(|it| {
                it.reported = None;
                now.at >= *it.cleared.get_or_insert(now.at) + timing.recovery_delay
            });
            return;
        }
        let it = self.outage.get_or_insert(Outage { since: now, ..Outage::default() });
        it.reported = it.reported.or(Some(now.at)).filter(|_| reported && !others.one_booting);
        (it.cleared, it.everywhere) = (None, others.all_down);
        it.was_everywhere |= it.everywhere;
        // By then every other chip has been polled, or counts as silent.
        let lasted = it.reported.is_some_and(|at| now.at.since(at) >= timing.answer_timeout);
        it.evicts = !it.was_everywhere && (it.evicts || lasted && others.one_spared > it.reported);
    }

    pub fn reasons(&self, policy: &Policy, timing: &Timing) -> impl Iterator<Item = Reason> {
        let reason = |code, since, limit, cleared: Option<Moment>| {
            let level = policy.level(code).unwrap_or(Level::NotHandle);
            let meaning = policy.meaning(code).unwrap_or_default().to_owned();
            let waiting = EndCondition::Described("ends when the chip's ports are up");
            Reason {
                cause: Cause::Fault { code, level, meaning },
                impact: policy.impact(code, level).min(limit),
                since,
                end_condition: cleared.map_or(waiting, |at| EndCondition::Settles(at + timing.recovery_delay)),
            }
        };
        let fabric = self.outage.as_ref().map(|it| {
            let limit = if it.evicts { Impact::Evict } else { Impact::Withhold };
            reason(if it.everywhere { REROUTED } else { CUT_OFF }, it.since, limit, it.cleared)
        });
        let network = self.network.map(|(code, since)| reason(code, since, Impact::Withhold, None));
        fabric.into_iter().chain(network)
    }
}

impl Core {
    /// Another driver's devices say nothing of these chips' fabric.
    pub(super) fn judge_ports(&mut self, driver: BackendKind, now: Timestamp) {
        let reported = |chip: &Chip| chip.record.faults.is_active(FABRIC_PORT_DOWN);
        let down = |chip: &Chip| reported(chip) || chip.record.ports.fabric_down;
        let chips = || self.chips_under(driver);
        let others = Others {
            all_down: chips().all(down),
            one_spared: chips()
                .filter(|it| !down(it) && it.contact.answer() != ReportedHealth::Unknown)
                .filter_map(|it| it.ports_up)
                .max(),
            one_booting: self.resetting() || chips().any(|it| it.contact.booting(now.at)),
        };
        for chip in self.chips.values_mut().filter(|chip| chip.driver() == driver) {
            let reported = reported(chip);
            chip.record.ports.advance(reported, &others, &self.timing, now);
        }
    }
}
