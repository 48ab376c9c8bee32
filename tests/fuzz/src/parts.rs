//! A target's input. It is one file, which holds several parts, such as the outputs of several
//! commands. By convention the last part holds the target's choices, one in each byte.

use serde_json::Value;

use crate::bytes::{Edit, mutate};
use crate::json;

const SEPARATOR: &[u8] = b"\n%%\n";

pub fn join(parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    Vec::from_iter(parts.iter().map(AsRef::as_ref)).join(SEPARATOR)
}

fn split(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(end) = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        parts.push(&input[..end]);
        input = &input[end + SEPARATOR.len()..];
    }
    parts.push(input);
    parts
}

/// The first `N` parts. Those that are missing are empty, so a plain file is a valid input.
pub(crate) fn first<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut parts = split(input).into_iter();
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

/// The option that byte `place` of `choices` picks. A missing byte picks the first.
pub fn choose<T: Copy>(choices: &[u8], place: usize, options: &[T]) -> T {
    options[usize::from(choices.get(place).copied().unwrap_or(0)) % options.len()]
}

pub fn lossy(part: &[u8]) -> String {
    String::from_utf8_lossy(part).into_owned()
}

/// Changes one part. If it is JSON, or lines of JSON, it stays well formed.
pub(crate) fn change(input: Vec<u8>, edit: Edit) -> Vec<u8> {
    let mut parts = Vec::from_iter(split(&input).into_iter().map(<[u8]>::to_vec));
    // A longer part is more likely to be chosen. The remainder is used so that the choice of the
    // part does not also fix the place within it.
    let mut offset = edit.place.index(u32::MAX as usize) % (input.len() + SEPARATOR.len());
    for part in &mut parts {
        if offset < part.len() + SEPARATOR.len() {
            *part = change_json(part, edit)
                .or_else(|| change_json_line(part, offset, edit))
                .unwrap_or_else(|| mutate(part.clone(), &[edit]));
            break;
        }
        offset -= part.len() + SEPARATOR.len();
    }
    join(&parts)
}

fn change_json(text: &[u8], edit: Edit) -> Option<Vec<u8>> {
    let mut value = serde_json::from_slice(text).ok().filter(Value::is_object)?;
    json::change(&mut value, edit);
    Some(value.to_string().into())
}

/// Changes the line that `offset` is in.
fn change_json_line(text: &[u8], offset: usize, edit: Edit) -> Option<Vec<u8>> {
    let (before, after) = text.split_at_checked(offset)?;
    let start = before.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
    let end = offset + after.iter().position(|byte| *byte == b'\n')?;
    Some([&text[..start], &change_json(&text[start..end], edit)?, &text[end..]].concat())
}
