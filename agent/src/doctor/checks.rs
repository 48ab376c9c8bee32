//! The list of checks, and how they are run.

use std::sync::Arc;

use npu_agent_api::Access;

use super::evidence::Evidence;
use super::report::{Check, Finding, Report};
use super::timed_task::TimedTask;
use super::{
    acceptance, cdi, certificates, chips, cluster, clusterd, confinement, containers, device_nodes,
    dra, driver, driver_calls, host, host_files, kubelet, running_agent, slots,
};
use crate::config::Settings;

const CURE_FOR_STUCK_CHECK: &str =
    "Look for a dead mount or a stopped process: `findmnt`, `dmesg`, `ps -eo stat,comm`.";

type CheckFn = fn(&Evidence) -> Finding;

/// In the order of the report. Scripts read the names.
const CHECKS: [(&str, CheckFn); 23] = [
    ("privileges", host::privileges),
    ("driver", |evidence| evidence.check_each_driver(driver::check)),
    ("chips", |evidence| evidence.check_each_driver(chips::check)),
    ("driver-calls", |evidence| evidence.check_each_driver(driver_calls::check)),
    ("device-nodes", device_nodes::presence),
    ("device-group", device_nodes::group),
    ("host-files", host_files::check),
    ("agent", running_agent::check),
    ("kubelet", kubelet::registration),
    ("pod-resources", kubelet::pod_resources),
    ("other-plugin", kubelet::other_plugin),
    ("cdi", cdi::check),
    ("dra", dra::check),
    ("api-server", cluster::access),
    ("rbac", cluster::rbac),
    ("admission", confinement::check),
    ("eviction-slots", slots::check),
    ("clusterd", clusterd::check),
    ("clock", cluster::clock),
    ("certificates", certificates::check),
    ("disk", host::disk),
    ("acceptance", acceptance::check),
    ("containers", containers::check),
];

/// Runs all the checks at once.
pub fn examine(settings: Settings, access: Access) -> Report {
    run_checks(Evidence::gather(settings, access, true))
}

/// The checks that need an open driver are skipped.
pub fn examine_without_driver(settings: Settings, access: Access) -> Report {
    run_checks(Evidence::gather(settings, access, false))
}

fn run_checks(evidence: Evidence) -> Report {
    let limit = evidence.settings.answer_timeout;
    let evidence = Arc::new(evidence);
    let tasks = CHECKS.map(|(name, check)| {
        let evidence = evidence.clone();
        (name, TimedTask::start(limit, move || check(&evidence)))
    });
    Report::new(tasks.map(|(name, task)| {
        let finding = match task.finish() {
            Ok(finding) => finding,
            Err(error) => Finding::fail(error.to_string(), CURE_FOR_STUCK_CHECK),
        };
        Check { name, finding }
    }))
}
