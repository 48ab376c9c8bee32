//! The names of Kubernetes objects, as users type them.

use anyhow::{Result, ensure};

const MAX_LENGTH: usize = 253;

/// Accepts `NAME`, and `KIND/NAME` as kubectl prints it. The name goes into paths and selectors, so
/// it may have only the characters that Kubernetes allows.
pub fn object_name<'a>(kind: &str, typed: &'a str) -> Result<&'a str> {
    let name = match typed.split_once('/') {
        Some((prefix, name)) if prefix.strip_suffix('s').unwrap_or(prefix) == kind => name,
        _ => typed,
    };
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    ensure!(
        name.len() <= MAX_LENGTH
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(is_allowed),
        "{typed:?} is not a {kind}'s name, which has only small letters, digits, `-` and `.`"
    );
    Ok(name)
}
