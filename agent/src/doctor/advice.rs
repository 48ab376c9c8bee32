//! The cures that depend on the kind of driver.

use npu_agent_model::BackendKind;

pub struct Advice {
    /// A call does not return.
    pub stuck: &'static str,
    /// A call crashes the probe.
    pub crashed: &'static str,
    /// A chip is missing.
    pub absent: &'static str,
    /// A call returns an error.
    pub failing: &'static str,
    /// A chip has an alarm without a fault code.
    pub alarm: &'static str,
}

const ASCEND: Advice = Advice {
    stuck: "See whether `npu-smi info` hangs too, and read `dmesg`. Reset the chip, or drain and reboot the node. If the driver is only slow, raise answer-timeout.",
    crashed: "Reinstall a driver that matches the firmware. If `npu-smi info` works, send a bug report with this output.",
    absent: "Wait if the node has just booted. Otherwise look for the chip in `lspci -d 19e5:` and `dmesg`, then drain and power-cycle the node.",
    failing: "Compare with `npu-smi info`, read `dmesg`, and check that driver and firmware versions match.",
    alarm: "Read `npu-smi info -t health` for the chip.",
};

const PCI: Advice = Advice {
    stuck: "See whether `lspci -vv` hangs too, and read `dmesg`. Drain and reboot the node.",
    crashed: "Send a bug report with this output.",
    absent: "Compare the ids of the `pci` rules with `lspci -nnk`, which also shows each device's kernel driver, and read `dmesg`.",
    failing: "Check that host-root shows the host's /sys, and read `dmesg`.",
    alarm: "Read `lspci -vv` for the device.",
};

impl Advice {
    pub fn of(driver: BackendKind) -> &'static Self {
        match driver {
            BackendKind::Ascend => &ASCEND,
            _ => &PCI,
        }
    }
}
