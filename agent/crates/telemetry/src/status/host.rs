//! The host's part of a status.

use serde::{Deserialize, Serialize};

use super::Reason;
use npu_agent_model::{Moment, Origin, Snapshot, Source};

#[derive(Serialize, Deserialize)]
pub struct Host {
    /// Why there is no BMC to read.
    pub no_bmc: Option<String>,
    pub serial_number: Option<String>,
    /// Worst first. Absent while they are not known.
    pub reasons: Option<Vec<Reason>>,
}

impl Host {
    /// Absent until something is known of the BMC.
    pub fn new(snapshot: &Snapshot, now: Moment) -> Option<Self> {
        let origin = snapshot.origins.get(&Source::Host);
        let reasons = snapshot.alarms.get(&Source::Host).map(|alarms| {
            alarms.iter().map(|it| Reason::new(&it.reason(Source::Host, 0), now)).collect()
        });
        (origin.is_some() || reasons.is_some()).then(|| Self {
            no_bmc: match origin {
                Some(Origin::Absent(why)) => Some(why.clone()),
                _ => None,
            },
            serial_number: origin.and_then(Origin::serial_number).cloned(),
            reasons,
        })
    }

    pub fn has_alarms(&self) -> bool {
        self.reasons.as_ref().is_some_and(|all| !all.is_empty())
    }

    /// For people.
    pub fn lines(&self) -> Vec<String> {
        let serial = self.serial_number.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
        match (&self.no_bmc, self.reasons.as_deref()) {
            (Some(why), None) => vec![format!("Note: {why}")],
            (_, None) => Vec::new(),
            (_, Some([])) => vec![format!("The host{serial} has no alarms.")],
            (_, Some(reasons)) => {
                let each = reasons.iter().flat_map(super::table::explain);
                std::iter::once(format!("The host{serial} has alarms:")).chain(each).collect()
            }
        }
    }
}
