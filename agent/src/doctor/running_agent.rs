//! What the agent knows and the driver does not: cordons, separations and its own problems.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use npu_agent_model::Impact;
use npu_agent_telemetry::status::Status;

use super::evidence::Evidence;
use super::report::Finding;
use crate::admin::{Request, ask};

pub fn check(Evidence { settings, .. }: &Evidence) -> Finding {
    const CURE: &str = "Mend the other checks first, then read the agent's log.";
    let status: Status = match ask(&settings.admin_socket, &Request::Status) {
        Ok(status) => status,
        Err(error) => {
            return match error.downcast_ref().map(io::Error::kind) {
                Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    Finding::skipped(format!("none runs at {}", settings.admin_socket.display()))
                }
                Some(ErrorKind::PermissionDenied) => {
                    Finding::warn(format!("{error:#}"), "Run doctor as the agent's user.")
                }
                _ => Finding::fail(format!("{error:#}"), "Restart the agent; pods keep running."),
            };
        }
    };
    let offered = status.chips.iter().filter(|chip| chip.offered).count();
    let seen = format!("{} offers {offered} of {} chips", status.version, status.chips.len());
    let summary = if status.ready {
        Finding::pass(seen)
    } else {
        Finding::fail(format!("not ready; {seen}"), CURE)
    };
    let problems = status.problems.iter().map(|problem| Finding::warn(problem, CURE));
    // Group the chips by reason, since an alarm of the node is a reason on every chip.
    let mut chips = BTreeMap::<_, Vec<_>>::new();
    for chip in &status.chips {
        for reason in chip.reasons.iter().filter(|reason| reason.impact > Impact::Report) {
            chips.entry((&reason.meaning, &reason.way_out)).or_default().push(chip.id.to_string());
        }
    }
    let withheld = chips.into_iter().map(|((meaning, way_out), ids)| {
        let ids = ids.join(", ");
        Finding::warn(format!("{ids}: {meaning}"), format!("{ids}: {way_out}."))
    });
    problems.chain(withheld).fold(summary, Finding::and)
}
