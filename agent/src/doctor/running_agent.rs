//! What the agent knows and the driver does not: cordons, separations and its own troubles.

use std::io::{self, ErrorKind};

use super::{Evidence, Finding};
use crate::admin::{Request, ask};
use crate::core::Impact;
use crate::status::Status;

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
    let withheld = status.chips.iter().flat_map(|chip| {
        chip.reasons.iter().filter(|reason| reason.impact > Impact::Report).map(|reason| {
            Finding::warn(
                format!("{}: {}", chip.id, reason.meaning),
                format!("{}: {}.", chip.id, reason.way_out),
            )
        })
    });
    problems.chain(withheld).fold(summary, Finding::and)
}
