//! What `npu-agent mock` can do to switches and UnifiedBus ports.

use anyhow::Result;
use clap::{Subcommand, ValueEnum};
use npu_agent_engine::clock::unix_time;
use npu_agent_mindcluster::switch_faults::{Code, Peer};
use npu_agent_model::Value;
use npu_hal::ascend::switches::{NO_FAULT_ID, NO_PORT};
use npu_hal_mock::{Machine, PortState, SwitchFault};

use super::arguments::chip;

#[derive(Subcommand)]
pub enum Change {
    /// Raise a fault on one of an A3's switches.
    RaiseSwitch {
        /// As in SwitchFaultCode.json, such as '[0x08520003,na,npu,na]'.
        #[arg(value_parser = Code::parse)]
        code: Code,
        #[arg(long, default_value_t = 0)]
        switch: u16,
        /// It is not used if the code's peer is `na`.
        #[arg(long, default_value_t = 0)]
        port: u16,
    },
    /// Make every call to the switches' library segfault, until mended.
    CrashSwitch,
    /// Change one of a 950's ports.
    Port {
        #[arg(value_parser = chip)]
        chip: u32,
        /// 1/8 is a UB port; 0/4 and 0/5 are Ethernet ports.
        port: String,
        #[arg(ignore_case = true)]
        state: Link,
        /// The driver raises no fault, so that only hccn_tool shows it.
        #[arg(long)]
        no_fault: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Link {
    Up,
    Down,
    /// Down, because nothing is wired to it.
    Unused,
}

pub fn apply(machine: &Machine, change: Change) -> Result<()> {
    match change {
        Change::RaiseSwitch { code, switch, port } => machine.update_switches(|fabric| {
            let whole_switch = code.peer == Peer::None;
            let fault = SwitchFault {
                alarm_id: code.alarm_id,
                fault_id: code.fault_id.unwrap_or(NO_FAULT_ID),
                peer_kind: if whole_switch { u16::MAX } else { code.peer as u16 },
                switch,
                port: if whole_switch { NO_PORT } else { port },
                raised_unix_ms: 0,
            };
            // Raising a fault again replaces it, whenever it was first raised.
            fabric
                .switch_faults
                .retain(|raised| SwitchFault { raised_unix_ms: 0, ..*raised } != fault);
            let raised_unix_ms = unix_time().as_millis() as u64;
            fabric.switch_faults.push(SwitchFault { raised_unix_ms, ..fault });
        }),
        Change::CrashSwitch => machine.update_switches(|fabric| fabric.switches_crash = true),
        Change::Port { chip, port, state, no_fault } => {
            let state = match state {
                Link::Up => PortState::Up,
                Link::Down => PortState::Down,
                Link::Unused => PortState::Unused,
            };
            machine.set_port(chip, &port, state, !no_fault)
        }
    }
}
