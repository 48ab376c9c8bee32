//! What `doctor` says of devices that are known through sysfs alone.

use super::Finding;
use super::driver::Advice;
use crate::config::Settings;
use npu_agent_probe::survey::Survey;

const SYSFS: &str = "Check that host-root shows the host's /sys, and read `dmesg`.";

pub const ADVICE: Advice = Advice {
    opening,
    stuck: "See whether `lspci -vv` hangs too, and read `dmesg`. Drain and reboot the node.",
    crashed: "Send a bug report with this output.",
    absent: "Compare the ids of the `pci` rules with `lspci -nnk`, which also shows each device's kernel driver, and read `dmesg`.",
    failing: SYSFS,
    alarm: "Read `lspci -vv` for the device.",
};

fn opening(survey: &Survey, settings: &Settings) -> Finding {
    match (&survey.roster, &survey.failure) {
        (Some(_), _) => Finding::pass(format!("sysfs is read; rules: {}", settings.pci.len())),
        (None, why) => {
            Finding::fail(why.as_ref().map_or("no answer".to_owned(), ToString::to_string), SYSFS)
        }
    }
}
