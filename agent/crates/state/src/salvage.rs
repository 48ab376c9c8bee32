//! Reads a state that has values which this build does not know, at the cost of those values alone.
//!
//! Nearly every field has a default, so a value can be tried by itself, in a file that has nothing
//! else but the path to it. One that fails is rebuilt from those of its parts that pass. Each byte
//! is thus parsed a fixed number of times for each level above it, and the format has a fixed
//! number of levels: the time is linear in the size of the file.

use npu_agent_model::excerpt;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::file::{Clocks, StateFile};
use crate::stand_ins::{StandIns, keep_separations_of_unreadable_codes};

/// No structure without defaults has more fields. Each is left out in turn.
const MAX_FIELDS: usize = 16;
/// A key is copied into every trial of a value below it, so a longer one is not looked into.
const MAX_KEY_BYTES: usize = 1024;

pub struct Salvaged {
    pub file: StateFile,
    /// The place of each value that was dropped or replaced, such as
    /// `record.cordon.note of Ascend910-2`.
    pub dropped: Vec<String>,
}

/// `None` if the JSON is not a state at all.
pub(crate) fn salvage(mut json: Value, now: &Clocks) -> Option<Salvaged> {
    json.get("memory")?.as_object()?;
    let stand_ins = StandIns::new(&json, now);
    keep_separations_of_unreadable_codes(&mut json, &stand_ins);
    let mut search = Search { whole: &json, stand_ins, path: Vec::new(), dropped: Vec::new() };
    let rebuilt = search.rebuild(&json)?;
    let mut file = StateFile::deserialize(&rebuilt).ok()?;
    // A chip with an address gets its id back from the driver. One with neither cannot be told from
    // the others, and its record would replace that of chip 0.
    file.state
        .chips
        .retain(|chip| !chip.device.id.0.is_empty() || chip.device.identity.pci_address.is_some());
    Some(Salvaged { file, dropped: search.dropped })
}

/// One step from a container to a value in it.
struct Step {
    /// The key, or the index as text.
    name: String,
    /// The least that is valid in the container's place.
    base: Value,
}

struct Search<'a> {
    whole: &'a Value,
    stand_ins: StandIns,
    /// From the top of the file to the value that is being looked at.
    path: Vec<Step>,
    dropped: Vec<String>,
}

impl Search<'_> {
    fn names(&self) -> Vec<&str> {
        self.path.iter().map(|step| step.name.as_str()).collect()
    }

    /// Whether `value` parses in the present place.
    fn accepts(&self, value: &Value) -> bool {
        let mut file = value.clone();
        for Step { name, base } in self.path.iter().rev() {
            let mut container = base.clone();
            insert(&mut container, base, name, file);
            file = container;
        }
        StateFile::deserialize(&file).is_ok()
    }

    /// As much of `value` as parses in the present place.
    fn keep(&mut self, value: &Value) -> Option<Value> {
        if self.accepts(value) {
            return Some(value.clone());
        }
        let named_before = self.dropped.len();
        let has_long_key = self.path.last().is_some_and(|step| step.name.len() > MAX_KEY_BYTES);
        let rebuilt = if has_long_key { None } else { self.rebuild(value) };
        if self.dropped.len() == named_before {
            self.name_dropped(None);
        }
        rebuilt
    }

    fn rebuild(&mut self, value: &Value) -> Option<Value> {
        let empty = match value {
            Value::Object(_) => Some(Value::Object(Map::new())),
            Value::Array(_) => Some(Value::Array(Vec::new())),
            _ => None,
        };
        let base = self.stand_ins.at(&self.names()).or(empty);
        let Some(base) = base.filter(|base| self.accepts(base)) else {
            return self.without_one_field(value);
        };
        let parts: Vec<(String, &Value)> = match (value, &base) {
            (Value::Object(fields), Value::Object(_)) => {
                fields.iter().map(|(key, field)| (key.clone(), field)).collect()
            }
            (Value::Array(items), Value::Array(_)) => {
                items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
            }
            _ => Vec::new(),
        };
        let mut rebuilt = base.clone();
        for (name, part) in parts {
            self.path.push(Step { name: name.clone(), base: base.clone() });
            if let Some(kept) = self.keep(part) {
                insert(&mut rebuilt, &base, &name, kept);
            }
            self.path.pop();
        }
        // Parts that pass one by one can fail together, as where a list stands for a structure.
        Some(if self.accepts(&rebuilt) { rebuilt } else { base })
    }

    /// For a structure that has required fields. It survives if the bad field is an optional one.
    fn without_one_field(&mut self, value: &Value) -> Option<Value> {
        let fields = value.as_object().filter(|fields| fields.len() <= MAX_FIELDS)?;
        for key in fields.keys() {
            let mut others = fields.clone();
            others.remove(key);
            let others = Value::Object(others);
            if self.accepts(&others) {
                self.name_dropped(Some(key));
                return Some(others);
            }
        }
        None
    }

    /// Records the present place, or one field of it.
    fn name_dropped(&mut self, field: Option<&str>) {
        let mut names = self.names();
        names.extend(field);
        let chip_id = |index: &str| {
            self.whole["memory"]["chips"][index.parse::<usize>().ok()?]["device"]["id"].as_str()
        };
        let printable = |text: &str| excerpt(text).escape_debug().to_string();
        let dotted =
            |names: &[&str]| Vec::from_iter(names.iter().map(|name| printable(name))).join(".");
        let place = if let ["memory", "chips", index, within @ ..] = names.as_slice()
            && let Some(id) = chip_id(index)
        {
            format!("{} of {}", dotted(within), printable(id))
        } else {
            dotted(&names)
        };
        self.dropped.push(place);
    }
}

/// Puts `value` into a container that began as `base`. A list whose base has items is a tuple, in
/// which each item has its place.
fn insert(container: &mut Value, base: &Value, name: &str, value: Value) {
    match container {
        Value::Object(fields) => {
            fields.insert(name.to_owned(), value);
        }
        Value::Array(items) => match name.parse::<usize>() {
            Ok(index) if base.get(index).is_some() => items[index] = value,
            _ => items.push(value),
        },
        _ => {}
    }
}
