//! Joins what the agent knows of a chip now with the chip's history. It asks the driver nothing.

use npu_agent_engine::NodeReader;
use npu_agent_engine::clock::rfc3339;
use npu_agent_history::{ChipHistory, History, MAX_ENTRIES, MAX_RECORDINGS, Query, ReadError};
use npu_agent_model::{ChipView, Snapshot, is_called};
use npu_agent_telemetry::status::{Status, table};

use super::document::{ChipReport, Identity};
use super::{memory, past};

/// The node's name in the cluster, or else the host's.
pub fn node_name(in_cluster: Option<String>) -> Option<String> {
    let host_name = || std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    in_cluster.or_else(|| Some(host_name()?.trim().to_owned()))
}

/// `name` is a physical id, a device id or a die id.
pub async fn gather(
    name: &str,
    node: Option<String>,
    reader: &NodeReader,
    history: &History,
) -> Result<ChipReport, ReadError> {
    let name = name.trim();
    let chip = Some(name.to_owned());
    let query = Query { chip, since: None, limit: MAX_ENTRIES, recordings: MAX_RECORDINGS };
    let answer = history.read(query).await;

    // Nothing is awaited from here on, so the engine cannot publish another snapshot.
    let snapshot = reader.current();
    let (record, view, mut notes) = match answer {
        Ok(answer) => {
            let record = answer.chips.into_iter().max_by_key(|chip| chip.present);
            let slot = record.as_ref().filter(|it| it.present).map(|it| it.chip.slot.as_str());
            let view = slot.and_then(|slot| find(&snapshot, slot));
            (record, view, answer.notes)
        }
        // A failing disk must not keep the chip's identity and state from the ticket.
        Err(error @ (ReadError::Disk(_) | ReadError::UnknownChip(_))) => {
            match find(&snapshot, name) {
                Some(view) => (None, Some(view), vec![error.to_string()]),
                None => return Err(error),
            }
        }
        Err(error) => return Err(error),
    };
    notes.extend(record.iter().flat_map(past::notes));

    let identity = identity(view, record.as_ref(), &snapshot);
    let mut chips = Status::gather(reader).chips.into_iter();
    let (state, reasons) = match chips.find(|chip| view.is_some() && chip.id == identity.slot) {
        Some(chip) => (table::state(&chip).to_lowercase(), chip.reasons),
        // The agent has just started, and the driver has not listed the chip yet.
        None if record.as_ref().is_some_and(|it| it.present) => ("unknown".to_owned(), Vec::new()),
        None => ("left".to_owned(), Vec::new()),
    };
    let entries = record.as_ref().map(|record| record.entries.as_slice());
    Ok(ChipReport {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        time: rfc3339(reader.clock.now()),
        node,
        chip: identity,
        state,
        reasons,
        ecc: memory::ecc(view, reader, entries.unwrap_or_default()),
        history: entries.map(past::summarise),
        notes,
    })
}

fn find<'a>(snapshot: &'a Snapshot, name: &str) -> Option<&'a ChipView> {
    snapshot.chips.iter().find(|chip| {
        let die_id = chip.device.identity.uuid.as_deref();
        is_called(&chip.device, name, snapshot.primary)
            || die_id.is_some_and(|die_id| die_id.eq_ignore_ascii_case(name))
    })
}

/// A chip that is lost or has left cannot be asked, so the history fills in what it knew.
fn identity(view: Option<&ChipView>, record: Option<&ChipHistory>, node: &Snapshot) -> Identity {
    let known = record.map(|record| record.chip.clone()).unwrap_or_default();
    let non_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let recorded = Identity {
        model: non_empty(&known.model),
        slot: known.slot,
        serial_number: known.serial_number,
        die_id: known.die_id,
        driver_version: known.driver_version,
        firmware_version: known.firmware_version,
        ..Identity::default()
    };
    let Some(device) = view.map(|view| &view.device) else { return recorded };
    let present = device.identity.clone();
    Identity {
        slot: device.id.to_string(),
        model: non_empty(&present.name).or(recorded.model),
        board: present.product.or(present.board),
        serial_number: present.serial_number.or(recorded.serial_number),
        die_id: present.uuid.or(recorded.die_id),
        physical_id: Some(device.physical.0),
        card_id: device.card.map(|position| position.card.0),
        pci_address: present.pci_address,
        driver_version: node.driver(device.backend).version.or(recorded.driver_version),
        firmware_version: present.firmware_version.or(recorded.firmware_version),
    }
}
