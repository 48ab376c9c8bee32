//! Listing, making and destroying one chip's vNPUs.

use std::ops::Range;

use super::binding::text;
use super::family::Family;
use super::mutex::lock;
use super::templates::size_name;
use super::{Ascend, Chip, abi, installation};
use crate::{
    DeviceId, Error, ErrorKind, Partition, PartitionUse, PhysicalId, Sample, Slot, Template,
};

/// Passing this number to the destroy call destroys every vNPU of the chip.
const EVERY_PARTITION: u32 = 65535;

/// Manages the partitions of one chip, which must already have been described.
pub struct Partitioner<'a> {
    driver: &'a Ascend,
    chip: &'a Chip,
    physical: PhysicalId,
    family: &'static Family,
}

impl Ascend {
    pub(super) fn partitioner(&self, slot: Slot) -> Result<Partitioner<'_>, Error> {
        let chip = self.chip(slot)?;
        let family = lock(&chip.facts).as_ref().map(|facts| facts.classify(self.dcmi.generation).0);
        let (family, &physical) = family.zip(chip.physical.get()).ok_or_else(|| {
            Error::new(ErrorKind::Failed, "partitions", "the chip has not described itself")
        })?;
        Ok(Partitioner { driver: self, chip, physical, family })
    }
}

impl Partitioner<'_> {
    fn allowed(&self) -> Range<u32> {
        self.family.splitting.numbers(self.physical)
    }

    fn numbers(&self) -> Result<Vec<u32>, Error> {
        if self.allowed().is_empty() {
            return Ok(Vec::new());
        }
        // The driver withholds its list in virtual machines, and from a 910A in SMP mode. Such a
        // chip must still be offered, and the host's device nodes show that it is whole.
        let whole = || installation::shows_whole(&self.driver.host, self.physical, self.allowed());
        match self.driver.dcmi.partition_numbers(self.chip.at) {
            Err(error) if error.kind == ErrorKind::Unsupported || whole() => Ok(Vec::new()),
            answer => answer,
        }
    }

    pub fn list(&self) -> Result<Vec<Partition>, Error> {
        let once = || self.numbers()?.into_iter().map(|number| self.describe(number)).collect();
        let first: Result<_, Error> = once();
        // Retry once: a partition may have been destroyed between listing and describing it.
        first.or_else(|_| once())
    }

    fn describe(&self, number: u32) -> Result<Partition, Error> {
        let info = self.driver.dcmi.partition(self.chip.at, abi::INFO_VDEV, number)?;
        let template = Template {
            name: text(&info.template),
            cores: info.computing.ai_cores as u32,
            memory_mib: info.computing.memory_mb,
        };
        // A partition with an unknown template is still listed, because it occupies its chip.
        let size =
            size_name(&template.name).unwrap_or_else(|| format!("{}c.other", template.cores));
        let kind = format!("{}-{size}", self.family.kind);
        Ok(Partition {
            id: DeviceId(format!("{kind}-{number}-{}", self.physical)),
            resource: format!("huawei.com/{kind}"),
            number,
            group: info.group,
            template,
            access: self.driver.installation.partition_access(number),
        })
    }

    /// Rejects a number outside the chip's range, most importantly [`EVERY_PARTITION`].
    fn check(&self, call: &str, number: u32) -> Result<(), Error> {
        if self.allowed().contains(&number) {
            return Ok(());
        }
        let detail = format!("{number} is no partition number of chip {}", self.physical);
        Err(Error::new(ErrorKind::Failed, call, detail))
    }

    pub fn make(&self, number: u32, template: &str, offered: &[Template]) -> Result<(), Error> {
        const CALL: &str = "make partition";
        if !offered.iter().any(|offer| offer.name == template) {
            let names: Vec<_> = offered.iter().map(|offer| offer.name.as_str()).collect();
            let detail = format!("the chip has no template {template:?}, only {names:?}");
            return Err(Error::new(ErrorKind::Unsupported, CALL, detail));
        }
        self.check(CALL, number)?;
        let _one_at_a_time = lock(&self.driver.changing_partitions);
        self.driver.confirm(self.chip)?;
        let made = self.driver.dcmi.make_partition(self.chip.at, number, template)?;
        if made == number {
            return Ok(());
        }
        // The caller has no record of that number, so nobody would ever destroy it.
        if made != EVERY_PARTITION {
            self.driver.dcmi.destroy_partition(self.chip.at, made)?;
        }
        let detail = format!("the driver made number {made} in place of {number}");
        Err(Error::new(ErrorKind::Failed, CALL, detail))
    }

    pub fn destroy(&self, number: u32) -> Result<(), Error> {
        self.check("destroy partition", number)?;
        let _one_at_a_time = lock(&self.driver.changing_partitions);
        self.driver.confirm(self.chip)?;
        self.driver.dcmi.destroy_partition(self.chip.at, number)
    }

    pub fn sample(&self) -> Sample {
        let mut sample = Sample::default();
        if !self.family.splitting.measures_use() {
            return sample;
        }
        let numbers = match self.numbers() {
            Ok(numbers) => numbers,
            Err(error) => {
                sample.errors.push(error);
                return sample;
            }
        };
        for number in numbers {
            match self.driver.dcmi.partition(self.chip.at, abi::INFO_VDEV_ACTIVITY, number) {
                Ok(abi::VdevQuery { computing: now, .. }) => sample.partitions.push(PartitionUse {
                    number,
                    core_percent: (now.core_percent <= 100).then_some(now.core_percent.into()),
                    total_kib: Some(now.total_kb as f64),
                    used_kib: now.total_kb.checked_sub(now.free_kb).map(|used| used as f64),
                }),
                Err(error) if matches!(error.kind, ErrorKind::Unsupported | ErrorKind::Denied) => {
                    sample.refused.push(error);
                }
                Err(error) => sample.errors.push(error),
            }
        }
        sample
    }
}
