//! A machine's directory, and the changes that can be made to the machine from outside.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use npu_hal::{Assertion, Severity};

use crate::fabric::{Fabric, PORTS, PortState};
use crate::host::{self, LIBRARY_DIR, write_file};
use crate::link_files;
use crate::spec::{Family, Spec};
use crate::state::{ChipState, Cure, Event, Held, Presence, Reset, State, Trouble, Vnpu};

const SPEC: &str = "machine.yaml";
pub(crate) const STATE: &str = "state.json";
pub(crate) const EVENTS: &str = "events.jsonl";
pub(crate) const CLAIMS: &str = "claims";

const LINK_DOWN: u32 = 0x8107_8603;
const CORE_BUS_FAULT: u32 = 0x80C9_8009;

#[derive(Clone, Debug)]
pub struct Machine {
    dir: PathBuf,
    spec: Spec,
}

pub(crate) fn mount_namespace() -> u64 {
    fs::metadata("/proc/self/ns/mnt").map_or(0, |namespace| namespace.ino())
}

impl Machine {
    /// Creates a machine in a directory that is new or empty.
    pub fn create(dir: &Path, yaml: &str) -> Result<Self> {
        let spec = Spec::parse(yaml)?;
        let occupied = fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some());
        ensure!(!occupied, "{} is not empty; choose another folder or remove it", dir.display());
        let chips = spec.chips.iter().map(|chip| (chip.physical.into(), ChipState::default()));
        let mut state = State {
            chips: chips.collect(),
            boot_time: Duration::from_secs(5),
            dies_independent: spec.single_die,
            host_namespace: mount_namespace(),
            ..State::default()
        };
        for condition in &spec.conditions {
            condition.apply(&spec, &mut state)?;
        }
        let machine = Self { dir: std::path::absolute(dir)?, spec };
        host::write_static_files(&machine.dir, &machine.spec)?;
        for name in [EVENTS, CLAIMS] {
            write_file(&dir.join(name), "")?;
        }
        link_files::write(&machine.dir, &machine.spec, &state)?;
        machine.save(&state)?;
        // Written last, because `open` takes any directory with this file for a complete machine.
        write_file(&dir.join(SPEC), yaml)?;
        Ok(machine)
    }

    pub fn open(dir: &Path) -> Result<Self> {
        let file = dir.join(SPEC);
        let yaml = fs::read_to_string(&file).with_context(|| {
            format!("no machine in {}; make one with `npu-agent mock create`", dir.display())
        })?;
        let spec = Spec::parse(&yaml).with_context(|| file.display().to_string())?;
        Ok(Self { dir: std::path::absolute(dir)?, spec })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The machine's file system: device nodes (as plain files), sysfs and the driver's files.
    pub fn host_root(&self) -> PathBuf {
        host::root_of(&self.dir)
    }

    /// Copies a build of this crate to the driver's usual path under the host root.
    pub fn install_library(&self, library: &Path) -> Result<PathBuf> {
        let directory = self.host_root().join(LIBRARY_DIR);
        let (staged, installed) = (directory.join("libdcmi.new"), directory.join("libdcmi.so"));
        fs::copy(library, &staged).with_context(|| format!("cannot copy {}", library.display()))?;
        fs::rename(staged, &installed)?;
        Ok(installed)
    }

    pub fn state(&self) -> Result<State> {
        let file = self.dir.join(STATE);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&file)?)?);
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    fn save(&self, state: &State) -> Result<()> {
        host::sync_with_state(&self.dir, &self.spec, state)?;
        let staged = self.dir.join("state.new");
        write_file(&staged, &serde_json::to_string_pretty(state)?)?;
        Ok(fs::rename(staged, self.dir.join(STATE))?)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        let directory = File::open(&self.dir)?;
        directory.lock()?;
        let mut state = self.state()?;
        let links_before = link_files::inputs(&state);
        let outcome = change(&mut state);
        // There are many of these files, and most changes touch none.
        if link_files::inputs(&state) != links_before {
            link_files::write(&self.dir, &self.spec, &state)?;
        }
        self.save(&state)?;
        Ok(outcome)
    }

    pub fn update_chip<T>(&self, chip: u32, change: impl FnOnce(&mut ChipState) -> T) -> Result<T> {
        self.check_chip(chip)?;
        self.update(|state| change(state.chips.entry(chip).or_default()))
    }

    pub(crate) fn check_chip(&self, physical: u32) -> Result<()> {
        if self.spec.chips.iter().any(|chip| u32::from(chip.physical) == physical) {
            return Ok(());
        }
        let known: Vec<_> = self.spec.chips.iter().map(|chip| chip.physical.to_string()).collect();
        bail!("this machine has no chip {physical}; it has {}", known.join(", "))
    }

    pub fn raise(&self, chip: u32, code: u32, severity: Severity, event: bool) -> Result<()> {
        self.update_chip(chip, |chip| chip.faults.insert(code, severity))?;
        if event {
            self.emit(chip, code, severity, Assertion::Raised)?;
        }
        Ok(())
    }

    /// Raises a fault of a 950's MCU.
    pub fn raise_on_mcu(&self, chip: u32, code: u32, severity: Severity) -> Result<()> {
        ensure!(self.spec.family == Family::A950, "only a 950's MCU adds faults to its chip's");
        self.update_chip(chip, |chip| chip.mcu_faults.insert(code, severity))?;
        Ok(())
    }

    /// Clears one fault, or all of a chip's.
    pub fn clear(&self, chip: u32, code: Option<u32>, event: bool) -> Result<()> {
        let cleared: Vec<_> = self.update_chip(chip, |chip| {
            chip.faults
                .extract_if(.., |active, _| code.is_none_or(|code| code == *active))
                .collect()
        })?;
        if let Some(code) = code
            && cleared.is_empty()
        {
            bail!("chip {chip} has no fault {code:08X}");
        }
        if event {
            for (code, severity) in cleared {
                self.emit(chip, code, severity, Assertion::Recovered)?;
            }
        }
        Ok(())
    }

    /// Sends an event to every subscriber, and changes nothing else.
    pub fn emit(
        &self,
        chip: u32,
        code: u32,
        severity: Severity,
        assertion: Assertion,
    ) -> Result<()> {
        self.check_chip(chip)?;
        let line = serde_json::to_string(&Event { chip, code, severity, assertion })? + "\n";
        let mut log = OpenOptions::new().append(true).open(self.dir.join(EVENTS))?;
        Ok(log.write_all(line.as_bytes())?)
    }

    pub fn trouble(&self, trouble: Trouble) -> Result<()> {
        if let Some(chip) = trouble.chip {
            self.check_chip(chip)?;
        }
        self.update(|state| state.troubles.push(trouble))
    }

    /// Resets these chips: kills their processes, destroys their vNPUs, clears the faults that this
    /// kind of reset cures, and starts their boot.
    pub(crate) fn reset(&self, chips: Vec<u32>, out_of_band: bool) -> Result<()> {
        // As on real hardware, a chip that goes down for a reset sends spurious fault events.
        for (&chip, code) in chips.iter().zip([LINK_DOWN, CORE_BUS_FAULT].into_iter().cycle()) {
            self.emit(chip, code, Severity::Major, Assertion::OneOff)?;
        }
        self.update(|state| {
            let mut victims = Vec::new();
            for (_, chip) in state.chips.iter_mut().filter(|(id, _)| chips.contains(id)) {
                victims.extend(chip.processes.drain(..).map(|process| process.pid));
                chip.vnpus.clear();
                chip.restart_counters();
                chip.shared = false;
                chip.booting_until = Some(SystemTime::now() + state.boot_time);
                if chip.cure == Cure::AnyReset || chip.cure == Cure::OutOfBand && out_of_band {
                    chip.faults.clear();
                    chip.mcu_faults.clear();
                    chip.presence = Presence::Up;
                }
            }
            state.resets.push(Reset { chips, out_of_band, victims });
        })
    }

    /// Gives the host a new boot id, ends every process, and boots every chip. Faults persist.
    /// Sharing and the multi-die policy return to their defaults.
    pub fn reboot(&self) -> Result<()> {
        self.update(|state| {
            state.boots += 1;
            state.dies_independent = false;
            for chip in state.chips.values_mut() {
                chip.processes.clear();
                chip.restart_counters();
                chip.shared = false;
                chip.off_bus = false;
                chip.vnpus.retain(|_, _| state.keeps_vnpus && !state.vnpu_record_damaged);
                for vnpu in chip.vnpus.values_mut() {
                    vnpu.in_use = false;
                }
                chip.booting_until = Some(SystemTime::now() + state.boot_time);
            }
        })
    }

    /// Clears every injected failure of one chip, or of the whole machine. Processes keep running,
    /// a chip that is off the bus stays off it, and wear and error counters stay.
    pub fn mend(&self, only: Option<u32>) -> Result<()> {
        if let Some(chip) = only {
            self.check_chip(chip)?;
        }
        let chosen = |chip: u32| only.is_none_or(|only| only == chip);
        let faulty: Vec<u32> = self.update(|state| {
            state.troubles.retain(|trouble| only.is_some() && trouble.chip != only);
            state.fabric.mend(only);
            if only.is_none() {
                state.latency = Duration::ZERO;
                state.longest_latency = Duration::ZERO;
                state.one_lock = false;
                state.crash.always = false;
                state.bmc = Default::default();
            }
            let mut faulty = Vec::new();
            for (id, chip) in state.chips.iter_mut().filter(|(id, _)| chosen(**id)) {
                chip.presence = Presence::Up;
                chip.link_down = false;
                chip.cure = Cure::AnyReset;
                chip.held = Held::default();
                chip.throttle = None;
                chip.links.damage = Default::default();
                chip.not_ready_until = None;
                chip.mcu_faults.clear();
                if !chip.faults.is_empty() {
                    faulty.push(*id);
                }
            }
            faulty
        })?;
        faulty.into_iter().try_for_each(|chip| self.clear(chip, None, true))
    }
}

// Switches and UnifiedBus ports.
impl Machine {
    pub fn update_switches(&self, change: impl FnOnce(&mut Fabric)) -> Result<()> {
        ensure!(self.spec().family == Family::A3, "only an A3 machine has switches");
        self.update(|state| change(&mut state.fabric))
    }

    /// Sets a 950 port's state. With `reported`, a port that is down also raises its fault. The
    /// fault is cleared once no port with that fault code is down.
    pub fn set_port(&self, chip: u32, port: &str, to: PortState, reported: bool) -> Result<()> {
        let code = PORTS.iter().find(|(name, _)| *name == port).map(|(_, code)| *code);
        let Some(code) = code.filter(|_| self.spec().family == Family::A950) else {
            bail!("only a 950 has such ports, and they are 0/4, 0/5 and 1/8");
        };
        let raised = self.update_chip(chip, |chip| chip.faults.contains_key(&code))?;
        let down = self.update(|state| {
            let ports = state.fabric.ports.entry(chip).or_default();
            ports.insert(port.to_owned(), to);
            PORTS.iter().any(|(name, port_code)| {
                *port_code == code && ports.get(*name) == Some(&PortState::Down)
            })
        })?;
        match (down, raised) {
            (true, _) if reported => self.raise(chip, code, Severity::Minor, true),
            (false, true) => self.clear(chip, Some(code), true),
            _ => Ok(()),
        }
    }
}

// vNPUs.
impl Machine {
    /// Creates a vNPU, as an administrator would with `npu-smi`. Returns its number.
    pub fn make_vnpu(&self, chip: u32, template: &str, number: Option<u32>) -> Result<u32> {
        self.update_chip(chip, |state| state.split(self.spec(), chip, number, template))?
    }

    pub fn destroy_vnpu(&self, chip: u32, number: u32) -> Result<()> {
        self.update_chip(chip, |state| {
            ensure!(!find_vnpu(state, chip, number)?.in_use, "vNPU {number} is in use");
            state.vnpus.remove(&number);
            Ok(())
        })?
    }

    pub fn use_vnpu(&self, chip: u32, number: u32, in_use: bool) -> Result<()> {
        self.update_chip(chip, |state| {
            find_vnpu(state, chip, number)?.in_use = in_use;
            Ok(())
        })?
    }
}

fn find_vnpu(state: &mut ChipState, chip: u32, number: u32) -> Result<&mut Vnpu> {
    state.vnpus.get_mut(&number).with_context(|| format!("chip {chip} has no vNPU {number}"))
}
