//! Reads the server's switches through a probe of their own, so that their library can neither
//! hold up nor crash the one that watches the chips.

use std::convert::Infallible;
use std::thread::sleep;

use anyhow::{Context, Result};
use npu_hal::Host;
use npu_hal::ascend::switches::{LIBRARY, Switches};
use tokio::sync::mpsc;
use tokio::time::{self, timeout};
use tracing::info;

use super::Assignment;
use super::lanes::Reporter;
use super::process::Probe;
use crate::backoff::Backoff;
use crate::config::{BackendChoice, Settings};
use crate::core::{Input, Observation, Source, span};
use crate::engine::Inbox;
use crate::mindcluster::switch_faults;
use crate::views::{Topic, Views};

/// For so long the last faults stand while the switches cannot be read.
const POLLS_TO_FORGET: u32 = 120;
const MOST_POLLS_BETWEEN_TRIES: u32 = 60;

fn library(assignment: &Assignment) -> Option<std::path::PathBuf> {
    Switches::locate(&Host::new(&assignment.host_root), assignment.driver_library.as_deref())
}

/// The probe's side. It ends at the first failure, since the library is initialised only once.
pub fn serve(assignment: &Assignment, reporter: &Reporter) {
    let report = || -> Result<Infallible> {
        let switches = match assignment.backend {
            BackendChoice::Mock => npu_hal_mock::open_switches(&assignment.mock_dir)?,
            _ => Switches::open(library(assignment).context("the library has gone")?)?,
        };
        loop {
            let alarms = switch_faults::alarms(&switches.faults()?);
            reporter.send(&Observation::Alarms(Source::Switch, Some(alarms)));
            sleep(assignment.timing.poll_interval);
        }
    };
    let Err(error) = report();
    reporter.send(&Observation::Unavailable(format!("{error:#}")));
}

pub async fn watch(settings: &Settings, inbox: &Inbox, views: &Views) -> Result<()> {
    let (heard, mut reports) = mpsc::channel(1);
    // Apart from the rest, which may wait for ever for a probe that is stuck in the kernel.
    let relay = async {
        loop {
            let report = timeout(settings.poll_interval * POLLS_TO_FORGET, reports.recv()).await;
            let report = report.ok().flatten().unwrap_or(Observation::Alarms(Source::Switch, None));
            inbox.send([Input::Driver(report)]).await;
        }
    };
    tokio::select! {
        ended = supervise(settings, views, heard) => ended,
        ended = relay => ended,
    }
}

async fn supervise(
    settings: &Settings,
    views: &Views,
    heard: mpsc::Sender<Observation>,
) -> Result<()> {
    let assignment = Assignment { switches: true, ..Assignment::new(settings, false) };
    let longest = settings.poll_interval * MOST_POLLS_BETWEEN_TRIES;
    let (mut delays, mut snapshots) =
        (Backoff::new(settings.poll_interval, longest), views.snapshot.clone());
    let (mut told_of_absence, complain) = (false, |why: String| {
        views.notice(Topic::Switches, Some(format!("the switches cannot be read: {why}")));
    });
    loop {
        snapshots.wait_for(|it| it.chips.iter().any(|chip| chip.device.fabric.switched)).await?;
        if settings.backend != BackendChoice::Mock && library(&assignment).is_none() {
            if !std::mem::replace(&mut told_of_absence, true) {
                info!("the driver has no {LIBRARY}, so switch faults are not read");
            }
            views.notice(Topic::Switches, None);
        } else {
            match Probe::spawn(&assignment) {
                Ok(mut probe) => {
                    let failure = listen(&mut probe, settings, views, &heard, &mut delays).await;
                    failure.into_iter().for_each(complain);
                    probe.end().await;
                }
                Err(error) => complain(format!("{error:#}")),
            }
        }
        time::sleep(delays.next()).await;
    }
}

/// Returns the probe's failure, or nothing if it has outlived its driver.
async fn listen(
    probe: &mut Probe,
    settings: &Settings,
    views: &Views,
    heard: &mpsc::Sender<Observation>,
    delays: &mut Backoff,
) -> Option<String> {
    let version = views.current().driver_version.clone();
    while views.current().driver_version == version {
        match timeout(settings.answer_timeout, probe.next()).await {
            Ok(Some(Observation::Unavailable(why))) => return Some(why),
            Ok(Some(report)) => heard.send(report).await.ok()?,
            Ok(None) => return Some(probe.ending().await),
            Err(_) => return Some(format!("no answer within {}", span(settings.answer_timeout))),
        }
        views.notice(Topic::Switches, None);
        if probe.started.elapsed() >= settings.poll_interval * MOST_POLLS_BETWEEN_TRIES {
            delays.reset();
        }
    }
    None
}
