//! What is wrong with a machine's switches and UnifiedBus ports.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};
use npu_hal::Severity;
use npu_hal::ascend::switches;
use serde::{Deserialize, Serialize};

use crate::host::{LIBRARY_FOLDER, write_file};
use crate::spec::Family;
use crate::{Machine, State};

/// As `hccn_tool` lists them, each with the fault that the driver raises when it goes down.
const PORTS: [(&str, u32); 3] = [("0/4", 0x8107_8607), ("0/5", 0x8107_8607), ("1/8", 0x81B1_8603)];
/// On other boards one Ethernet port has no cable.
const BOARDS_WITH_UBOE: [u32; 3] = [0x23, 0x25, 0x27];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fabric {
    pub switch_faults: Vec<SwitchFault>,
    /// Every call to the switches' library segfaults.
    pub switches_crash: bool,
    /// By physical id and `die/port`.
    pub ports: BTreeMap<u32, BTreeMap<String, PortState>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SwitchFault {
    pub alarm_id: u32,
    pub fault_id: u32,
    pub peer_kind: u16,
    pub switch: u16,
    pub port: u16,
    pub raised_unix_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PortState {
    Up,
    Down,
    /// Down, because nothing is wired to it.
    Unused,
}

impl Fabric {
    pub(crate) fn mend(&mut self, only: Option<u32>) {
        match only {
            Some(chip) => drop(self.ports.remove(&chip)),
            None => *self = Self::default(),
        }
    }
}

impl Machine {
    pub fn update_switches(&self, change: impl FnOnce(&mut Fabric)) -> Result<()> {
        ensure!(self.spec().family == Family::A3, "only an A3 machine has switches");
        self.update(|state| change(&mut state.fabric))
    }

    /// With `reported`, the driver has its fault for as long as a port of that kind is down.
    pub fn set_port(&self, chip: u32, port: &str, to: PortState, reported: bool) -> Result<()> {
        let code = PORTS.iter().find(|(name, _)| *name == port).map(|(_, code)| *code);
        let Some(code) = code.filter(|_| self.spec().family == Family::A950) else {
            anyhow::bail!("only a 950 has such ports, and they are 0/4, 0/5 and 1/8");
        };
        let raised = self.update_chip(chip, |chip| chip.faults.contains_key(&code))?;
        let down = self.update(|state| {
            let ports = state.fabric.ports.entry(chip).or_default();
            ports.insert(port.to_owned(), to);
            PORTS.iter().any(|it| it.1 == code && ports.get(it.0) == Some(&PortState::Down))
        })?;
        match (down, raised) {
            (true, _) if reported => self.raise(chip, code, Severity::Minor, true),
            (false, true) => self.clear(chip, Some(code), true),
            _ => Ok(()),
        }
    }
}

/// One file has the functions of both libraries.
pub(crate) fn lay_out(machine: &Machine) -> Result<()> {
    if machine.spec().family == Family::A3 {
        symlink("libdcmi.so", machine.host_root().join(LIBRARY_FOLDER).join(switches::LIBRARY))?;
    }
    Ok(())
}

/// For `hccn_tool`: a line for each port that is not up, by logical id.
pub(crate) fn reflect(machine: &Machine, state: &State) -> Result<()> {
    let spec = machine.spec();
    if spec.family != Family::A950 {
        return Ok(());
    }
    let mut lines = String::new();
    for (index, chip) in spec.chips.iter().enumerate() {
        let mut ports = state.fabric.ports.get(&chip.physical.into()).cloned().unwrap_or_default();
        if !spec.mainboard_id.is_some_and(|id| BOARDS_WITH_UBOE.contains(&id)) {
            ports.entry("0/5".to_owned()).or_insert(PortState::Unused);
        }
        for (port, now) in ports.into_iter().filter(|(_, now)| *now != PortState::Up) {
            lines += &format!("{} {port} {now:?}\n", spec.logical(index));
        }
    }
    let staged = machine.dir().join("ports.new");
    write_file(&staged, &lines)?;
    Ok(fs::rename(staged, machine.dir().join("ports"))?)
}
