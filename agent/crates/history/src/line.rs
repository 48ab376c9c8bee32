//! One line of a history file, in version 1 of the format:
//!
//! ```text
//! {"crc":"1c291ca3","at":86400000,"entry":{...}}
//! ```
//!
//! `crc` is the CRC-32 of all that follows its comma, and `at` is the agent's clock.

use npu_agent_model::Moment;
use serde::Serialize;

pub const CHIP: &str = "chip";
pub const ENTRY: &str = "entry";
pub const READINGS: &str = "readings";
pub const LOST: &str = "lost";

/// No JSON string can contain this, since its quotes would be escaped.
const START: &str = r#"{"crc":""#;

/// The value stays text, so that rewriting a file keeps the keys that this build does not know.
#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    pub at: Moment,
    pub tag: &'a str,
    pub value: &'a str,
}

pub fn encode(at: Moment, tag: &str, value: &impl Serialize) -> String {
    Line { at, tag, value: &json(value) }.encode()
}

/// The format's types have only string keys, so this cannot fail.
fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

impl<'a> Line<'a> {
    /// With its line feed.
    pub fn encode(&self) -> String {
        let checked = format!(r#""at":{},"{}":{}}}"#, json(&self.at), self.tag, self.value);
        format!("{START}{:08x}\",{checked}\n", crc32fast::hash(checked.as_bytes()))
    }

    /// At least the length of [`Self::encode`]'s result.
    pub fn size(&self) -> usize {
        const ENVELOPE: usize = 50;
        ENVELOPE + self.tag.len() + self.value.len()
    }

    /// `None` if the line is damaged.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (crc, checked) = str::from_utf8(bytes).ok()?.strip_prefix(START)?.split_once("\",")?;
        if u32::from_str_radix(crc, 16).ok()? != crc32fast::hash(checked.as_bytes()) {
            return None;
        }
        let (at, rest) = checked.strip_prefix(r#""at":"#)?.split_once(",\"")?;
        let (tag, value) = rest.strip_suffix('}')?.split_once("\":")?;
        Some(Self { at: serde_json::from_str(at).ok()?, tag, value })
    }

    /// The intact line at the end of a damaged one, as when the line feed between them was lost.
    pub fn salvage(bytes: &'a [u8]) -> Option<Self> {
        let start = bytes.windows(START.len()).rposition(|window| window == START.as_bytes())?;
        Self::decode(&bytes[start..])
    }
}
