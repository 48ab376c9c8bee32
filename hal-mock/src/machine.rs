//! A machine's folder, and the changes that can be made to it from outside.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use npu_hal::{Assertion, Severity};

use crate::host::{self, LIBRARY_FOLDER, write_file};
use crate::spec::{Family, Spec};
use crate::state::{ChipState, Cure, Event, Presence, Reset, State, Trouble};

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
    /// Makes a machine in a folder that is new or empty.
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
        spec.conditions.iter().try_for_each(|condition| condition.impose(&spec, &mut state))?;
        let machine = Self { dir: std::path::absolute(dir)?, spec };
        host::lay_out(&machine)?;
        for name in [EVENTS, CLAIMS] {
            write_file(&dir.join(name), "")?;
        }
        machine.save(&state)?;
        // Last, since it is what makes the folder a machine.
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
        self.dir.join("host")
    }

    /// Copies a build of this crate to the driver's usual path under the host root.
    pub fn install_library(&self, library: &Path) -> Result<PathBuf> {
        let folder = self.host_root().join(LIBRARY_FOLDER);
        let (staged, installed) = (folder.join("libdcmi.new"), folder.join("libdcmi.so"));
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
        host::reflect(self, state)?;
        let staged = self.dir.join("state.new");
        write_file(&staged, &serde_json::to_string_pretty(state)?)?;
        Ok(fs::rename(staged, self.dir.join(STATE))?)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        let folder = File::open(&self.dir)?;
        folder.lock()?;
        let mut state = self.state()?;
        let outcome = change(&mut state);
        self.save(&state)?;
        Ok(outcome)
    }

    pub fn update_chip<T>(&self, chip: u32, change: impl FnOnce(&mut ChipState) -> T) -> Result<T> {
        self.check_chip(chip)?;
        self.update(|state| change(state.chips.entry(chip).or_default()))
    }

    fn check_chip(&self, physical: u32) -> Result<()> {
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
        self.update_chip(chip, |chip| chip.mcu_faults.insert(code, severity)).map(drop)
    }

    /// Clears one fault, or all of a chip's.
    pub fn clear(&self, chip: u32, code: Option<u32>, event: bool) -> Result<()> {
        let cleared: Vec<_> = self.update_chip(chip, |chip| {
            chip.faults
                .extract_if(.., |active, _| code.is_none_or(|code| code == *active))
                .collect()
        })?;
        if let (Some(code), true) = (code, cleared.is_empty()) {
            bail!("chip {chip} has no fault {code:08X}");
        }
        let mut announced = cleared.into_iter().filter(|_| event);
        announced
            .try_for_each(|(code, severity)| self.emit(chip, code, severity, Assertion::Recovered))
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
        trouble.chip.map(|chip| self.check_chip(chip)).transpose()?;
        self.update(|state| state.troubles.push(trouble))
    }

    /// Resets these chips: their processes and vNPUs die, curable faults go, and they boot.
    pub(crate) fn reset(&self, chips: Vec<u32>, out_of_band: bool) -> Result<()> {
        // As on real hardware, going down shows as faults that mean nothing.
        for (&chip, code) in chips.iter().zip([LINK_DOWN, CORE_BUS_FAULT].into_iter().cycle()) {
            self.emit(chip, code, Severity::Major, Assertion::OneOff)?;
        }
        self.update(|state| {
            let mut victims = Vec::new();
            for (_, chip) in state.chips.iter_mut().filter(|(id, _)| chips.contains(id)) {
                victims.extend(chip.processes.drain(..).map(|process| process.pid));
                chip.vnpus.clear();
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

    /// Gives the host a new boot id, ends every process, and boots every chip. Faults stay, and
    /// modes do not.
    pub fn reboot(&self) -> Result<()> {
        self.update(|state| {
            state.boots += 1;
            state.dies_independent = false;
            for chip in state.chips.values_mut() {
                chip.processes.clear();
                (chip.shared, chip.off_bus) = (false, false);
                chip.vnpus.retain(|_, _| state.keeps_vnpus && !state.vnpu_record_damaged);
                chip.vnpus.values_mut().for_each(|vnpu| vnpu.in_use = false);
                chip.booting_until = Some(SystemTime::now() + state.boot_time);
            }
        })
    }

    /// Ends every trouble of one chip, or of the whole machine. Processes run on, and a chip that is
    /// off the bus stays there.
    pub fn mend(&self, only: Option<u32>) -> Result<()> {
        only.map(|chip| self.check_chip(chip)).transpose()?;
        let chosen = |chip: u32| only.is_none_or(|only| only == chip);
        let faulty: Vec<u32> = self.update(|state| {
            state.troubles.retain(|trouble| only.is_some() && trouble.chip != only);
            state.fabric.mend(only);
            if only.is_none() {
                (state.latency, state.longest_latency, state.one_lock) = Default::default();
                state.crash.always = false;
                state.bmc = Default::default();
            }
            let chips = state.chips.iter_mut().filter(|(id, _)| chosen(**id));
            chips
                .filter_map(|(id, chip)| {
                    (chip.presence, chip.link_down, chip.cure) =
                        (Presence::Up, false, Cure::AnyReset);
                    (chip.held, chip.not_ready_until, chip.mcu_faults) = Default::default();
                    (!chip.faults.is_empty()).then_some(*id)
                })
                .collect()
        })?;
        faulty.into_iter().try_for_each(|chip| self.clear(chip, None, true))
    }
}
