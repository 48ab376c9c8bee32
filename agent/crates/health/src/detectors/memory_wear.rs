//! Finds a chip that has retired many pages of its memory, or whose errors cluster in one place.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{Check, Degradation, Observation, WearLimits};
use npu_hal::{EccCounter, EccRecord, Group, Memory, Quantity, Sample};

use crate::degradation::{Finding, Judge};
use crate::detector::Context;

/// Wear does not come and go, so one reading is enough to begin or end the reason.
#[derive(Default)]
pub struct MemoryWear {
    retired_pages: Option<u64>,
    /// The limits for clusters are those of HBM's channels and banks, and do not apply to DDR.
    is_hbm: bool,
    /// `None` until the records have been read.
    clusters: Option<Clusters>,
}

/// The worst concentrations of multi-bit errors.
#[derive(Clone, Copy, Default)]
struct Clusters {
    banks_in_a_channel: u64,
    rows_in_a_bank: u64,
}

impl Clusters {
    fn of(records: &[EccRecord]) -> Self {
        let mut channels: BTreeMap<u32, BTreeMap<u32, BTreeSet<u64>>> = BTreeMap::new();
        for record in records.iter().filter(|record| record.multi_bit) {
            let banks = channels.entry(record.stack_and_channel).or_default();
            banks.entry(record.sid_and_bank).or_default().insert(record.address);
        }
        let banks = channels.values().map(BTreeMap::len).max();
        let rows = channels.values().flat_map(BTreeMap::values).map(BTreeSet::len).max();
        Self {
            banks_in_a_channel: banks.unwrap_or(0) as u64,
            rows_in_a_bank: rows.unwrap_or(0) as u64,
        }
    }
}

impl Judge for MemoryWear {
    const CHECK: Check = Check::MemoryWear;

    fn observe(&mut self, observation: &Observation, finding: &mut Finding, context: &Context) {
        let Observation::Sample(_, group, sample, _) = observation else { return };
        match (group, &sample.ecc_records) {
            (Group::EccRecords, Some(records)) => self.clusters = Some(Clusters::of(records)),
            (Group::Ecc, _) => {
                let hbm_pages = retired_pages(sample, Memory::Hbm);
                self.is_hbm = hbm_pages.is_some();
                self.retired_pages = hbm_pages.max(retired_pages(sample, Memory::Ddr));
            }
            _ => return,
        }
        let Some(pages) = self.retired_pages else { return };
        let clusters = self.clusters.filter(|_| self.is_hbm).unwrap_or_default();
        let found = judge(pages, clusters, &context.policy.degradation.wear);
        // After a restart the count can arrive before the records that made the memory worn out.
        // Without them the finding is left as it is, and ends if they never come.
        let is_worn_out = |sign| sign == Some(Degradation::MemoryWornOut);
        let improved = is_worn_out(finding.sign()) && !is_worn_out(found.as_ref().map(|it| it.0));
        if improved && self.clusters.is_none() {
            return;
        }
        match found {
            Some((sign, evidence)) => finding.report(sign, evidence, context),
            None => finding.end(),
        }
    }

    fn way_out(_finding: &Finding) -> &'static str {
        "ends when the card is replaced"
    }
}

fn retired_pages(sample: &Sample, memory: Memory) -> Option<u64> {
    sample.get(Quantity::Ecc(memory, EccCounter::DoubleBitPagesRetired)).map(|pages| pages as u64)
}

fn judge(pages: u64, clusters: Clusters, limits: &WearLimits) -> Option<(Degradation, String)> {
    let Clusters { banks_in_a_channel: banks, rows_in_a_bank: rows } = clusters;
    let (sign, detail) = if pages >= limits.replace_pages {
        (Degradation::MemoryWornOut, format!("the limit is {}", limits.replace_pages))
    } else if banks >= limits.replace_banks {
        (Degradation::MemoryWornOut, format!("{banks} banks of one channel have multi-bit errors"))
    } else if rows >= limits.replace_rows {
        (Degradation::MemoryWornOut, format!("one bank has multi-bit errors at {rows} addresses"))
    } else if pages >= limits.retired_pages {
        (Degradation::MemoryWorn, format!("the memory is worn out at {}", limits.replace_pages))
    } else {
        return None;
    };
    Some((sign, format!("{pages} retired pages; {detail}")))
}
