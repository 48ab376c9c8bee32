//! Reads each source of node-wide alarms through a probe of its own, so that it can neither hold
//! up nor crash the ones that watch the chips.

use std::convert::Infallible;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::info;

use super::ProbeConfig;
use super::bmc::HostBmc;
use super::process::Probe;
use super::reporter::Reporter;
use super::switches::ServerSwitches;
use npu_agent_engine::Backoff;
use crate::config::Settings;
use npu_agent_model::{Input, Observation, Origin, Source, format_duration};
use npu_agent_engine::EngineHandle;
use npu_agent_engine::{ProblemKind, NodeReader};

const MOST_POLLS_BETWEEN_TRIES: u32 = 60;

pub trait Watched {
    const SOURCE: Source;
    const TOPIC: ProblemKind;
    /// As a sentence names it.
    const NAME: &str;
    /// The probe's pause between two reports.
    const POLLS_PER_READ: u32;

    /// Waits until the source is to be read.
    async fn wanted(reader: &NodeReader) -> Result<()>;

    /// Waits until the probe that has just been started must go.
    async fn outlived(reader: &NodeReader) -> Result<()>;

    /// Why the host has no such source, if that shows without a probe.
    fn absence(assignment: &ProbeConfig) -> Option<String>;

    /// The probe's side. It ends at the first failure, and the next probe starts afresh.
    fn report(assignment: &ProbeConfig, reporter: &Reporter) -> Result<Infallible>;
}

/// The source is not one that can be read, which is no failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Absent(pub String);

pub fn serve(source: Source, assignment: &ProbeConfig, reporter: &Reporter) {
    let Err(error) = match source {
        Source::Switch => ServerSwitches::report(assignment, reporter),
        Source::Host => HostBmc::report(assignment, reporter),
    };
    reporter.send(&match error.downcast() {
        Ok(Absent(why)) => Observation::Origin(source, Origin::Absent(why)),
        Err(error) => Observation::Unavailable(format!("{error:#}")),
    });
}

pub async fn watch<W: Watched>(settings: &Settings, engine: &EngineHandle, reader: &NodeReader) -> Result<()> {
    let (heard, mut reports) = mpsc::channel(1);
    // Apart from the rest, which may wait for ever for a probe that is stuck in the kernel.
    let relay = async {
        let patience = settings.poll_interval * W::SOURCE.polls_to_forget();
        let mut deadline = Instant::now() + patience;
        loop {
            let report = timeout_at(deadline, reports.recv()).await.ok().flatten();
            let report = report.unwrap_or(Observation::Alarms(W::SOURCE, None));
            if matches!(report, Observation::Alarms(..)) {
                deadline = Instant::now() + patience;
            }
            engine.send([Input::Driver(report)]).await;
        }
    };
    tokio::select! {
        ended = supervise::<W>(settings, reader, heard) => ended,
        ended = relay => ended,
    }
}

enum Ending {
    Outlived,
    Absent(String),
    Failed(String),
}

async fn supervise<W: Watched>(
    settings: &Settings,
    reader: &NodeReader,
    heard: mpsc::Sender<Observation>,
) -> Result<()> {
    let assignment = ProbeConfig::for_alarms(settings, W::SOURCE);
    let longest = settings.poll_interval * MOST_POLLS_BETWEEN_TRIES;
    // A source that fails is asked no more often than one that answers.
    let shortest = settings.poll_interval * W::POLLS_PER_READ;
    let (mut delays, mut told_of_absence) = (Backoff::new(shortest, longest), false);
    loop {
        W::wanted(reader).await?;
        let mut probe = None;
        let ending = match W::absence(&assignment) {
            Some(why) => Ending::Absent(why),
            None => match Probe::spawn(&assignment) {
                Ok(started) => tokio::select! {
                    ending = listen::<W>(probe.insert(started), settings, reader, &heard, &mut delays) => ending,
                    outlived = W::outlived(reader) => outlived.map(|()| Ending::Outlived)?,
                },
                Err(error) => Ending::Failed(format!("{error:#}")),
            },
        };
        let problem = match ending {
            Ending::Outlived => None,
            Ending::Failed(why) => Some(format!("{} cannot be read: {why}", W::NAME)),
            Ending::Absent(why) => {
                if !std::mem::replace(&mut told_of_absence, true) {
                    info!("{why}, so {} faults are not read", W::SOURCE.name());
                }
                heard.send(Observation::Origin(W::SOURCE, Origin::Absent(why))).await?;
                None
            }
        };
        reader.notice(W::TOPIC, problem);
        if let Some(probe) = probe {
            probe.end().await;
        }
        tokio::select! {
            () = sleep(delays.next_delay()) => {}
            // A failure must not stay on show once the source is no longer read.
            outlived = W::outlived(reader) => outlived.map(|()| reader.notice(W::TOPIC, None))?,
        }
    }
}

async fn listen<W: Watched>(
    probe: &mut Probe,
    settings: &Settings,
    reader: &NodeReader,
    heard: &mpsc::Sender<Observation>,
    delays: &mut Backoff,
) -> Ending {
    // The first report follows no pause.
    let mut patience = settings.answer_timeout;
    loop {
        match timeout(patience, probe.next()).await {
            Ok(Some(Observation::Unavailable(why))) => return Ending::Failed(why),
            Ok(Some(Observation::Origin(_, Origin::Absent(why)))) => return Ending::Absent(why),
            Ok(Some(report)) => drop(heard.send(report).await),
            Ok(None) => return Ending::Failed(probe.ending().await),
            Err(_) => {
                return Ending::Failed(format!(
                    "no answer within {}",
                    format_duration(settings.answer_timeout)
                ));
            }
        }
        patience = settings.answer_timeout + settings.poll_interval * W::POLLS_PER_READ;
        reader.notice(W::TOPIC, None);
        if probe.started.elapsed() >= settings.poll_interval * MOST_POLLS_BETWEEN_TRIES {
            delays.reset();
        }
    }
}
