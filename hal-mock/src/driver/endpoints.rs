//! A 950's UnifiedBus endpoints. An EID's bits say which die, port and function it belongs to.

use std::ffi::c_uint;

use npu_hal::ascend::abi;
use npu_hal::ascend::fabric::EidInfo;

use super::queries::ResolvedChip;
use super::reply::Reply;
use crate::spec::Family::A950;

const CARD_ALONE: u32 = 0x68;
const CARDS_IN_FOURS: u32 = 0x6C;
/// The port number of an EID that stands for a group of ports.
const GROUP: u8 = 0x3F;

impl ResolvedChip {
    pub fn endpoints(&self) -> Reply<Vec<Vec<[u8; 16]>>> {
        self.require_family(&[A950])?;
        let chip = self.chip.physical;
        let on_card = |function: u8, die: u8, port: u8| {
            [0, 0, 0, 0, 0, 0, 0, function << 5, 0, 0, 0, 0, 0, chip, die << 2, port << 3]
        };
        let in_server = |function, die: u8, ports: &[u8]| -> Vec<_> {
            let eid =
                |port| [0, 0, 0, 0, 0, die << 6 | port, function, 0, 0, 0, 0, 0, 0, 0, 1, chip];
            ports.iter().map(eid).collect()
        };
        let [a, b, c, d] = self.chip.address();
        let ethernet = vec![[0, 0, 0, 0, 0, 0x48, a, 0xC0, 0, 0, 0, 0, b, c, d, 0]];
        Ok(match self.spec.mainboard_id {
            Some(CARD_ALONE) => Vec::new(),
            Some(CARDS_IN_FOURS) => {
                vec![[4, 5, 6, 9].map(|port| on_card(0, 1, port)).into(), vec![on_card(1, 0, 1)]]
            }
            _ => vec![
                in_server(2, 0, &[GROUP]),
                in_server(2, 1, &[GROUP]),
                in_server(3, 0, &[GROUP]),
                in_server(5, 0, &[3, 4, GROUP]),
                in_server(5, 1, &[6, 7, GROUP]),
                ethernet,
            ],
        })
    }

    pub fn eids(&self, endpoint: c_uint) -> Reply<Vec<EidInfo>> {
        let eids = self.endpoints()?.into_iter().nth(endpoint as usize);
        let numbered = eids.ok_or(abi::INVALID_PARAMETER)?.into_iter().zip(0..);
        Ok(numbered.map(|(eid, index)| EidInfo { eid, index }).collect())
    }
}
