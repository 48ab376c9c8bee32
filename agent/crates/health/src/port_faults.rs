//! Grades ports that are down. The driver's code for that is harmless by itself: the level depends
//! on how many ports and how many chips are affected.

use npu_agent_model::{
    BOTH_NETWORK_PORTS_DOWN, Cause, EndCondition, FABRIC_CUT_OFF, FABRIC_REROUTED, Impact, Level,
    Moment, ONE_NETWORK_PORT_DOWN, Policy, Reason, Timestamp, Timing,
};
use npu_agent_state::health as stored;
use npu_hal::{FaultCode, Quantity, Sample};

/// A failed reading says neither up nor down, so the last good one stands for this many.
pub const FAILED_READINGS_TO_FORGET: u32 = 5;

#[derive(Default)]
pub struct PortFaults {
    /// Whether the last reading showed a fabric port down. The driver's fault list may differ.
    pub fabric_down: bool,
    network: Option<(FaultCode, Timestamp)>,
    failed_readings: u32,
    outage: Option<Outage>,
}

/// A time in which some of the chip's fabric ports are down.
#[derive(Default)]
struct Outage {
    since: Timestamp,
    /// Since when the driver has listed the fault without a break, with no chip booting.
    reported: Option<Moment>,
    cleared: Option<Moment>,
    /// All chips have it.
    everywhere: bool,
    /// Ports come back one by one, and the last chip to recover must not lose its job for that.
    was_everywhere: bool,
    evicts: bool,
}

/// The fabric ports of all of one driver's chips.
pub struct FabricOverview {
    pub all_down: bool,
    /// The last time that a reading showed all ports up on a chip that is still unaffected.
    pub last_seen_up: Option<Moment>,
    /// A booting chip also takes down the ports at the other end of its links.
    pub any_booting: bool,
}

impl PortFaults {
    pub fn sampled(&mut self, sample: &Sample, now: Timestamp) {
        let fabric_ports_down = sample.get(Quantity::FabricPortsDown);
        let was_down = self.fabric_down || self.network.is_some();
        if was_down && fabric_ports_down.is_none() && !sample.errors.is_empty() {
            self.failed_readings = self.failed_readings.saturating_add(1);
            if self.failed_readings < FAILED_READINGS_TO_FORGET {
                return;
            }
        }
        let code = match sample.get(Quantity::NetworkPortsDown).unwrap_or(0.0) as u32 {
            0 => None,
            1 => Some(ONE_NETWORK_PORT_DOWN),
            _ => Some(BOTH_NETWORK_PORTS_DOWN),
        };
        let since = self.network.map_or(now, |(_, since)| since);
        self.network = code.map(|code| (code, since));
        self.fabric_down = fabric_ports_down.is_some_and(|down| down > 0.0);
        self.failed_readings = 0;
    }

    /// `reported` says whether the driver lists the fault for this chip.
    pub fn advance(
        &mut self,
        reported: bool,
        fabric: &FabricOverview,
        timing: &Timing,
        now: Timestamp,
    ) {
        if !reported && !self.fabric_down {
            if let Some(outage) = &mut self.outage {
                outage.reported = None;
                let cleared = *outage.cleared.get_or_insert(now.at);
                if now.at >= cleared + timing.recovery_delay {
                    self.outage = None;
                }
            }
            return;
        }
        let outage = self.outage.get_or_insert(Outage { since: now, ..Outage::default() });
        if reported && !fabric.any_booting {
            outage.reported.get_or_insert(now.at);
        } else {
            outage.reported = None;
        }
        outage.cleared = None;
        outage.everywhere = fabric.all_down;
        outage.was_everywhere |= outage.everywhere;
        // After this time every other chip has been polled, or counts as silent.
        let lasted = outage.reported.is_some_and(|at| now.at.since(at) >= timing.answer_timeout);
        let cut_off = lasted && fabric.last_seen_up > outage.reported;
        outage.evicts = !outage.was_everywhere && (outage.evicts || cut_off);
    }

    pub fn reasons(&self, policy: &Policy, timing: &Timing) -> impl Iterator<Item = Reason> {
        let reason = |code, since, greatest_impact, cleared: Option<Moment>| {
            let level = policy.level(code).unwrap_or(Level::NotHandle);
            let meaning = policy.meaning(code).unwrap_or_default().to_owned();
            Reason {
                cause: Cause::Fault { code, level, meaning },
                impact: policy.impact(code, level).min(greatest_impact),
                since,
                end_condition: match cleared {
                    Some(cleared) => EndCondition::Settles(cleared + timing.recovery_delay),
                    None => EndCondition::Described("ends when the chip's ports are up"),
                },
            }
        };
        let fabric = self.outage.as_ref().map(|outage| {
            let code = if outage.everywhere { FABRIC_REROUTED } else { FABRIC_CUT_OFF };
            let greatest_impact = if outage.evicts { Impact::Evict } else { Impact::Withhold };
            reason(code, outage.since, greatest_impact, outage.cleared)
        });
        let network = self.network.map(|(code, since)| reason(code, since, Impact::Withhold, None));
        fabric.into_iter().chain(network)
    }

    pub fn save(&self) -> stored::PortFaults {
        stored::PortFaults {
            fabric_down: self.fabric_down,
            network: self.network.map(|(code, since)| (code, since.into())),
            failed_readings: self.failed_readings,
            outage: self.outage.as_ref().map(|outage| stored::Outage {
                since: outage.since.into(),
                reported: outage.reported,
                cleared: outage.cleared,
                everywhere: outage.everywhere,
                was_everywhere: outage.was_everywhere,
                evicts: outage.evicts,
            }),
        }
    }

    pub fn restore(stored: &stored::PortFaults) -> Self {
        Self {
            fabric_down: stored.fabric_down,
            network: stored.network.map(|(code, since)| (code, since.into())),
            failed_readings: stored.failed_readings,
            outage: stored.outage.as_ref().map(|outage| Outage {
                since: outage.since.into(),
                reported: outage.reported,
                cleared: outage.cleared,
                everywhere: outage.everywhere,
                was_everywhere: outage.was_everywhere,
                evicts: outage.evicts,
            }),
        }
    }
}
