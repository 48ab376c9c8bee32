//! The addresses at which a chip's memory has had errors.

use super::{Call, Reader};
use crate::ascend::abi;
use crate::ascend::mutex::lock;
use crate::{EccCounter, EccRecord, Memory, Quantity, Sample};

/// The lifetime count of errors of one kind, and the pages retired for them. The chip's records of
/// that kind change only when these do.
type Counts = [Option<u32>; 2];

/// Each array is by kind: single-bit, and then multi-bit.
#[derive(Default)]
pub struct Records {
    latest_counts: Option<[Counts; 2]>,
    /// With the counts at the time that they were read.
    lists: [Option<(Counts, Vec<EccRecord>)>; 2],
}

impl Reader<'_> {
    pub(super) fn remember_ecc_counts(&self, ecc: &Sample) {
        use EccCounter::*;
        let Some(memory) = self.family.ecc.filter(|_| !ecc.values.is_empty()) else { return };
        let count = |counter| ecc.get(Quantity::Ecc(memory, counter)).map(|count| count as u32);
        lock(&self.known.ecc).latest_counts = Some([
            [LifetimeSingleBit, SingleBitPagesRetired].map(count),
            [LifetimeDoubleBit, DoubleBitPagesRetired].map(count),
        ]);
    }

    /// The sample has every record that is known, but the driver is asked only for a kind whose
    /// counts have changed.
    pub fn ecc_records(&self) -> Sample {
        let mut sample = Sample::default();
        let Some(memory) = self.family.ecc else { return sample };
        let memory = if memory == Memory::Hbm { abi::ECC_HBM } else { abi::ECC_DDR };
        let latest = lock(&self.known.ecc).latest_counts;
        let Some(counts) = latest.or_else(|| self.read_counts(memory, &mut sample)) else {
            return sample;
        };
        for (index, multi_bit) in [false, true].into_iter().enumerate() {
            let read_at = lock(&self.known.ecc).lists[index].as_ref().map(|(counts, _)| *counts);
            if read_at != Some(counts[index])
                && let Some(list) = self.read_records(memory, multi_bit, &mut sample)
            {
                lock(&self.known.ecc).lists[index] = Some((counts[index], list));
            }
        }
        for (_, list) in lock(&self.known.ecc).lists.iter().flatten() {
            sample.ecc_records.get_or_insert_default().extend(list);
        }
        sample
    }

    /// For the time before the first regular reading of the counts, which another thread takes.
    fn read_counts(&self, memory: i32, sample: &mut Sample) -> Option<[Counts; 2]> {
        let ecc =
            self.known.calls.ask(Call::EccCounts, sample, || self.dcmi.ecc(self.at, memory))?;
        Some([
            [ecc.total_single_bit, ecc.single_bit_isolated_pages].map(Some),
            [ecc.total_double_bit, ecc.double_bit_isolated_pages].map(Some),
        ])
    }

    fn read_records(
        &self,
        memory: i32,
        multi_bit: bool,
        sample: &mut Sample,
    ) -> Option<Vec<EccRecord>> {
        let errors =
            if multi_bit { abi::ECC_RECORDS_MULTI_BIT } else { abi::ECC_RECORDS_SINGLE_BIT };
        let read = || self.dcmi.ecc_records(self.at, abi::EccRecordKind { errors, memory });
        let records = self.known.calls.ask(Call::EccRecords { multi_bit }, sample, read)?;
        let convert = |raw: abi::EccRecord| EccRecord {
            multi_bit,
            address: u64::from_ne_bytes(raw.address),
            stack_and_channel: raw.stack_and_channel,
            row_and_column: raw.row_and_column,
            sid_and_bank: raw.sid_and_bank,
            count: raw.count,
            unix_seconds: raw.unix_seconds.into(),
        };
        Some(records.into_iter().map(convert).collect())
    }
}
