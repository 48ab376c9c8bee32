//! Reads each source of node-wide alarms through a probe of its own, so that the source can
//! neither delay nor crash the probes that watch the chips.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::{
    Backoff, BlockingWorker, EngineHandle, NodeReader, ProblemKind, ProblemReporter,
};
use npu_agent_model::{Input, Intervals, Observation, Origin, Source, Timing, format_duration};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::info;

use super::library_path::library_path;
use super::process::Probe;
use crate::config::DriverConfig;
use crate::protocol::ProbeConfig;

pub trait AlarmSource: 'static {
    const SOURCE: Source;
    const PROBLEM: ProblemKind;
    /// The source's name in a sentence, such as "the BMC".
    const NAME: &str;
    /// The source is read through the NPU driver, and so not while the node is paused.
    const NEEDS_DRIVER: bool;

    /// The probe's pause between two reports.
    fn read_interval(intervals: &Intervals) -> Duration;

    /// Returns once the source should be read.
    async fn wait_until_needed(reader: &NodeReader) -> Result<()>;

    /// Returns once a probe that was started just before this call should be ended.
    async fn wait_until_obsolete(reader: &NodeReader) -> Result<()>;

    /// Why the host has no such source, if that can be seen without a probe. This may block.
    fn why_absent(config: &ProbeConfig) -> Option<String>;
}

/// Why a source is no longer being read.
enum Ending {
    Obsolete,
    Absent(String),
    Failed(String),
}

pub async fn watch<S: AlarmSource>(
    config: &DriverConfig,
    engine: &EngineHandle,
    reader: &NodeReader,
) -> Result<()> {
    let (report_sender, reports) = mpsc::channel(1);
    let problem = engine.problems.reporter(S::PROBLEM);
    // The relay runs beside the supervision, which may wait for ever for a killed probe that is
    // stuck in the kernel.
    tokio::select! {
        ended = supervise::<S>(config, engine, reader, &problem, report_sender) => ended,
        ended = relay::<S>(&config.timing, engine, reader, reports) => ended,
    }
}

/// Passes reports to the core, and tells it when the source's last alarms have expired.
async fn relay<S: AlarmSource>(
    timing: &Timing,
    engine: &EngineHandle,
    reader: &NodeReader,
    mut reports: mpsc::Receiver<Observation>,
) -> Result<()> {
    let keep_alarms_for = S::SOURCE.keep_alarms_for(&timing.intervals());
    let mut expiry = Instant::now() + keep_alarms_for;
    let mut snapshots = reader.snapshot.clone();
    loop {
        let received = tokio::select! {
            received = timeout_at(expiry, reports.recv()) => Some(received),
            _ = snapshots.wait_for(|snapshot| snapshot.pause.is_some()), if S::NEEDS_DRIVER => None,
        };
        let report = match received {
            Some(Ok(Some(report))) => report,
            Some(Ok(None) | Err(_)) => Observation::Alarms(S::SOURCE, None),
            // The alarms stay through a pause, and until the source has had time to answer again.
            None => {
                snapshots.wait_for(|snapshot| snapshot.pause.is_none()).await?;
                expiry = Instant::now() + keep_alarms_for;
                continue;
            }
        };
        if matches!(report, Observation::Alarms(..)) {
            expiry = Instant::now() + keep_alarms_for;
        }
        engine.send([Input::Driver(report)]).await;
    }
}

/// Keeps a probe running for as long as the source is needed.
async fn supervise<S: AlarmSource>(
    config: &DriverConfig,
    engine: &EngineHandle,
    reader: &NodeReader,
    problem: &ProblemReporter,
    reports: mpsc::Sender<Observation>,
) -> Result<()> {
    let probe_config = ProbeConfig::for_alarms(S::SOURCE, config);
    let timing = &config.timing;
    let intervals = timing.intervals();
    // A source that fails is asked no more often than one that answers.
    let mut backoff = Backoff::new(S::read_interval(&intervals), intervals.driver_retry_longest);
    let host_files = BlockingWorker::default();
    let mut absence_logged = false;
    loop {
        S::wait_until_needed(reader).await?;
        let driver_in_use = S::NEEDS_DRIVER.then(|| engine.activity.alarm_probes.subscribe());
        let mut running: Option<Probe> = None;
        let ending = match start_probe::<S>(&probe_config, &host_files).await {
            Ok(probe) => {
                let probe = running.insert(probe);
                let reading = read_reports::<S>(probe, timing, problem, &reports, &mut backoff);
                tokio::select! {
                    ending = reading => ending,
                    obsolete = S::wait_until_obsolete(reader) => {
                        obsolete?;
                        Ending::Obsolete
                    }
                }
            }
            Err(ending) => ending,
        };
        let failure = match ending {
            Ending::Obsolete => None,
            Ending::Failed(why) => Some(format!("{} cannot be read: {why}", S::NAME)),
            Ending::Absent(why) => {
                if !absence_logged {
                    info!("{why}, so {} faults are not read", S::SOURCE.name());
                    absence_logged = true;
                }
                reports.send(Observation::Origin(S::SOURCE, Origin::Absent(why))).await?;
                None
            }
        };
        problem.report(failure);
        // A killed probe may be stuck in the kernel, and no other starts until it has ended.
        let mut dying = JoinSet::new();
        dying.spawn(async move {
            if let Some(probe) = running {
                probe.kill().await;
            }
            drop(driver_in_use);
        });
        let pause = async {
            dying.join_next().await;
            sleep(backoff.next_delay()).await;
        };
        tokio::select! {
            () = pause => {}
            obsolete = S::wait_until_obsolete(reader) => {
                obsolete?;
                // A failure must not stay in `status` once the source is no longer read.
                problem.report(None);
            }
        }
        dying.join_next().await;
    }
}

async fn start_probe<S: AlarmSource>(
    config: &ProbeConfig,
    host_files: &BlockingWorker,
) -> Result<Probe, Ending> {
    let failed = |error: anyhow::Error| Ending::Failed(format!("{error:#}"));
    let own_config = config.clone();
    let inspect_host = move || -> Result<OsString, Ending> {
        match S::why_absent(&own_config) {
            Some(why) => Err(Ending::Absent(why)),
            None => library_path(&own_config).map_err(failed),
        }
    };
    let library_path =
        host_files.run(inspect_host).await.map_err(|error| failed(error.into()))??;
    Probe::spawn(config, &library_path).map_err(failed)
}

/// Passes on one probe's reports, until it fails or finds that the source is absent.
async fn read_reports<S: AlarmSource>(
    probe: &mut Probe,
    timing: &Timing,
    problem: &ProblemReporter,
    reports: &mpsc::Sender<Observation>,
    backoff: &mut Backoff,
) -> Ending {
    let intervals = timing.intervals();
    // The probe does not pause before its first report.
    let mut limit = timing.answer_timeout;
    loop {
        match timeout(limit, probe.next()).await {
            Ok(Some(Observation::Unavailable(why))) => return Ending::Failed(why),
            Ok(Some(Observation::Origin(_, Origin::Absent(why)))) => return Ending::Absent(why),
            Ok(Some(report)) => {
                let _ = reports.send(report).await;
            }
            Ok(None) => return Ending::Failed(probe.exit_reason().await),
            Err(_) => {
                let answer_timeout = format_duration(timing.answer_timeout);
                return Ending::Failed(format!("no answer within {answer_timeout}"));
            }
        }
        limit = timing.answer_timeout + S::read_interval(&intervals);
        problem.report(None);
        if probe.started.elapsed() >= intervals.driver_retry_longest {
            backoff.reset();
        }
    }
}
