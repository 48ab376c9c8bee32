//! Finds a chip whose port has another address than the configured one.

use npu_agent_model::{Cause, Check, EndCondition, Reason, Timestamp};

use crate::detector::{Context, Detector};

#[derive(Default)]
pub struct AddressMismatch {
    since: Option<Timestamp>,
}

impl Detector for AddressMismatch {
    fn advance(&mut self, context: &Context) {
        let port = context.device.port;
        if port.configured.is_some() && port.configured != port.address {
            self.since.get_or_insert(context.now);
        } else {
            self.since = None;
        }
    }

    fn reason(&self, context: &Context) -> Option<Reason> {
        let port = context.device.port;
        Some(Reason {
            since: self.since?,
            cause: Cause::Address { actual: port.address?, configured: port.configured? },
            impact: context.policy.impact_of(Check::Address),
            end_condition: EndCondition::Described("ends when the two agree"),
        })
    }
}
