//! A Huawei server's BMC, over IPMI. Every request that is sent is in this file, and all are reads.

#[cfg(test)]
pub(crate) mod fuzz;
mod ipmi;

use std::io;
use std::path::Path;

use crate::{Error, ErrorKind};

/// Huawei's IANA enterprise number.
const HUAWEI: u32 = 2011;
const GET_DEVICE_ID: [u8; 2] = [0x06, 0x01];
const HEADER_BYTES: usize = 8;
const ALARM_BYTES: usize = 15;
/// Alarms beyond this many pages are not read.
const MAX_PAGES: usize = 100;
/// Fields of the FRU's product area.
const MANUFACTURER: u8 = 0;
const SERIAL_NUMBER: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alarm {
    pub code: u32,
    pub severity: u8,
    /// The kind of part, such as 3 for a power supply.
    pub part: u8,
    /// Which part of that kind.
    pub number: u8,
}

/// Sends a request (network function, command, data) and returns the response (completion code,
/// data).
type Exchange = Box<dyn FnMut(&[u8]) -> io::Result<Vec<u8>>>;

/// Any call may block for ever.
pub struct Bmc(Exchange);

fn failed(call: &str, detail: impl ToString) -> Error {
    Error::new(ErrorKind::Failed, call, detail.to_string())
}

impl Bmc {
    /// The error is `Unsupported` for another maker's BMC.
    pub fn open(device: &Path) -> Result<Self, Error> {
        let mut interface = ipmi::Interface::open(device)
            .map_err(|error| failed(&device.display().to_string(), error))?;
        Self::over(Box::new(move |request| interface.exchange(request)))
    }

    /// Uses `exchange` as the transport. Another maker's BMC is refused: each maker defines network
    /// function 0x30 for itself, so a request that reads on Huawei's might write there.
    pub fn over(exchange: Exchange) -> Result<Self, Error> {
        const CALL: &str = "identify the BMC";
        let mut bmc = Self(exchange);
        let identity = bmc.request(CALL, &GET_DEVICE_ID, 10)?;
        match u32::from_le_bytes([identity[7], identity[8], identity[9] & 0xf, 0]) {
            HUAWEI => Ok(bmc),
            other => {
                let detail =
                    format!("its maker has IANA number {other}, and only Huawei's is read");
                Err(Error::new(ErrorKind::Unsupported, CALL, detail))
            }
        }
    }

    fn request(&mut self, call: &str, request: &[u8], min_bytes: usize) -> Result<Vec<u8>, Error> {
        let response = (self.0)(request).map_err(|error| failed(call, error))?;
        match response[..] {
            [code @ 1..=u8::MAX, ..] => Err(failed(call, format!("completion code {code:#04x}"))),
            _ if response.len() < min_bytes => Err(failed(call, "the answer is too short")),
            _ => Ok(response),
        }
    }

    /// The active alarms. A garbled list is an error, because returning part of it would make the
    /// missing alarms look cleared.
    pub fn alarms(&mut self) -> Result<Vec<Alarm>, Error> {
        const CALL: &str = "list the alarms";
        let mut alarms = Vec::new();
        let mut next = 0u16;
        let mut total = None;
        for _ in 0..MAX_PAGES {
            let [low, high] = next.to_le_bytes();
            let request = [0x30, 0x94, 0xDB, 0x07, 0x00, 0x40, 0x00, low, high, 0x0E, 0xFF];
            let page = self.request(CALL, &request, HEADER_BYTES)?;
            let total = *total.get_or_insert(u16::from_le_bytes([page[4], page[5]]));
            let (records, rest) = page[HEADER_BYTES..].as_chunks::<ALARM_BYTES>();
            let count = page[6];
            if !rest.is_empty() || records.len() < count.into() || count == 0 && next < total {
                return Err(failed(CALL, "the answer lacks alarms that it counts"));
            }
            alarms.extend(records.iter().map(|record| Alarm {
                code: u32::from_le_bytes([record[0], record[1], record[2], record[3]]),
                severity: record[8],
                part: record[9],
                number: record[10],
            }));
            next = next.saturating_add(count.into());
            if next >= total {
                break;
            }
        }
        Ok(alarms)
    }

    /// The product's serial number. If it is empty, this returns the manufacturer's name, as
    /// Huawei's NodeD does.
    pub fn serial_number(&mut self) -> Result<Option<String>, Error> {
        for field in [SERIAL_NUMBER, MANUFACTURER] {
            let request = [0x30, 0x90, 0x05, 0x00, 0x03, field, 0x00, 0xFF];
            let response = self.request("read the serial number", &request, 1)?;
            let printable = response.iter().skip(2).filter(|byte| (b' '..=b'~').contains(byte));
            let text: String = printable.map(|byte| char::from(*byte)).collect();
            if !text.trim().is_empty() {
                return Ok(Some(text.trim().to_owned()));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PSU: [u8; 15] = [0x09, 0, 0, 0x03, 1, 2, 3, 4, 2, 0x03, 7, 0, 0, 0, 0];

    fn answering(responses: Vec<Vec<u8>>) -> Bmc {
        let mut responses = responses.into_iter().cycle();
        Bmc(Box::new(move |_| Ok(responses.next().unwrap_or_default())))
    }

    fn page(total: u16, count: u8, records: &[u8]) -> Vec<u8> {
        [&[0, 0xDB, 0x07, 0][..], &total.to_le_bytes(), &[count, 0], records].concat()
    }

    #[test]
    fn a_list_is_read_to_its_end_or_to_the_limit() {
        let alarm = Alarm { code: 0x0300_0009, severity: 2, part: 3, number: 7 };
        for (total, read) in [(1, 1), (3, 3), (u16::MAX, MAX_PAGES)] {
            assert_eq!(answering(vec![page(total, 1, &PSU)]).alarms(), Ok(vec![alarm; read]));
        }
        assert_eq!(answering(vec![page(0, 0, &[])]).alarms(), Ok(vec![]));
    }

    #[test]
    fn a_garbled_list_is_never_taken_for_a_short_one() {
        let whole = page(1, 1, &PSU);
        let cut = (0..whole.len()).map(|length| vec![whole[..length].to_vec()]);
        let refused = [&[0xC3], &whole[1..]].concat();
        for responses in cut.chain([vec![refused], vec![page(2, 1, &PSU), page(2, 0, &[])]]) {
            assert!(answering(responses.clone()).alarms().is_err(), "{responses:?}");
        }
    }

    #[test]
    fn a_serial_number_is_printable_and_falls_back_to_the_maker() {
        let read = |responses: &[&[u8]]| {
            answering(responses.iter().map(|response| response.to_vec()).collect()).serial_number()
        };
        assert_eq!(read(&[b"\0\x80 21\x1b02\n\0\xff"]), Ok(Some("2102".to_owned())));
        assert_eq!(read(&[b"\0\x80", b"\0\x80Huawei"]), Ok(Some("Huawei".to_owned())));
        assert_eq!(read(&[b"\0"]), Ok(None));
    }
}
