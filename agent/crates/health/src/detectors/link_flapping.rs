//! Finds a link that drops again and again.
//!
//! The policy's frequency rule counts only outages that outlast its duration rule, so it misses
//! short ones. No source sees every drop: events can be lost, polls and readings miss what falls
//! between them, and not every chip has a counter. So each source is counted apart, and the highest
//! count is believed. A drop that several sources see then counts once.

use npu_agent_model::{
    Check, Degradation, FABRIC_PORT_DOWN, NETWORK_CODES, Observation, format_duration,
};
use npu_hal::{Assertion, FaultEvent, Group, Health, Quantity};

use crate::degradation::{Counters, Finding, Judge, Tally};
use crate::detector::Context;

#[derive(Default)]
pub struct LinkFlapping {
    network: Link,
    /// The ports that lead to other chips, on a chip whose driver reports those.
    fabric: Link,
    counter: Counters,
    counted: Tally,
}

#[derive(Default)]
struct Link {
    events: Source,
    polls: Source,
    readings: Source,
}

#[derive(Default)]
struct Source {
    down: bool,
    drops: Tally,
}

impl Source {
    /// Returns whether this is a new drop.
    fn saw(&mut self, down: bool, context: &Context) -> bool {
        let dropped = down && !self.down;
        self.down = down;
        if dropped {
            self.drops.add(1, context.now.at);
        }
        dropped
    }

    fn saw_event(&mut self, event: &FaultEvent, context: &Context) -> bool {
        let dropped = self.saw(event.assertion != Assertion::Recovered, context);
        self.down = event.assertion == Assertion::Raised;
        dropped
    }
}

impl Link {
    fn tallies(&mut self) -> [&mut Tally; 3] {
        [&mut self.events.drops, &mut self.polls.drops, &mut self.readings.drops]
    }
}

impl Judge for LinkFlapping {
    const CHECK: Check = Check::LinkFlapping;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context) {
        let limits = context.policy.degradation.flaps;
        // A chip that boots takes down the ports at the other end of its links.
        if context.neighbours.any_booting {
            self.fabric = Link::default();
        }
        let dropped = self.count(observation, context);
        finding.note_reading(context);
        if !dropped {
            finding.end_if_unseen_for(limits.window, context);
            return;
        }
        let recent = |tally: &mut Tally| {
            tally.keep_last(limits.window, context.now.at);
            tally.total()
        };
        let network = self.network.tallies().into_iter().chain([&mut self.counted]).map(recent);
        let network = network.max().unwrap_or(0);
        let fabric = self.fabric.tallies().into_iter().map(recent).max().unwrap_or(0);
        let (link, drops) = if fabric > network {
            ("a port to other chips", fabric)
        } else {
            ("the network link", network)
        };
        let window = format_duration(limits.window);
        let evidence = if drops >= limits.drops {
            format!("{link} dropped {drops} times within {window}")
        } else if finding.is_active() && drops > 0 {
            format!("{link} has flapped, and still drops: {drops} within {window}")
        } else {
            return;
        };
        finding.report(Degradation::LinkFlapping, evidence, context);
    }

    fn way_out(_finding: &Finding) -> &'static str {
        "ends once the link has not dropped for a whole window"
    }
}

impl LinkFlapping {
    /// Returns whether the observation shows a new drop.
    fn count(&mut self, observation: &Observation, context: &Context) -> bool {
        let judges_fabric = !context.neighbours.any_booting;
        match observation {
            Observation::Event(_, event) if NETWORK_CODES.contains(&event.code) => {
                self.network.events.saw_event(event, context)
            }
            Observation::Event(_, event) if event.code == FABRIC_PORT_DOWN && judges_fabric => {
                self.fabric.events.saw_event(event, context)
            }
            Observation::Health(_, Ok(Health::Present { codes: Ok(codes), .. })) => {
                let network_down = codes.iter().any(|code| NETWORK_CODES.contains(code));
                let network = self.network.polls.saw(network_down, context);
                let fabric_down = judges_fabric && codes.contains(&FABRIC_PORT_DOWN);
                let fabric = self.fabric.polls.saw(fabric_down, context);
                network || fabric
            }
            Observation::Sample(_, Group::Network, sample, _) => {
                let ports_down = sample.get(Quantity::NetworkPortsDown).map(|ports| ports > 0.0);
                let down = ports_down.or(sample.get(Quantity::LinkUp).map(|up| up == 0.0));
                down.is_some_and(|down| self.network.readings.saw(down, context))
            }
            Observation::Sample(_, Group::LinkHealth, sample, _) => {
                let is_counter = |quantity| quantity == Quantity::LinkDowns;
                let growth = self.counter.growths(sample, is_counter, context).pop();
                if let Some((_, drops)) = growth {
                    self.counted.add(drops, context.now.at);
                }
                growth.is_some()
            }
            _ => false,
        }
    }
}
