//! The host's health, which a node without chips has too.

use npu_agent_engine::ProblemKind;
use npu_agent_model::{Impact, Source};

use super::families::Families;
use super::scrape::Scrape;
use super::series;

/// Only this many alarms have series, worst first, so that a storm of alarms cannot make series
/// without limit.
const MAX_ALARMS: usize = 32;

pub fn node(families: &mut Families, scrape: &Scrape) {
    let alarms = scrape.snapshot.alarms.get(&Source::Host);
    let bmc_up = !scrape.has_problem(ProblemKind::Bmc);
    // With neither alarms nor a problem, the agent reads no BMC, or has not heard from it yet.
    if alarms.is_some() || !bmc_up {
        series::BMC_UP.add(families, &[], bmc_up.into());
    }
    let Some(alarms) = alarms else { return };
    let healthy = alarms.iter().all(|view| view.level.impact() == Impact::Report);
    series::HOST_HEALTHY.add(families, &[], healthy.into());
    for view in alarms.iter().take(MAX_ALARMS) {
        series::HOST_ALARM_START_TIME_SECONDS.add(
            families,
            &[
                ("code", &view.alarm.code),
                ("part", &view.alarm.place),
                ("level", view.level.name()),
                ("impact", view.level.impact().name()),
            ],
            view.since.unix_ms as f64 / 1000.0,
        );
    }
}
