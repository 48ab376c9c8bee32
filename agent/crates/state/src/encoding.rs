//! The bytes of the state file: JSON whose first key is a checksum of all that follows it.
//!
//! The first release wrote no checksum, and ignores the key. So a file without one is intact if it
//! parses.

use serde::Deserialize;
use serde_json::Value;
use thiserror::Error;

use crate::file::{Clocks, StateFile, VERSION};
use crate::salvage::{Salvaged, salvage};

const CHECKSUM_KEY: &str = "checksum";
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// What a file turns out to hold.
pub enum Decoded {
    /// It is as it was written. It may still have values that this build does not know.
    Intact(Salvaged),
    Newer {
        version: u64,
        readable: Option<Salvaged>,
    },
    Damaged {
        damage: Damage,
        readable: Option<Salvaged>,
    },
}

#[derive(Debug, Error)]
pub enum Damage {
    #[error("it is empty")]
    Empty,
    #[error("it is cut short")]
    Truncated,
    #[error("it is not JSON at line {line}, column {column}")]
    NotJson { line: usize, column: usize },
    #[error("it is not a state file")]
    NoState,
    #[error("its checksum does not match; after an edit by hand, remove the key \"checksum\"")]
    Checksum,
}

impl From<serde_json::Error> for Damage {
    fn from(error: serde_json::Error) -> Self {
        if error.is_eof() {
            Self::Truncated
        } else {
            Self::NotJson { line: error.line(), column: error.column() }
        }
    }
}

/// The start of the file whose other keys are `body`. It always has the same length.
fn header(body: &[u8]) -> Vec<u8> {
    format!("{{\"{CHECKSUM_KEY}\":\"{:08x}\",", crc32fast::hash(body)).into_bytes()
}

fn split_header(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(header(&[]).len().min(bytes.len()))
}

fn checksum_matches(bytes: &[u8]) -> bool {
    let (found, body) = split_header(bytes);
    found == header(body)
}

/// One flipped bit can turn our version into a higher one. The checksum then fits ours.
fn only_version_is_damaged(bytes: &[u8], version: u64) -> bool {
    let (found, body) = split_header(bytes);
    let field = |version: u64| format!("\"version\":{version}").into_bytes();
    let rest = body.strip_prefix(field(version).as_slice());
    rest.is_some_and(|rest| found == header(&[&field(VERSION), rest].concat()))
}

impl StateFile {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let object = serde_json::to_vec(self)?;
        let body = object.strip_prefix(b"{").unwrap_or(&object);
        Ok([&header(body), body].concat())
    }

    /// `now` stands in for the time of writing, should that be unreadable.
    pub fn decode(bytes: &[u8], now: &Clocks) -> Decoded {
        let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes).trim_ascii_end();
        if bytes.is_empty() {
            return Decoded::Damaged { damage: Damage::Empty, readable: None };
        }
        let verified = checksum_matches(bytes);
        // The usual case, which needs no tree of JSON values in memory.
        if verified
            && let Ok(file) = serde_json::from_slice::<Self>(bytes)
            && file.version <= VERSION
        {
            return Decoded::Intact(Salvaged { file, dropped: Vec::new() });
        }
        let json: Value = match serde_json::from_slice(bytes) {
            Ok(json) => json,
            Err(error) => return Decoded::Damaged { damage: error.into(), readable: None },
        };
        let version = json["version"].as_u64().unwrap_or(VERSION);
        let is_altered = !verified && json.get(CHECKSUM_KEY).is_some();
        let readable = match Self::deserialize(&json) {
            Ok(file) => Some(Salvaged { file, dropped: Vec::new() }),
            Err(_) => salvage(json, now),
        };
        if version > VERSION && !only_version_is_damaged(bytes, version) {
            return Decoded::Newer { version, readable };
        }
        match readable {
            _ if is_altered => Decoded::Damaged { damage: Damage::Checksum, readable },
            Some(salvaged) => Decoded::Intact(salvaged),
            None => Decoded::Damaged { damage: Damage::NoState, readable: None },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chip::PersistedChip;
    use crate::health::Cordon;

    fn file() -> StateFile {
        let mut chip = PersistedChip::default();
        chip.record.cordon = Some(Cordon { since: Default::default(), note: Some("fan".into()) });
        let written = Clocks { boot_id: "first".into(), uptime_ms: 1, unix_ms: 2 };
        let (state, policy, moment) = Default::default();
        let mut file = StateFile { version: VERSION, written, state, policy, moment };
        file.state.chips.push(chip);
        file
    }

    #[test]
    fn no_flipped_bit_changes_a_value_unnoticed() {
        let file = file();
        let whole = [file.encode().unwrap(), b"  ".to_vec()].concat();
        assert!(matches!(StateFile::decode(&whole, &file.written), Decoded::Intact(_)));
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            match StateFile::decode(&flipped, &file.written) {
                Decoded::Damaged { .. } => {}
                // The bit was in the name of the checksum's own key.
                Decoded::Intact(read) => assert_eq!(read.file.encode().ok(), file.encode().ok()),
                Decoded::Newer { .. } => panic!("bit {bit} passes for a newer version"),
            }
        }
    }

    #[test]
    fn a_file_that_an_editor_saved_opens_once_its_checksum_is_removed() {
        let file = file();
        let mut json: Value = serde_json::from_slice(&file.encode().unwrap()).unwrap();
        let saved = |json: &Value| {
            let text = format!("\u{feff}{json:#}\n").replace('\n', "\r\n");
            StateFile::decode(text.as_bytes(), &file.written)
        };
        assert!(matches!(saved(&json), Decoded::Damaged { damage: Damage::Checksum, .. }));
        json.as_object_mut().unwrap().remove(CHECKSUM_KEY);
        assert!(matches!(saved(&json), Decoded::Intact(read) if read.file.state == file.state));
    }
}
