//! The probe's main thread: it opens the driver, starts the workers and reports which chips exist.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use npu_agent_model::Observation;

use super::context::WorkerContext;
use super::reporter::Reporter;
use super::{alarms, backend, commands, workers};
use crate::process_group;
use crate::protocol::ProbeConfig;

/// How long the first [`Observation::Discovery`] waits for slow chips.
const FIRST_DISCOVERY_WAIT: Duration = Duration::from_secs(1);

/// Runs until killed. Standard input is the socket to the agent.
pub fn serve() -> Result<()> {
    process_group::end_with_parent()?;
    // The driver starts programs of its own, which must not inherit the socket.
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    let mut line = String::new();
    let mut lines = BufReader::new(socket.try_clone()?);
    lines.read_line(&mut line).context("only the agent runs this command")?;
    let config: ProbeConfig = serde_json::from_str(&line)?;

    let reporter = Reporter::new(socket);
    if let Some(source) = config.alarms {
        alarms::serve(source, &config, &reporter);
        return Ok(());
    }
    match backend::open(&config) {
        Ok(backend) => {
            let (change_sender, changes) = mpsc::channel();
            let context = Arc::new(WorkerContext::new(backend, reporter, &config, change_sender));
            workers::start(&context)?;
            commands::start(&context, lines)?;
            report_discovery(&context, &changes)
        }
        Err(error) => reporter.send(&Observation::Unavailable(format!("{error:#}"))),
    }
    Ok(())
}

fn report_discovery(context: &WorkerContext, changes: &Receiver<()>) -> ! {
    let deadline = Instant::now() + FIRST_DISCOVERY_WAIT;
    while !context.first_round_done() && Instant::now() < deadline {
        let _ = changes.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
    let mut last_sent = None;
    loop {
        let discovery = context.discovery();
        if last_sent.as_ref() != Some(&discovery) {
            context.reporter.send(&Observation::Discovery(discovery.clone()));
            last_sent = Some(discovery);
        }
        // This is sent even if it is empty, since it shows that the probe itself is not frozen.
        context.reporter.queue(&Observation::Timed(context.stopwatch.take()));
        let outdated = if context.is_renumbered() {
            Some("the chips' logical ids changed".to_owned())
        } else {
            context.backend.outdated()
        };
        if let Some(why) = outdated {
            context.reporter.send(&Observation::Outdated(context.driver, why));
        }
        let due = context.next_tick(context.intervals.discovery);
        let _ = changes.recv_timeout(due.saturating_duration_since(Instant::now()));
    }
}
