//! What `npu-agent mock` can do to the BMC.

use anyhow::{Result, ensure};
use clap::Subcommand;
use npu_agent_mindcluster::host_faults::Code;
use npu_agent_model::Value;
use npu_hal_mock::{BmcMood, HostAlarm, Machine};

#[derive(Subcommand)]
pub enum Change {
    /// Raise an alarm in the BMC.
    RaiseHost {
        /// As in NodeDConfiguration.json, such as 01000017. Its first byte is the kind of part.
        #[arg(value_parser = Code::parse)]
        code: Code,
        /// Which part of that kind.
        #[arg(long, default_value_t = 0)]
        number: u8,
    },
    /// Clear one of the BMC's alarms, or all of them.
    ClearHost {
        #[arg(value_parser = Code::parse)]
        code: Option<Code>,
    },
    /// Make the BMC answer nothing, until mended.
    HangBmc,
    /// Make the BMC answer with an error, until mended.
    FailBmc,
}

pub fn apply(machine: &Machine, change: Change) -> Result<()> {
    machine.update(|state| {
        let bmc = &mut state.bmc;
        match change {
            Change::RaiseHost { code: Code(code), number } => {
                let alarm = HostAlarm { code, number };
                bmc.alarms.retain(|raised| *raised != alarm);
                bmc.alarms.push(alarm);
            }
            Change::ClearHost { code: Some(code) } => {
                let cleared = bmc.alarms.extract_if(.., |alarm| alarm.code == code.0).count();
                ensure!(cleared > 0, "the BMC has no alarm {code}");
            }
            Change::ClearHost { code: None } => bmc.alarms.clear(),
            Change::HangBmc => bmc.mood = BmcMood::Hung,
            Change::FailBmc => bmc.mood = BmcMood::Failing,
        }
        Ok(())
    })?
}
