//! The machine's BMC: the bytes with which it answers each IPMI request.

use serde::{Deserialize, Serialize};

const HUAWEI: [u8; 3] = [0xDB, 0x07, 0x00];
/// IANA keeps this number, 32473, for examples.
const OTHER_MAKER: [u8; 3] = [0xD9, 0x7E, 0x00];
const INVALID_COMMAND: u8 = 0xC1;
const TIMEOUT: u8 = 0xC3;
const MAJOR: u8 = 2;
/// Small, so that callers must request several pages.
const ALARMS_PER_PAGE: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Bmc {
    pub alarms: Vec<HostAlarm>,
    pub mood: BmcMood,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostAlarm {
    pub code: u32,
    /// The code's first byte names a kind of part. This says which part of that kind has the alarm.
    pub number: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum BmcMood {
    #[default]
    Answering,
    /// Requests are never answered.
    Hung,
    /// Requests get the completion code of a time-out.
    Failing,
    /// The BMC is not Huawei's, and rejects Huawei's commands.
    Foreign,
}

impl Bmc {
    /// A completion code and its data, if there is an answer.
    pub(crate) fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        let identity = |maker: &[u8]| [&[0, 1, 0x81, 3, 0, 2, 0xBF], maker, &[0, 0]].concat();
        Some(match (self.mood, request) {
            (BmcMood::Hung, _) => return None,
            (BmcMood::Failing, _) => vec![TIMEOUT],
            (BmcMood::Foreign, [0x06, 0x01]) => identity(&OTHER_MAKER),
            (BmcMood::Foreign, _) => vec![INVALID_COMMAND],
            (_, [0x06, 0x01]) => identity(&HUAWEI),
            (_, [0x30, 0x94, 0xDB, 0x07, 0x00, 0x40, 0x00, low, high, 0x0E, 0xFF]) => {
                self.page(u16::from_le_bytes([*low, *high]).into())
            }
            (_, [0x30, 0x90, 0x05, 0x00, 0x03, 0x04, 0x00, 0xFF]) => b"\0\x80MOCK0000001".to_vec(),
            _ => vec![INVALID_COMMAND],
        })
    }

    fn page(&self, first: usize) -> Vec<u8> {
        let listed = self.alarms.iter().skip(first).take(ALARMS_PER_PAGE);
        let total = u16::try_from(self.alarms.len()).unwrap_or(u16::MAX).to_le_bytes();
        let mut page = [&[0][..], &HUAWEI, &total, &[listed.len() as u8, 0]].concat();
        for alarm in listed {
            let code = alarm.code.to_le_bytes();
            page.extend(code);
            page.extend([0, 0, 0, 0, MAJOR, code[3], alarm.number, 0, 0, 0, 0]);
        }
        page
    }
}
