//! The host's part of a status.

use npu_agent_model::{Moment, Origin, Situation, Snapshot, Source};
use serde::{Deserialize, Serialize};

use super::reason::Reason;

/// What the server's management controller (the [BMC](host-health.md)) reports.
#[derive(Serialize, Deserialize)]
pub struct Host {
    /// Why there is no BMC to read, if there is none.
    pub no_bmc: Option<String>,
    /// The server's serial number.
    pub serial_number: Option<String>,
    /// The BMC's alarms, worst first. Null while they are not known.
    pub reasons: Option<Vec<Reason>>,
}

impl Host {
    /// Returns `None` until something is known of the BMC.
    pub fn new(snapshot: &Snapshot, now: Moment) -> Option<Self> {
        let origin = snapshot.origins.get(&Source::Host);
        let reasons = snapshot.alarms.get(&Source::Host).map(|alarms| {
            alarms
                .iter()
                .map(|alarm| Reason::new(&alarm.reason(Source::Host, 0), Situation::default(), now))
                .collect()
        });
        if origin.is_none() && reasons.is_none() {
            return None;
        }
        let no_bmc = match origin {
            Some(Origin::Absent(why)) => Some(why.clone()),
            _ => None,
        };
        let serial_number = origin.and_then(Origin::serial_number).cloned();
        Some(Self { no_bmc, serial_number, reasons })
    }

    pub fn has_alarms(&self) -> bool {
        self.reasons.as_ref().is_some_and(|reasons| !reasons.is_empty())
    }

    /// The text for the terminal and the web page.
    pub fn lines(&self) -> Vec<String> {
        let serial = match &self.serial_number {
            Some(number) => format!(" {number}"),
            None => String::new(),
        };
        match (&self.no_bmc, self.reasons.as_deref()) {
            (Some(why), None) => vec![format!("Note: {why}")],
            (_, None) => Vec::new(),
            (_, Some([])) => vec![format!("The host{serial} has no alarms.")],
            (_, Some(reasons)) => {
                let mut lines = vec![format!("The host{serial} has alarms:")];
                lines.extend(reasons.iter().flat_map(Reason::lines));
                lines
            }
        }
    }
}
