//! What takes the place of an unreadable value that must not simply be dropped. A chip stays out of
//! service rather than lose its cordon or separation over one bad field.

use npu_agent_model::NO_CODE;
use npu_hal::FaultCode;
use serde_json::{Value, json};

use crate::file::{Clocks, VERSION};
use crate::values::Level;

/// It keeps new work off the chip, and ends no job.
const UNKNOWN_LEVEL: Level = Level::PreSeparate;
/// Where a record has separations, by fault code.
const SEPARATIONS: [&str; 3] = ["/offences/separated", "/escalations/frequent", "/holds/adopted"];

pub(crate) struct StandIns {
    now: Clocks,
    /// When the file was written. A release time that counts from here is never too early.
    written: Value,
}

impl StandIns {
    pub fn new(file: &Value, now: &Clocks) -> Self {
        let at = file["moment"].as_i64().unwrap_or_default();
        let unix_ms = file["written"]["unix_ms"].as_u64().unwrap_or(now.unix_ms);
        Self { now: now.clone(), written: json!({"at": at, "unix_ms": unix_ms}) }
    }

    /// A valid value for the place with these keys. The readable parts of the real one replace its own.
    pub fn at(&self, path: &[&str]) -> Option<Value> {
        match path {
            [] => Some(json!({"version": VERSION, "written": self.now, "memory": {}})),
            ["written"] => Some(json!(self.now)),
            ["memory", "chips" | "absent", _, "record", within @ ..] => self.in_record(within),
            _ => None,
        }
    }

    fn in_record(&self, path: &[&str]) -> Option<Value> {
        let since = &self.written;
        Some(match path {
            ["cordon"] | ["escalations", "frequent" | "lasting", _] => json!({"since": since}),
            ["offences", "separated", _] => json!({"since": since, "last_reached": since["at"]}),
            ["offences" | "escalations", _, _, "rule"] => {
                json!({"window_seconds": 0, "times": 1, "level": UNKNOWN_LEVEL})
            }
            ["holds", "adopted", _] => self.adopted(),
            ["holds", "awaiting"] => json!([null, null]),
            ["holds", "cordon"] | ["holds", "awaiting", _] => since.clone(),
            _ => return None,
        })
    }

    fn adopted(&self) -> Value {
        json!([UNKNOWN_LEVEL, self.written])
    }
}

/// A separation whose code cannot be read has no place in its map. The chip gets a separation
/// without a code instead, which only an operator lifts.
pub(crate) fn keep_separations_of_unreadable_codes(file: &mut Value, stand_ins: &StandIns) {
    for list in ["/memory/chips", "/memory/absent"] {
        let chips = file.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for record in chips.filter_map(|chip| chip.get_mut("record")) {
            let maps = SEPARATIONS.iter().filter_map(|map| record.pointer(map)?.as_object());
            if maps.flatten().any(|(code, _)| code.parse::<FaultCode>().is_err()) {
                let adopted = object_in(object_in(record, "holds"), "adopted");
                adopted[NO_CODE.to_string()] = stand_ins.adopted();
            }
        }
    }
}

/// The field `key` of an object, which is made an object if it is anything else.
fn object_in<'a>(object: &'a mut Value, key: &str) -> &'a mut Value {
    let field = &mut object[key];
    if !field.is_object() {
        *field = json!({});
    }
    field
}
