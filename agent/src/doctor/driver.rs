//! Whether a driver opens.

use npu_agent_model::BackendKind;
use npu_agent_probe::survey::{Failure, Survey};

use super::advice::Advice;
use super::report::Finding;
use crate::config::{BackendChoice, Settings};

/// Why the checks that need an open driver are skipped.
pub const NOT_OPEN: &str = "the driver has listed no chips";

pub fn check(survey: &Survey, settings: &Settings) -> Finding {
    let advice = Advice::of(survey.driver);
    match survey.driver {
        BackendKind::Ascend => check_library(survey, settings, advice),
        _ => check_sysfs(survey, settings, advice),
    }
}

fn check_sysfs(survey: &Survey, settings: &Settings, advice: &Advice) -> Finding {
    match (&survey.discovery, &survey.failure) {
        (Some(_), _) => Finding::pass(format!("sysfs is read; rules: {}", settings.pci.len())),
        (None, Some(failure)) => Finding::fail(failure.to_string(), advice.failing),
        (None, None) => Finding::fail("no answer", advice.failing),
    }
}

fn check_library(survey: &Survey, settings: &Settings, advice: &Advice) -> Finding {
    match (&survey.discovery, &survey.failure) {
        (_, Some(Failure::Crashed(how))) => Finding::fail(how, advice.crashed),
        (Some(discovery), _) => {
            let version = discovery.listing.driver_version.as_deref().unwrap_or("unknown");
            let what = if settings.backend == BackendChoice::Mock { "mock" } else { "library" };
            Finding::pass(format!("the {what} loads and starts; version {version}"))
        }
        (None, Some(Failure::Unavailable(why))) if settings.backend == BackendChoice::Mock => {
            Finding::fail(why, "Run `npu-agent mock create`, or set mock-dir.")
        }
        (None, Some(Failure::Unavailable(why))) => {
            let seen = why.split("; ").map(str::to_owned).collect();
            Finding { seen, ..Finding::fail(why, cure_for_opening(why)) }
        }
        (None, _) => {
            Finding::fail("no answer to loading, dcmi_init or the listing of chips", advice.stuck)
        }
    }
}

fn cure_for_opening(why: &str) -> String {
    // If the library exists but lacks a dependency, the loader says
    // "LIBRARY: DEPENDENCY: cannot open shared object file".
    let dependency = why.split("; ").find_map(|attempt| {
        let (names, _) = attempt.split_once(": cannot open shared object")?;
        let (_library, dependency) = names.rsplit_once(": ")?;
        Some(dependency)
    });
    if let Some(name) = dependency {
        return format!(
            "The library needs {name}. Reinstall the driver, or add that file's folder to LD_LIBRARY_PATH."
        );
    }
    let cures = [
        ("CAP_SYS_ADMIN", "Mend `privileges` first."),
        ("GLIBC_", "The library needs a newer glibc: build the image on a newer base."),
        (
            "cannot load",
            "Install the Ascend driver for this architecture. In a pod, mount the host's / and set host-root; for an unusual place, set driver-library.",
        ),
        (
            "(-8020)",
            "Another container holds the chips. Give the agent's container `privileged: true`.",
        ),
        ("no answer", "Look for a dead mount under host-root: `findmnt`, `dmesg`."),
    ];
    let known = cures.iter().find(|(symptom, _)| why.contains(symptom)).map(|(_, cure)| *cure);
    known.unwrap_or("Check that /dev/davinci_manager exists and `npu-smi info` works on the host. After a kernel upgrade, reinstall the driver.").to_owned()
}
