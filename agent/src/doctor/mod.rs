//! Why this node would not work, and the cure. It only reads, and nothing that it reads can hang it.

mod api;
mod cdi;
mod certificates;
mod cluster;
mod device_nodes;
mod driver;
mod host;
mod host_files;
mod kubelet;
mod pci;
mod report;
mod running_agent;
mod validity;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use driver::{Advice, DriverCheck, advice};
use npu_hal::Host;
use report::{Check, Finding, Report};

use crate::config::{Settings, metric_groups};
use npu_agent_model::Rates;
use npu_agent_probe::survey::{Depth, Failure, Survey, SurveyedChip, survey_all};

/// Lets work that has a deadline of its own say what it was waiting for.
const GRACE: Duration = Duration::from_secs(3);

/// What several checks need, gathered once.
struct Evidence {
    settings: Settings,
    host: Host,
    /// One for each driver, the leading one first.
    surveys: Vec<Survey>,
    api: api::Visit,
}

/// Scripts read the names.
type Named = (&'static str, fn(&Evidence) -> Finding);

const CHECKS: [Named; 17] = [
    ("privileges", host::privileges),
    ("driver", |it| it.of_each(|advice| advice.opening)),
    ("chips", |it| it.of_each(|_| driver::chips)),
    ("driver-calls", |it| it.of_each(|_| driver::calls)),
    ("device-nodes", device_nodes::presence),
    ("device-group", device_nodes::group),
    ("host-files", host_files::check),
    ("agent", running_agent::check),
    ("kubelet", kubelet::registration),
    ("pod-resources", kubelet::pod_resources),
    ("other-plugin", kubelet::other_plugin),
    ("cdi", cdi::check),
    ("api-server", cluster::access),
    ("rbac", cluster::rbac),
    ("clock", cluster::clock),
    ("certificates", certificates::check),
    ("disk", host::disk),
];

impl Evidence {
    fn chips(&self) -> impl Iterator<Item = &SurveyedChip> {
        self.surveys.iter().flat_map(|survey| &survey.chips)
    }

    /// One check of every driver. What is seen of any but the first bears its name.
    fn of_each(&self, check: fn(&Advice) -> DriverCheck) -> Finding {
        let findings = self.surveys.iter().enumerate().map(|(index, survey)| {
            let mut finding = check(advice(survey.driver))(survey, &self.settings);
            for line in finding.seen.iter_mut().filter(|_| index > 0) {
                *line = format!("{}: {line}", survey.driver.name());
            }
            finding
        });
        findings.reduce(Finding::and).unwrap_or_else(|| Finding::skipped("no driver was opened"))
    }

    fn expects_kubelet(&self) -> bool {
        let Settings { kubelet, node_name, device_plugin_dir, .. } = &self.settings;
        *kubelet && (node_name.is_some() || device_plugin_dir.exists())
    }
}

pub fn examine(settings: Settings) -> Report {
    let limit = settings.answer_timeout;
    let (for_driver, for_api) = (settings.clone(), settings.clone());
    let driver = TimedTask::start(limit, move || survey_driver(for_driver));
    let api = TimedTask::start(limit, move || block_on(api::visit(&for_api)));
    let evidence = Arc::new(Evidence {
        host: Host::new(&settings.host_root),
        surveys: driver.finish().flatten().unwrap_or_else(|why| {
            let failure = Some(Failure::Unavailable(why));
            let failed = |driver| Survey { driver, failure: failure.clone(), ..Survey::default() };
            settings.drivers().into_iter().map(failed).collect()
        }),
        api: api.finish().flatten().unwrap_or_else(api::Visit::failed),
        settings,
    });
    let errands = CHECKS.map(|(name, check)| {
        let evidence = evidence.clone();
        (name, TimedTask::start(limit, move || check(&evidence)))
    });
    let cure =
        "Look for a dead mount or a stopped process: `findmnt`, `dmesg`, `ps -eo stat,comm`.";
    Report::new(errands.map(|(name, errand)| Check {
        name,
        finding: errand.finish().unwrap_or_else(|why| Finding::fail(why, cure)),
    }))
}

fn survey_driver(mut settings: Settings) -> Result<Vec<Survey>, String> {
    let chosen = metric_groups::from_file(&settings).unwrap_or(Rates::USUAL);
    settings.metric_groups = settings.metric_groups.or(chosen);
    block_on(survey_all(&settings, Depth::Readings, settings.answer_timeout))
}

/// Work on a thread of its own, which is left behind if it blocks, as on a dead mount.
struct TimedTask<T> {
    result: mpsc::Receiver<T>,
    started: Instant,
    limit: Duration,
}

impl<T: Send + 'static> TimedTask<T> {
    fn start(limit: Duration, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (done, result) = mpsc::channel();
        // If there is no thread, the channel closes.
        let _ = thread::Builder::new().spawn(move || drop(done.send(work())));
        Self { result, started: Instant::now(), limit }
    }

    fn finish(self) -> Result<T, String> {
        let left = (self.limit + GRACE).saturating_sub(self.started.elapsed());
        self.result.recv_timeout(left).map_err(|error| match error {
            mpsc::RecvTimeoutError::Timeout => no_answer(self.limit),
            mpsc::RecvTimeoutError::Disconnected => "the check could not run".to_owned(),
        })
    }
}

fn no_answer(limit: Duration) -> String {
    format!("no answer within {}", humantime::format_duration(limit))
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| error.to_string())?;
    let outcome = runtime.block_on(work);
    // A name look-up may still be blocked.
    runtime.shutdown_background();
    Ok(outcome)
}
