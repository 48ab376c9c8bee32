//! The document behind `report --json`. Scripts read it, so fields may be added but not changed.
//!
//! Times are RFC 3339. What could not be read is `None`, and never zero.

use std::collections::BTreeMap;

use npu_agent_telemetry::status::Reason;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct ChipReport {
    /// The agent's.
    pub version: String,
    pub time: String,
    pub node: Option<String>,
    pub chip: Identity,
    /// As in `status`, in lower case, `left` for a chip that is no longer in the node, or `unknown`
    /// for one that the driver has not listed yet.
    pub state: String,
    pub reasons: Vec<Reason>,
    pub ecc: Ecc,
    /// `None` if the history cannot be read. A note says why.
    pub history: Option<Past>,
    pub notes: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Identity {
    /// The device id. For a chip that has left, it is the last one that it had.
    pub slot: String,
    pub model: Option<String>,
    pub board: Option<String>,
    pub serial_number: Option<String>,
    pub die_id: Option<String>,
    pub physical_id: Option<u32>,
    pub card_id: Option<u32>,
    pub pci_address: Option<String>,
    pub driver_version: Option<String>,
    pub firmware_version: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Ecc {
    pub counts: Option<EccCounts>,
    /// Why there are no current counts. Any counts beside it are the last that were read.
    pub counts_problem: Option<String>,
    /// Multi-bit errors first, and then the most frequent.
    pub addresses: Option<Vec<EccAddress>>,
    pub addresses_problem: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct EccCounts {
    pub time: String,
    pub enabled: Option<bool>,
    /// Since the chip booted.
    pub single_bit: Option<u64>,
    pub multi_bit: Option<u64>,
    pub lifetime_single_bit: Option<u64>,
    pub lifetime_multi_bit: Option<u64>,
    pub single_bit_retired_pages: Option<u64>,
    pub multi_bit_retired_pages: Option<u64>,
}

/// The address and the driver's three words are in hexadecimal.
#[derive(Serialize, Deserialize)]
pub struct EccAddress {
    pub multi_bit: bool,
    pub address: String,
    pub stack_and_channel: String,
    pub row_and_column: String,
    pub sid_and_bank: String,
    pub count: u32,
    /// By the chip's own clock.
    pub time: Option<String>,
}

/// A summary of the chip's history.
#[derive(Serialize, Deserialize)]
pub struct Past {
    /// The time of the oldest entry that was read.
    pub since: Option<String>,
    /// Worst first, and then newest first.
    pub faults: Vec<Fault>,
    pub faults_omitted: usize,
    /// Entries that began during a reset and passed. They are not among `faults`.
    pub faults_during_resets: usize,
    /// How often each kind of attempt was made, such as `reset failed`.
    pub tried_counts: BTreeMap<String, u64>,
    /// This list and the one below have the newest entries, oldest first.
    pub tried: Vec<Event>,
    pub tried_omitted: usize,
    /// Moves between slots, and changes of the driver or firmware.
    pub changes: Vec<Event>,
    pub changes_omitted: usize,
}

/// Every occurrence of one fault code, or of one kind of reason that has no code.
#[derive(Serialize, Deserialize)]
pub struct Fault {
    pub what: String,
    pub code: Option<String>,
    pub level: Option<String>,
    pub meaning: String,
    pub count: u64,
    pub first: String,
    pub last: String,
    pub ongoing: bool,
    /// The slots in which the chip had it.
    pub slots: Vec<String>,
    /// Of the latest occurrence that has a recording.
    pub readings_before: Option<Recording>,
}

#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub from: String,
    pub to: String,
    pub seconds: u64,
    pub load_percent: Option<Range>,
    pub celsius: Option<Range>,
    pub memory_celsius: Option<Range>,
    pub megahertz: Option<Range>,
    pub watts: Option<Range>,
    pub single_bit_errors: Option<Range>,
    pub multi_bit_errors: Option<Range>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Range {
    pub lowest: f64,
    pub highest: f64,
    pub last: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Event {
    pub time: String,
    /// As in `history`.
    pub kind: String,
    pub name: Option<String>,
    pub text: String,
    pub count: u64,
}
