//! Damages each value of a state in turn, and checks what is salvaged.

use npu_agent_state::Salvaged;
use serde_json::{Value, json};

use super::read;
use super::seeds::busy_state;

/// The pointer to every value below `pointer`.
fn pointers(value: &Value, pointer: &str) -> Vec<String> {
    let names: Vec<String> = match value {
        Value::Object(fields) => fields.keys().cloned().collect(),
        Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
        _ => Vec::new(),
    };
    let mut found = Vec::new();
    for step in names.iter().map(|name| format!("/{}", name.replace('/', "~1"))) {
        found.push(format!("{pointer}{step}"));
        found.extend(pointers(value.pointer(&step).unwrap(), &format!("{pointer}{step}")));
    }
    found
}

#[test]
fn no_single_bad_value_costs_a_cordon_a_separation_or_another_chips_record() {
    let mut state = busy_state();
    // Chip 2 has the cordon and the separation. Fewer chips make the test quicker.
    state["memory"]["chips"].as_array_mut().unwrap().drain(..2);
    let whole = read(state.to_string()).unwrap().file.state;
    let holds_them = |pointer: &str| {
        let chip = "/memory/chips/0";
        let places = [format!("{chip}/record/holds/adopted/"), format!("{chip}/device/id/")];
        places.iter().any(|place| place.starts_with(&format!("{pointer}/")))
    };
    for pointer in pointers(&state, "").into_iter().filter(|pointer| !holds_them(pointer)) {
        let mut changed = state.clone();
        *changed.pointer_mut(&pointer).unwrap() = json!(0.5);
        let Salvaged { file, dropped } = read(changed.to_string()).expect(&pointer);
        let record = &file.state.chips[0].record;
        assert!(record.cordon.is_some() && record.is_separated(), "{pointer}");
        // An alarm's record may be any JSON.
        let is_free = pointer.contains("/alarm/record");
        assert_eq!(dropped.len(), usize::from(!is_free), "{pointer}: {dropped:?}");
        if !pointer.starts_with("/memory/chips/1") {
            assert_eq!(file.state.chips[1], whole.chips[1], "{pointer}");
        }
    }
}
