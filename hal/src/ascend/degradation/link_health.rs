//! The state and the error counters of a chip's links: HCCS, PCIe and its RoCE port.

use super::{Call, Reader};
use crate::ascend::abi;
use crate::{Group, Host, PcieLinkError, Quantity, Sample, pci};

const HDLC_READY: u32 = 0b11;

/// The number of lanes of each link that is in use.
fn lanes_by_link(lanes: &abi::HccsLanes) -> Vec<(u8, u8)> {
    let count = |word: u32| match (word & 1, (word >> 9) & 0b11) {
        // The link has not finished training, so the other bits mean nothing.
        (0, _) | (_, 0) => 0,
        (_, 1) => 1,
        (_, 2) => 4,
        _ => 2,
    };
    // The words are packed: the first belongs to the first link in use.
    let in_use = (0..16).filter(|link| lanes.links_in_use & (1 << link) != 0);
    in_use.zip(lanes.words.map(count)).collect()
}

/// A register that reads as all ones belongs to a device that did not answer.
fn put_counter(sample: &mut Sample, quantity: Quantity, count: u32) {
    if count != u32::MAX {
        sample.values.push((quantity, count.into()));
    }
}

impl Reader<'_> {
    /// Adds all that does not need `hccn_tool`.
    pub fn add_link_health(&self, host: &Host, pci_address: Option<&str>, sample: &mut Sample) {
        let has = |group| self.board.is_none_or(|board| board.has(group));
        self.hccs(sample);
        if has(Group::Pcie) {
            if let Some(address) = pci_address {
                pci::add_link_and_slot(host, address, sample);
            }
            if self.family.links.contains(&Group::Pcie) {
                self.pcie_errors(sample);
            }
        }
        if self.family.counts_fec && has(Group::Traffic) {
            self.fec(sample);
        }
    }

    /// A board without HCCS answers these calls too, as if its links were broken. So a board that
    /// is not known is not asked.
    fn hccs(&self, sample: &mut Sample) {
        let has_hccs = self.family.links.contains(&Group::Hccs);
        let Some(board) = self.board.filter(|board| has_hccs && board.joins_chips()) else {
            return;
        };
        let (calls, dcmi, at) = (&self.known.calls, self.dcmi, self.at);
        if let Some(state) = calls.ask(Call::HccsState, sample, || dcmi.hccs_state(at)) {
            let healthy = state.pcs == 0 && state.hdlc & HDLC_READY == HDLC_READY;
            sample.values.push((Quantity::HccsHealthy, healthy.into()));
        }
        let mut links = Vec::from_iter(board.hccs_links().map(|link| link as u8));
        if let Some(lanes) = calls.ask(Call::HccsLanes, sample, || dcmi.hccs_lanes(at)) {
            let mut lanes = lanes_by_link(&lanes);
            lanes.retain(|(link, _)| links.contains(link));
            links = lanes.iter().map(|(link, _)| *link).collect();
            let reading = |(link, count): (u8, u8)| (Quantity::HccsLanes(link), f64::from(count));
            sample.values.extend(lanes.into_iter().map(reading));
        }
        // Older drivers lack the first call, so only the failure of the second is reported.
        let counts = calls
            .ask(Call::HccsCounts, &mut Sample::default(), || dcmi.hccs_errors(at))
            .or_else(|| calls.ask(Call::HccsCounts32, sample, || dcmi.hccs_errors_32(at)));
        let Some([crc_errors, retries]) = counts else { return };
        for link in links {
            put_counter(sample, Quantity::HccsCrcErrors(link), crc_errors[usize::from(link)]);
            put_counter(sample, Quantity::HccsRetries(link), retries[usize::from(link)]);
        }
    }

    fn pcie_errors(&self, sample: &mut Sample) {
        let (calls, dcmi, at) = (&self.known.calls, self.dcmi, self.at);
        // The driver leaves the struct's other three counters as the caller had them.
        if let Some(errors) = calls.ask(Call::PcieErrors, sample, || dcmi.pcie_errors(at)) {
            put_counter(sample, Quantity::PcieLinkErrors(PcieLinkError::Lcrc), errors.lcrc);
            put_counter(sample, Quantity::PcieLinkErrors(PcieLinkError::Retry), errors.retries);
        }
        if at.card.is_none()
            && let Some(errors) =
                calls.ask(Call::PciePhyErrors, sample, || dcmi.pcie_phy_errors(at))
        {
            put_counter(sample, Quantity::PcieLinkErrors(PcieLinkError::Receive), errors.receive);
        }
    }

    fn fec(&self, sample: &mut Sample) {
        let read = || self.dcmi.port_fec(self.at);
        let Some(counts) = self.known.calls.ask(Call::Fec(None), sample, read) else { return };
        for (quantity, count) in [
            (Quantity::FecCorrected(None), counts.corrected),
            (Quantity::FecUncorrected(None), counts.uncorrected),
        ] {
            if count != u64::MAX {
                sample.values.push((quantity, count as f64));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ascend::abi::Plain;

    #[test]
    fn lane_words_follow_the_links_in_use() {
        let mut lanes = abi::HccsLanes { links_in_use: 0b1011_0100, ..Plain::zeroed() };
        lanes.words[..4].copy_from_slice(&[0x41F, 0x607, 0x203, 0x41E]);
        assert_eq!(lanes_by_link(&lanes), [(2, 4), (4, 2), (5, 1), (7, 0)]);
    }
}
