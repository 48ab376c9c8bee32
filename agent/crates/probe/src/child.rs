//! The probe's main thread: it opens the driver, starts the lanes and keeps the roster.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::lanes::Lanes;
use super::reporter::Reporter;
use super::{ProbeConfig, open, orders, process_group};
use npu_agent_model::{Observation, Discovery};

/// How long slow chips may hold up the first roster.
const PATIENCE: Duration = Duration::from_secs(1);
/// How many polls pass between looks at the host.
pub const POLLS_PER_SURVEY: u32 = 5;

/// Runs until killed. Standard input is the socket to the agent.
pub fn serve() -> Result<()> {
    process_group::end_with_parent()?;
    // The driver starts programs of its own, which must not inherit the socket.
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    let mut line = String::new();
    let mut lines = BufReader::new(socket.try_clone()?);
    lines.read_line(&mut line).context("only the agent runs this command")?;
    let assignment: ProbeConfig = serde_json::from_str(&line)?;

    let reporter = Reporter::new(socket);
    if let Some(source) = assignment.alarms {
        super::alarms::serve(source, &assignment, &reporter);
        return Ok(());
    }
    match open::backend(&assignment) {
        Ok(backend) => {
            let (progress, progressed) = mpsc::channel();
            let lanes = Lanes::start(backend, reporter, &assignment, progress)?;
            orders::start(&lanes, lines)?;
            keep_roster(&lanes, &progressed, &assignment)
        }
        Err(error) => reporter.send(&Observation::Unavailable(format!("{error:#}"))),
    }
    Ok(())
}

fn keep_roster(lanes: &Arc<Lanes>, progressed: &Receiver<()>, assignment: &ProbeConfig) -> ! {
    let deadline = Instant::now() + PATIENCE;
    while !lanes.all_tried() && Instant::now() < deadline {
        let _ = progressed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
    let mut sent = None;
    loop {
        let roster = Discovery { driver: assignment.driver, ..lanes.roster() };
        if sent.as_ref() != Some(&roster) {
            lanes.reporter.send(&Observation::Discovery(roster.clone()));
            sent = Some(roster);
        }
        // Even if no call has returned, since it shows that the probe itself is not frozen.
        lanes.reporter.post(&Observation::Timed(lanes.stopwatch.take()));
        let renumbered = lanes.is_renumbered().then(|| "the chips' logical ids changed".to_owned());
        if let Some(change) = renumbered.or_else(|| lanes.backend.outdated()) {
            lanes.reporter.send(&Observation::Outdated(assignment.driver, change));
        }
        let _ = progressed.recv_timeout(assignment.timing.poll_interval * POLLS_PER_SURVEY);
    }
}
