//! The host's health, which a node without chips has too.

use npu_agent_engine::ProblemKind;
use npu_agent_model::{Impact, Source};

use super::families::Families;
use super::scrape::Scrape;

/// Only this many alarms have series, worst first, so that a storm of alarms cannot make series
/// without limit.
const MAX_ALARMS: usize = 32;

pub fn node(families: &mut Families, scrape: &Scrape) {
    let alarms = scrape.snapshot.alarms.get(&Source::Host);
    let bmc_up = !scrape.has_problem(ProblemKind::Bmc);
    // With neither alarms nor a problem, the agent reads no BMC, or has not heard from it yet.
    if alarms.is_some() || !bmc_up {
        let help = "1 while the BMC's alarms can be read";
        families.gauge("npu_agent_bmc_up", help, &[], bmc_up.into());
    }
    let Some(alarms) = alarms else { return };
    let healthy = alarms.iter().all(|view| view.level.impact() == Impact::Report);
    let help = "0 while an alarm of the BMC is above NotHandleFault";
    families.gauge("npu_agent_host_healthy", help, &[], healthy.into());
    for view in alarms.iter().take(MAX_ALARMS) {
        families.gauge(
            "npu_agent_host_alarm_start_time_seconds",
            "When each of the BMC's alarms was first seen",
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
