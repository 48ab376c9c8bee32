//! Mutations that keep JSON well formed, and mostly of the right types.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::bytes::{Edit, edits, mutate};

/// One of the samples, with up to three edits of its values and now and then one of its text.
pub fn json(samples: Vec<Value>) -> impl Strategy<Value = String> {
    let of_text = prop_oneof![7 => Just(Vec::new()), 1 => edits(1..2)];
    (select(samples), edits(0..4), of_text).prop_map(|(mut json, edits, of_text)| {
        for edit in edits {
            change(&mut json, edit);
        }
        String::from_utf8_lossy(&mutate(json.to_string().into(), &of_text)).into_owned()
    })
}

/// The pointer to each value, by the name of the field that it is in.
fn places(json: &Value, name: &str, pointer: String, found: &mut BTreeMap<String, Vec<String>>) {
    for (key, value) in json.as_object().into_iter().flatten() {
        let escaped = key.replace('~', "~0").replace('/', "~1");
        places(value, key, format!("{pointer}/{escaped}"), found);
    }
    for (index, value) in json.as_array().into_iter().flatten().enumerate() {
        places(value, &format!("{name}[]"), format!("{pointer}/{index}"), found);
    }
    found.entry(name.to_owned()).or_default().push(pointer);
}

/// Each name is as likely as any other. Half of the edits change every field of that name, so that
/// sums overflow and keys collide.
pub(crate) fn change(json: &mut Value, edit: Edit) {
    let mut found = BTreeMap::new();
    places(json, "", String::new(), &mut found);
    // Most fields are text, and most of what can go wrong is arithmetic.
    let numeric = |all: &Vec<String>| json.pointer(&all[0]).is_some_and(Value::is_number);
    if edit.kind % 5 < 2 && found.values().any(numeric) {
        found.retain(|_, all| numeric(all));
    }
    let namesakes = edit.place.get(&Vec::from_iter(found.values())).as_slice();
    let one = edit.choice.get(namesakes);
    let namesake = json.pointer(&namesakes[usize::from(edit.kind) % namesakes.len()]).cloned();
    for pointer in namesakes.iter().filter(|pointer| edit.kind >= 128 || *pointer == one) {
        if let (Some(value), Some(namesake)) = (json.pointer_mut(pointer), &namesake) {
            *value = changed(value.take(), namesake, edit);
        }
    }
}

fn changed(value: Value, namesake: &Value, edit: Edit) -> Value {
    // The two that most often overflow a sum are listed twice, so that they are chosen more often.
    const NUMBERS: [i128; 12] = [
        0,
        1,
        -1,
        61,
        101,
        i32::MAX as i128,
        u32::MAX as i128,
        u32::MAX as i128,
        i64::MIN as i128,
        i64::MAX as i128,
        i64::MAX as i128,
        u64::MAX as i128,
    ];
    let Edit { kind, choice, .. } = edit;
    let text = |text: &str| String::from_utf8_lossy(&mutate(text.into(), &[edit])).into_owned();
    // 11 shares no factor with the other numbers that `kind` is divided by.
    match (kind % 11, value) {
        (0, _) => namesake.clone(),
        (1, _) => choice.get(&[json!(null), json!([]), json!({}), json!(""), json!(1e300)]).clone(),
        (2, value) if kind % 3 == 0 => {
            (0..*choice.get(&[1, 100, 125, 130])).fold(value, |inner, _| Value::Array(vec![inner]))
        }
        (_, Value::Bool(on)) => json!(!on),
        (_, Value::Null | Value::Number(_)) => json!(choice.get(&NUMBERS)),
        (_, Value::String(old)) => json!(text(&old)),
        (way, Value::Array(mut items)) => {
            match way {
                _ if items.is_empty() => items.push(namesake.clone()),
                ..5 => {
                    items.remove(choice.index(items.len()));
                }
                5 => items.reverse(),
                _ => items.extend(vec![choice.get(&items).clone(); usize::from(way - 5)]),
            }
            items.into()
        }
        (way, Value::Object(mut fields)) => {
            if let Some(key) = fields.keys().nth(choice.index(fields.len().max(1))).cloned() {
                let value = if way < 8 { fields.remove(&key) } else { fields.get(&key).cloned() };
                fields.extend(value.filter(|_| way > 5).map(|value| (text(&key), value)));
            }
            fields.into()
        }
    }
}
