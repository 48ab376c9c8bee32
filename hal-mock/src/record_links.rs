//! The damage to a chip's links that a recording keeps.

use npu_hal::Quantity;

use crate::link_state::LinkDamage;
use crate::record::RecordedChip;

impl RecordedChip<'_> {
    /// A reading of the PCIe link, if it is below what both the chip and its slot support.
    fn reduced(&self, [current, chip_max, slot_max]: [Quantity; 3]) -> Option<f64> {
        let expected = self.get(chip_max)?.min(self.get(slot_max)?);
        self.get(current).filter(|current| *current < expected)
    }

    pub(crate) fn link_damage(&self) -> LinkDamage {
        use Quantity::*;
        let lanes = |link| Some((link, self.get(HccsLanes(link))? as u8));
        let mut modules = self.samples.values().flat_map(|sample| &sample.optics);
        LinkDamage {
            hccs_lanes: (0..8).filter_map(lanes).filter(|(_, lanes)| *lanes < 4).collect(),
            pcie_lanes: self
                .reduced([PcieLanes, PcieMaxLanes, PcieSlotMaxLanes])
                .map(|lanes| lanes as u8),
            pcie_gigatransfers: self.reduced([
                PcieGigatransfers,
                PcieMaxGigatransfers,
                PcieSlotMaxGigatransfers,
            ]),
            no_optical_module: modules.any(|module| !module.present),
            ..LinkDamage::default()
        }
    }
}
