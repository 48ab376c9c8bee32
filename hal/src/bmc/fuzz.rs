use std::cell::Cell;
use std::rc::Rc;

use npu_agent_fuzz::{edits, mutate, run};
use proptest::prelude::*;

use super::*;

const IDENTITY: &[u8] = &[0, 1, 1, 5, 0, 2, 0xBF, 0xDB, 0x07, 0, 0, 0];
const SERIAL: &[u8] = b"\0\x802102313ABC10N4000123";
const ALARM: [u8; ALARM_BYTES] = [0x31, 0, 0, 0x2C, 1, 2, 3, 4, 2, 0x2C, 7, 0, 0, 0, 0];

/// The identity, the serial number, and three alarms on two pages.
pub fn replies() -> [Vec<u8>; 4] {
    let page =
        |count: u8| [vec![0, 0xDB, 7, 0, 3, 0, count, 0], ALARM.repeat(count.into())].concat();
    [IDENTITY.into(), SERIAL.into(), page(2), page(1)]
}

/// Reads all from a BMC that gives these replies, and returns whether its alarms could be read.
pub fn check([identity, serial, first, later]: [Vec<u8>; 4]) -> bool {
    let total = first.get(4..6).map(|bytes| usize::from(u16::from_le_bytes([bytes[0], bytes[1]])));
    let huawei = matches!(identity[..], [0, _, _, _, _, _, _, 0xDB, 7, top, ..] if top % 16 == 0);
    let pages = Rc::new(Cell::new(0));
    let asked = pages.clone();
    let bmc = Bmc::over(Box::new(move |request| {
        assert!(huawei || request == GET_DEVICE_ID);
        asked.set(asked.get() + usize::from(request[1] == 0x94));
        Ok(match request {
            [0x06, 0x01] => identity.clone(),
            [0x30, 0x90, 0x05, ..] => serial.clone(),
            [0x30, 0x94, _, _, _, 0x40, _, 0, 0, ..] => first.clone(),
            [0x30, 0x94, _, _, _, 0x40, ..] => later.clone(),
            _ => panic!("{request:?} may write"),
        })
    }));
    assert_eq!(bmc.is_ok(), huawei);
    let Ok(mut bmc) = bmc else { return false };
    if let Ok(Some(serial)) = bmc.serial_number() {
        assert!(
            !serial.is_empty() && serial.chars().all(|character| (' '..='~').contains(&character))
        );
    }
    let alarms = bmc.alarms();
    assert!(pages.get() <= MAX_PAGES);
    let Ok(alarms) = alarms else { return false };
    assert!(Some(alarms.len()) >= total || pages.get() == MAX_PAGES);
    true
}

#[test]
fn no_reply_hides_an_alarm_or_has_another_makers_bmc_asked_further() {
    let mutated = |reply: Vec<u8>| edits(0..2).prop_map(move |edits| mutate(reply.clone(), &edits));
    run(3000, replies().map(mutated), check);
}
