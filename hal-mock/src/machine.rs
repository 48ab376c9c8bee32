//! A machine's folder, and the changes that can be made to it from outside.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use npu_hal::{Assertion, Severity};

use crate::spec::{Family, Spec};
use crate::state::{ChipState, Event, Presence, State, Trouble};

const SPEC: &str = "machine.yaml";
pub(crate) const STATE: &str = "state.json";
pub(crate) const EVENTS: &str = "events.jsonl";
pub(crate) const CLAIMS: &str = "claims";
/// The library looks for its machine under this name, beside itself.
pub(crate) const BESIDE_LIBRARY: &str = "machine";
const LIBRARY_FOLDER: &str = "usr/local/Ascend/driver/lib64/driver";

#[derive(Clone, Debug)]
pub struct Machine {
    dir: PathBuf,
    spec: Spec,
}

pub(crate) fn mount_namespace() -> u64 {
    fs::metadata("/proc/self/ns/mnt").map_or(0, |namespace| namespace.ino())
}

fn write_file(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(path, contents)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Machine {
    /// Makes a healthy, idle machine in a folder that is new or empty.
    pub fn create(dir: &Path, yaml: &str) -> Result<Self> {
        let spec = Spec::parse(yaml)?;
        let occupied = fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some());
        ensure!(!occupied, "{} is not empty; choose another folder or remove it", dir.display());
        let machine = Self { dir: std::path::absolute(dir)?, spec };
        machine.lay_out_host()?;
        for name in [EVENTS, CLAIMS] {
            write_file(&dir.join(name), "")?;
        }
        let chips =
            machine.spec.chips.iter().map(|chip| (chip.physical.into(), ChipState::default()));
        machine.save(&State {
            chips: chips.collect(),
            host_namespace: mount_namespace(),
            ..State::default()
        })?;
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

    fn lay_out_host(&self) -> Result<()> {
        let put = |path: &str, contents: &str| write_file(&self.host_root().join(path), contents);
        let control: &[&str] = match self.spec.family {
            Family::A950 => &["davinci_manager", "hisi_hdc", "uburma/udma0", "ummu/tid"],
            _ => &["davinci_manager", "hisi_hdc", "devmm_svm"],
        };
        control.iter().try_for_each(|name| put(&format!("dev/{name}"), ""))?;
        for chip in &self.spec.chips {
            let Some(bus) = chip.pci_bus else { continue };
            let node = chip.numa_node.map_or(-1, i32::from);
            put(
                &format!("sys/bus/pci/devices/0000:{bus:02x}:00.0/numa_node"),
                &format!("{node}\n"),
            )?;
        }
        let version = format!("Version={}\n", self.spec.driver_version);
        put("usr/local/Ascend/driver/version.info", &version)?;
        put("etc/ascend_install.info", "Driver_Install_Path_Param=/usr/local/Ascend\n")?;
        Ok(fs::create_dir_all(self.host_root().join(LIBRARY_FOLDER))?)
    }

    /// Copies a build of this crate to the driver's usual path under the host root.
    pub fn install_library(&self, library: &Path) -> Result<PathBuf> {
        let folder = self.host_root().join(LIBRARY_FOLDER);
        let (staged, installed) = (folder.join("libdcmi.new"), folder.join("libdcmi.so"));
        if !folder.join(BESIDE_LIBRARY).exists() {
            symlink(&self.dir, folder.join(BESIDE_LIBRARY))?;
        }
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
        for (index, chip) in self.spec.chips.iter().enumerate() {
            let node =
                self.host_root().join(format!("dev/davinci{}", self.spec.node_number(index)));
            match (state.presence(chip.physical) != Presence::Unlisted, node.exists()) {
                (true, false) => write_file(&node, "")?,
                (false, true) => fs::remove_file(&node)?,
                _ => {}
            }
        }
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

    /// Ends every trouble of one chip, or of the whole machine. Processes run on.
    pub fn mend(&self, only: Option<u32>) -> Result<()> {
        only.map(|chip| self.check_chip(chip)).transpose()?;
        let chosen = |chip: u32| only.is_none_or(|only| only == chip);
        let faulty: Vec<u32> = self.update(|state| {
            state.troubles.retain(|trouble| only.is_some() && trouble.chip != only);
            if only.is_none() {
                state.latency = Default::default();
                state.crash.always = false;
            }
            let chips = state.chips.iter_mut().filter(|(id, _)| chosen(**id));
            chips
                .filter_map(|(id, chip)| {
                    chip.presence = Presence::Up;
                    (!chip.faults.is_empty()).then_some(*id)
                })
                .collect()
        })?;
        faulty.into_iter().try_for_each(|chip| self.clear(chip, None, true))
    }
}
