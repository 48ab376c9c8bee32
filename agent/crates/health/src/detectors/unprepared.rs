//! Withholds a chip that the driver has not put into the modes that the settings ask for.

use npu_agent_model::{Cause, EndCondition, Impact, Observation, Reason, Timestamp};

use crate::detector::{Context, Detector};

#[derive(Default)]
pub struct Unprepared {
    /// The probe's explanation, and when the problem began.
    problem: Option<(String, Timestamp)>,
}

impl Detector for Unprepared {
    fn observe(&mut self, observation: &Observation, _shared: bool, context: &Context) {
        if let Observation::Unprepared(_, why) = observation {
            let since = self.problem.take().map_or(context.now, |(_, since)| since);
            self.problem = why.clone().map(|why| (why, since));
        }
    }

    fn reason(&self, _context: &Context) -> Option<Reason> {
        let (why, since) = self.problem.clone()?;
        Some(Reason {
            cause: Cause::Unprepared(why),
            impact: Impact::Withhold,
            since,
            end_condition: EndCondition::Described("ends when the driver takes the setting"),
        })
    }
}
