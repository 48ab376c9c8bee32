//! What `npu-agent mock` can do to a machine and its chips.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use npu_hal::{Assertion, Severity};
use npu_hal_mock::{Cure, Effect, Machine, Presence, Process, Trouble};

use super::arguments::{chip, code, duration};
use super::{bmc, degradation, fabric};

#[derive(Subcommand)]
pub enum Change {
    /// Raise a fault.
    Raise {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = code)]
        code: u32,
        #[arg(long, ignore_case = true, default_value = "major")]
        severity: DriverSeverity,
        /// Lose the event, so that only polling finds the fault.
        #[arg(long)]
        no_event: bool,
        /// Send a one-off event, and leave no fault active.
        #[arg(long, conflicts_with = "no_event")]
        once: bool,
        /// Raise it on a 950's MCU, which sends no event. `mend` clears it.
        #[arg(long, conflicts_with_all = ["no_event", "once"])]
        mcu: bool,
    },
    /// Clear one fault, or all of a chip's.
    Clear {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = code)]
        code: Option<u32>,
        /// Lose the recovery event.
        #[arg(long)]
        no_event: bool,
    },
    /// Take a chip off the bus.
    Drop {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(long = "as", ignore_case = true, default_value = "not-ready")]
        how: Absence,
    },
    /// Keep a chip from being ready for a while, as if it booted late.
    Late {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = duration)]
        time: Duration,
    },
    /// Give each chip the logical id of a later one, under every running process.
    RotateIds {
        /// How many places later.
        #[arg(default_value_t = 1)]
        places: u8,
    },
    /// Make calls block until mended.
    Hang {
        #[command(flatten)]
        calls: Calls,
        /// Only calls that make or destroy a vNPU or share a chip, once they have taken effect,
        /// and an A3's in-band reset, with its dies off the bus.
        #[arg(long)]
        after: bool,
    },
    /// Make calls fail until mended.
    Fail {
        #[command(flatten)]
        calls: Calls,
        /// The driver's return code.
        #[arg(long, default_value_t = -8005, allow_negative_numbers = true)]
        status: i32,
        /// Succeed instead, with the value that means "read failed".
        #[arg(long, conflicts_with = "status")]
        sentinel: bool,
        /// Only calls that make or destroy a vNPU or share a chip, once they have taken effect.
        #[arg(long, conflicts_with = "sentinel")]
        after: bool,
    },
    /// Delay every call.
    Slow {
        /// Such as 200ms.
        #[arg(value_parser = duration)]
        delay: Duration,
        /// Give each call a random delay, up to this.
        #[arg(long, value_name = "TIME", value_parser = duration)]
        up_to: Option<Duration>,
        /// Put all calls, of all processes, behind one lock.
        #[arg(long)]
        one_lock: bool,
    },
    /// Make every process that has the library open segfault at its next call.
    Crash {
        /// New processes too, until mended.
        #[arg(long)]
        always: bool,
    },
    /// Put a process on a chip.
    AddProcess {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = clap::value_parser!(i32).range(1..))]
        pid: i32,
        #[arg(long, default_value_t = 4096)]
        memory_mb: u32,
        /// It holds memory and computes nothing.
        #[arg(long)]
        idle: bool,
    },
    /// Take one process off a chip, or all of them.
    EndProcess {
        #[arg(value_parser = chip)]
        chip: u32,
        pid: Option<i32>,
    },
    /// Split a vNPU off a chip, as an administrator would.
    MakeVnpu {
        #[arg(value_parser = chip)]
        chip: u32,
        /// Such as vir02.
        template: String,
        /// Without it, the lowest free one from 100 + 16 x CHIP.
        number: Option<u32>,
    },
    /// Destroy a vNPU that is not in use.
    DestroyVnpu {
        #[arg(value_parser = chip)]
        chip: u32,
        number: u32,
    },
    /// Put work on a vNPU, so that it cannot be destroyed.
    UseVnpu {
        #[arg(value_parser = chip)]
        chip: u32,
        number: u32,
        /// End the work instead.
        #[arg(long)]
        end: bool,
    },
    /// Say whether vNPUs outlast a reboot.
    KeepVnpus {
        #[arg(ignore_case = true, value_parser = ["on", "off"])]
        state: String,
    },
    /// Keep a device node that opens for each vNPU in this folder. Needs root.
    DevNodes {
        /// As each program that makes vNPUs sees it, such as /dev.
        folder: PathBuf,
    },
    /// Take a chip's link down or up, so that only hccn_tool shows it.
    Link {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(ignore_case = true, value_parser = ["up", "down"])]
        state: String,
    },
    #[command(flatten)]
    Degradation(degradation::Change),
    #[command(flatten)]
    Fabric(fabric::Change),
    #[command(flatten)]
    Bmc(bmc::Change),
    /// Say what a reset must be to clear a chip's faults.
    Cure {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(ignore_case = true)]
        by: Remedy,
    },
    /// Set how long a chip takes to boot.
    BootTime {
        #[arg(value_parser = duration)]
        time: Duration,
    },
    /// Exchange the chips in two slots. The agent sees it when it next opens the driver.
    Swap {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = chip)]
        other: u32,
    },
    /// Put a new chip in a slot. The agent sees it when it next opens the driver.
    Replace {
        #[arg(value_parser = chip)]
        chip: u32,
        /// Put back the chip that the slot first had.
        #[arg(long)]
        original: bool,
    },
    /// Give the host a new boot id, end every process and boot every chip.
    Reboot,
    /// End every fault and trouble of one chip, or of the whole machine.
    Mend {
        #[arg(value_parser = chip)]
        chip: Option<u32>,
    },
}

#[derive(Args)]
pub struct Calls {
    /// A chip's physical id; without it, the whole driver.
    #[arg(value_parser = chip)]
    chip: Option<u32>,
    /// Only the functions whose names contain this, such as `temperature`; or `mcu`, for
    /// the card's controller.
    #[arg(long, value_name = "TEXT")]
    call: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DriverSeverity {
    Warning,
    Minor,
    Major,
    Critical,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Absence {
    /// Calls to it give -8012, and a new listing leaves it out.
    NotReady,
    /// Its health call succeeds with 0xFFFFFFFF.
    Absent,
    /// It has no device node or logical id either.
    Unlisted,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Remedy {
    AnyReset,
    OutOfBand,
    None,
}

pub fn apply(machine: &Machine, change: Change) -> Result<()> {
    let trouble = |Calls { chip, call }, effect| machine.trouble(Trouble { chip, call, effect });
    match change {
        Change::Raise { chip, code, severity, no_event, once, mcu } => {
            let severity = match severity {
                DriverSeverity::Warning => Severity::Warning,
                DriverSeverity::Minor => Severity::Minor,
                DriverSeverity::Major => Severity::Major,
                DriverSeverity::Critical => Severity::Critical,
            };
            if once {
                machine.emit(chip, code, severity, Assertion::OneOff)
            } else if mcu {
                machine.raise_on_mcu(chip, code, severity)
            } else {
                machine.raise(chip, code, severity, !no_event)
            }
        }
        Change::Clear { chip, code, no_event } => machine.clear(chip, code, !no_event),
        Change::Drop { chip, how } => machine.update_chip(chip, |chip| {
            chip.presence = match how {
                Absence::NotReady => Presence::NotReady,
                Absence::Absent => Presence::Absent,
                Absence::Unlisted => Presence::Unlisted,
            };
        }),
        Change::Hang { calls, after: true } => trouble(calls, Effect::HangAfter),
        Change::Hang { calls, .. } => trouble(calls, Effect::Hang),
        Change::Fail { calls, status, after: true, .. } => {
            trouble(calls, Effect::FailAfter(status))
        }
        Change::Fail { calls, sentinel: true, .. } => trouble(calls, Effect::Sentinel),
        Change::Fail { calls, status, .. } => trouble(calls, Effect::Fail(status)),
        Change::Late { chip, time } => machine.update_chip(chip, |chip| {
            chip.not_ready_until = Some(SystemTime::now() + time);
        }),
        Change::RotateIds { places } => {
            let count = machine.spec().chips.len().max(1);
            machine.update(|state| {
                state.id_rotation = (state.id_rotation + usize::from(places)) % count;
            })
        }
        Change::Slow { delay, up_to, one_lock } => machine.update(|state| {
            state.latency = delay;
            state.longest_latency = up_to.unwrap_or(delay);
            state.one_lock = one_lock;
        }),
        Change::Crash { always } => machine.update(|state| {
            state.crash.count += 1;
            state.crash.always = always;
        }),
        Change::AddProcess { chip, pid, memory_mb, idle } => machine.update_chip(chip, |chip| {
            chip.processes.retain(|process| process.pid != pid);
            chip.processes.push(Process { pid, memory_mb: memory_mb.into(), busy: !idle });
        }),
        Change::EndProcess { chip, pid } => machine.update_chip(chip, |chip| {
            chip.processes.retain(|process| pid.is_some_and(|pid| pid != process.pid));
        }),
        Change::MakeVnpu { chip, template, number } => {
            machine.make_vnpu(chip, &template.to_lowercase(), number)?;
            Ok(())
        }
        Change::DestroyVnpu { chip, number } => machine.destroy_vnpu(chip, number),
        Change::UseVnpu { chip, number, end } => machine.use_vnpu(chip, number, !end),
        Change::KeepVnpus { state } => {
            let keep = state.eq_ignore_ascii_case("on");
            machine.update(|state| state.keeps_vnpus = keep)
        }
        Change::DevNodes { folder } => {
            let directory = std::path::absolute(folder)?;
            machine.update(|state| state.dev_folder = Some(directory))
        }
        Change::Link { chip, state } => {
            machine.update_chip(chip, |chip| chip.set_link_down(state.eq_ignore_ascii_case("down")))
        }
        Change::Cure { chip, by } => machine.update_chip(chip, |chip| {
            chip.cure = match by {
                Remedy::AnyReset => Cure::AnyReset,
                Remedy::OutOfBand => Cure::OutOfBand,
                Remedy::None => Cure::None,
            };
        }),
        Change::BootTime { time } => machine.update(|state| state.boot_time = time),
        Change::Degradation(change) => degradation::apply(machine, change),
        Change::Fabric(change) => fabric::apply(machine, change),
        Change::Bmc(change) => bmc::apply(machine, change),
        Change::Swap { chip, other } => machine.swap(chip, other),
        Change::Replace { chip, original } => machine.replace(chip, original),
        Change::Reboot => machine.reboot(),
        Change::Mend { chip } => machine.mend(chip),
    }
}
