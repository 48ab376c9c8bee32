//! The program of the acceptance test. It is not run, since it may disturb jobs.

use std::os::unix::fs::PermissionsExt;

use super::evidence::Evidence;
use super::report::Finding;

const CONSEQUENCE: &str = "so every test is inconclusive, and repaired or new chips stay withheld";

pub fn check(Evidence { settings, host, .. }: &Evidence) -> Finding {
    let Some(program) = &settings.acceptance_test else {
        return Finding::skipped("acceptance-test is not set");
    };
    let name = program.display();
    match host.locate(program).and_then(|path| path.metadata().ok()) {
        None => Finding::fail(
            format!("the host has no {name}, {CONSEQUENCE}"),
            "Install the program on the host itself, or correct acceptance-test.",
        ),
        Some(file) if !file.is_file() || file.permissions().mode() & 0o111 == 0 => Finding::fail(
            format!("{name} is not an executable file, {CONSEQUENCE}"),
            "Make it executable with `chmod +x`, or correct acceptance-test.",
        ),
        Some(file) if file.permissions().mode() & 0o002 != 0 => Finding::warn(
            format!("any user can change {name}, which the agent runs as root"),
            "Run `chmod o-w` on it.",
        ),
        Some(_) => Finding::pass(format!("{name} is executable")),
    }
}
