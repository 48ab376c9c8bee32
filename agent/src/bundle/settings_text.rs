//! The settings, as a bundle shows them.

use npu_agent_engine::policy::SECTION;

use super::secrets::REMOVED;

const MAX_SHOWN_KEY_BYTES: usize = 32;

pub fn render(listing: &[(String, String)]) -> String {
    listing.iter().map(|(name, value)| format!("{name}: {value}\n")).collect()
}

/// The settings file without its comments, and without the value of any key that is no setting.
/// No setting holds a secret, but those may, and so may a file that was named by mistake.
///
/// This goes by lines and keeps their numbers, since the file may not be valid YAML.
pub fn known_lines(file: &str, listing: &[(String, String)]) -> String {
    let mut text = String::new();
    let mut is_in_setting = false;
    for line in file.lines() {
        let line = without_comment(line);
        let is_continuation = line.is_empty() || line.starts_with([' ', '\t', '-']);
        let key = line.split_once(':').map(|(key, _)| key.trim_matches(['"', '\'', ' ']));
        if !is_continuation {
            is_in_setting = key
                .is_some_and(|key| key == SECTION || listing.iter().any(|(name, _)| name == key));
        }
        match key {
            _ if is_in_setting || line.is_empty() => text += line,
            Some(key) if !is_continuation && is_plain_name(key) => {
                text += &format!("{key}: {REMOVED}");
            }
            _ => text += &format!("# {REMOVED}"),
        }
        text.push('\n');
    }
    text
}

fn without_comment(line: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| at == 0 || line[..at].ends_with([' ', '\t']);
    let end = line.match_indices('#').find(starts_comment).map_or(line.len(), |(at, _)| at);
    line[..end].trim_end()
}

fn is_plain_name(key: &str) -> bool {
    key.len() <= MAX_SHOWN_KEY_BYTES
        && key.chars().all(|letter| letter.is_ascii_alphabetic() || "-_".contains(letter))
}
