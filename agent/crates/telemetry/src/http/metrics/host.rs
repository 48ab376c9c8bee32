//! The host's health, which a node without chips has too.

use super::page::Page;
use npu_agent_model::{Impact, Snapshot, Source};
use npu_agent_engine::{ProblemKind, NodeReader};

/// The worst ones. This bounds the series that a storm of alarms can make.
const MAX_ALARMS: usize = 32;

pub fn node(page: &mut Page, snapshot: &Snapshot, reader: &NodeReader) {
    let (alarms, answers) = (snapshot.alarms.get(&Source::Host), reader.all_well(ProblemKind::Bmc));
    if alarms.is_some() || !answers {
        page.gauge("npu_agent_bmc_up", "1 while the BMC's alarms can be read", &[], answers.into());
    }
    let Some(alarms) = alarms else { return };
    let healthy = alarms.iter().all(|it| it.level.impact() == Impact::Report);
    let help = "0 while an alarm of the BMC is above NotHandleFault";
    page.gauge("npu_agent_host_healthy", help, &[], healthy.into());
    for it in alarms.iter().take(MAX_ALARMS) {
        page.gauge(
            "npu_agent_host_alarm_start_time_seconds",
            "When each of the BMC's alarms was first seen",
            &[
                ("code", &it.alarm.code),
                ("part", &it.alarm.place),
                ("level", it.level.name()),
                ("impact", it.level.impact().name()),
            ],
            it.since.unix_ms as f64 / 1000.0,
        );
    }
}
