//! Removes what looks like a secret from text.
//!
//! A bundle reads no file that is meant to hold one. But an error, a log line or an operator's note
//! can quote one, and these rules are for those. They would rather remove a word too many.

use std::ops::Range;

use npu_agent_model::printable_lines;
use serde_json::Value;

pub const REMOVED: &str = "[removed]";

/// A name that ends in one of these, in any case and with any punctuation, names a secret.
const SECRET_NAMES: [&str; 12] = [
    "token",
    "password",
    "passwd",
    "passphrase",
    "secret",
    "authorization",
    "signature",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "keydata",
];
/// In a line with the first words, all from the second on is removed.
const UNSAFE_ENDS: [(&str, &str); 3] = [
    // What the operator's own program printed.
    ("acceptance test over", "output"),
    // Errors about a kubeconfig's credential plugin quote its arguments, variables and output.
    ("auth exec", "auth exec"),
    ("exec auth", "exec auth"),
];
const KEY_BEGIN: &str = "-----BEGIN ";
const KEY_END: &str = "-----END ";
/// Shorter than a line of a PEM file, and longer than any name that mixes cases and digits.
const MIN_ENCODED_BYTES: usize = 48;

/// Also replaces control characters, apart from line feeds and tabs. ascend-fd's patterns count
/// the tabs in the tools' output.
pub fn clean_text(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    let mut is_in_key = false;
    for line in text.split_inclusive('\n') {
        let (line, ending) = line.strip_suffix('\n').map_or((line, ""), |line| (line, "\n"));
        let line = Vec::from_iter(line.split('\t').map(printable_lines)).join("\t");
        let is_key_body = is_in_key && line.trim().chars().all(is_base64);
        is_in_key = is_key_body || (line.contains(KEY_BEGIN) && !line.contains(KEY_END));
        clean += &if is_key_body { REMOVED.to_owned() } else { clean_line(&line) };
        clean += ending;
    }
    clean
}

pub fn clean_json(value: &mut Value) {
    match value {
        Value::String(text) => *text = clean_text(text).replace(['\n', '\t'], " "),
        Value::Array(values) => values.iter_mut().for_each(clean_json),
        Value::Object(map) => map.values_mut().for_each(clean_json),
        _ => {}
    }
}

fn clean_line(line: &str) -> String {
    let mut secrets = Vec::new();
    for (sign, start) in UNSAFE_ENDS {
        let start = line.contains(sign).then(|| line.find(start)).flatten();
        secrets.extend(start.map(|start| start..line.len()));
    }
    secrets.extend(line.match_indices(KEY_BEGIN).map(|(at, _)| pem_block(line, at)));
    secrets.extend(line.match_indices("://").flat_map(|(at, _)| url_secrets(line, at + 3)));
    secrets.extend(line.match_indices([':', '=', ' ']).filter_map(|(at, _)| named_value(line, at)));
    secrets.extend(encoded_words(line));
    secrets.retain(|range| !range.is_empty());
    secrets.sort_by_key(|range| range.start);

    let (mut clean, mut done) = (String::new(), 0);
    for Range { start, end } in secrets {
        if start >= done {
            clean += &line[done..start];
            clean += REMOVED;
        }
        done = done.max(end);
    }
    clean + &line[done..]
}

/// From `start` to the first character for which `ends` holds, or to the end of the line.
fn until(line: &str, start: usize, ends: impl Fn(char) -> bool) -> Range<usize> {
    start..line[start..].find(ends).map_or(line.len(), |length| start + length)
}

/// Quotes and backslashes are never removed with a word, so that a line of JSON stays valid.
fn ends_word(character: char) -> bool {
    character.is_whitespace() || "\"'\\".contains(character)
}

fn is_base64(character: char) -> bool {
    character.is_ascii_alphanumeric() || "+/=".contains(character)
}

fn pem_block(line: &str, start: usize) -> Range<usize> {
    match line[start..].find(KEY_END) {
        Some(length) => start..start + length,
        None => until(line, start, |character| character == '"'),
    }
}

/// The user and password, and the query, of the URL whose host or user begins at `start`.
fn url_secrets(line: &str, start: usize) -> [Range<usize>; 2] {
    let url = until(line, start, ends_word);
    let text = &line[url.clone()];
    let user = start..start + text.rfind('@').unwrap_or(0);
    [user, text.find('?').map_or(url.end, |at| start + at + 1)..url.end]
}

/// The value after the separator at `at`, as in `token: VALUE`, `"password"="A VALUE"`,
/// `--token VALUE` and `Bearer VALUE`.
fn named_value(line: &str, at: usize) -> Option<Range<usize>> {
    let is_in_name =
        |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let before = line[..at].trim_end_matches(['"', '\'', '\\']);
    let name = &before[before.trim_end_matches(is_in_name).len()..];
    if name.is_empty() {
        return None;
    }
    let names_secret = || {
        let letters = name.replace(['-', '_', '.'], "").to_ascii_lowercase();
        SECRET_NAMES.iter().any(|ending| letters.ends_with(ending))
    };
    let after = line[at + 1..].trim_start();
    let is_secret = if line[at..].starts_with(' ') && !after.starts_with([':', '=']) {
        name.eq_ignore_ascii_case("bearer") || (name.starts_with("--") && names_secret())
    } else {
        names_secret()
    };
    if !is_secret {
        return None;
    }
    let value = after.trim_start_matches([':', '=', ' ', '\\']);
    let value = ["Bearer ", "Basic "].iter().find_map(|it| value.strip_prefix(it)).unwrap_or(value);
    let start = line.len() - value.len();
    match value.strip_prefix(['"', '\'']) {
        // The quote is the end of a JSON string.
        Some(rest) if rest.starts_with([',', '}', ']']) => None,
        Some(_) => Some(until(line, start + 1, |character| "\"'\\".contains(character))),
        None => Some(until(line, start, ends_word)),
    }
}

/// JSON web tokens, and long runs of base64 such as the keys in a kubeconfig.
fn encoded_words(line: &str) -> impl Iterator<Item = Range<usize>> {
    let tokens = line.match_indices("eyJ").map(|(at, _)| until(line, at, ends_word));
    let mut start = 0;
    let runs = line.split_inclusive(|character| !is_base64(character)).filter_map(move |piece| {
        let word = piece.trim_end_matches(|character| !is_base64(character));
        let range = start..start + word.len();
        start += piece.len();
        is_encoded(word).then_some(range)
    });
    tokens.filter(|range| range.len() >= MIN_ENCODED_BYTES / 2).chain(runs)
}

/// A hexadecimal id has only one case, and a path has more slashes.
fn is_encoded(word: &str) -> bool {
    let count = |is: fn(&u8) -> bool| word.bytes().filter(is).count();
    word.len() >= MIN_ENCODED_BYTES
        && count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase)) >= word.len() / 6
        && count(|byte| *byte == b'/') <= word.len() / 8
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_form_of_secret_is_removed_and_the_rest_of_its_line_stays() {
        let encoded = "TUlJRXZRSUJBREFOQmdrcWhraUc5dzBCQVFFRkFBU0NCS2N3Z2dTakFnRUFBb0lC";
        for (text, expected) in [
            ("to https://li:p@ss@api:6443/x?sig=1 failed", "to https://#@api:6443/x?# failed"),
            ("HF_TOKEN=abc next", "HF_TOKEN=# next"),
            ("  client-key-data: abc", "  client-key-data: #"),
            ("password = 'a b' next", "password = '#' next"),
            (r#"{"note":"\"api_key\": \"a b\""}"#, r##"{"note":"\"api_key\": \"#\""}"##),
            ("Authorization: Basic abc next", "Authorization: Basic # next"),
            ("sent Bearer abc next", "sent Bearer # next"),
            ("login --password abc next", "login --password # next"),
            ("got eyJhbGciOiJSUzI1NiJ9.e30.c2ln next", "got # next"),
            (&format!("é {encoded} é"), "é # é"),
            (
                "-----BEGIN KEY-----\nabc\nde==\n-----END KEY-----\nnext",
                "#\n#\n#\n-----END KEY-----\nnext",
            ),
            (
                "acceptance test over chip=1 output=\"a\"\nnext",
                "acceptance test over chip=1 #\nnext",
            ),
            ("error: auth exec command 'A=b login' failed", "error: #"),
        ] {
            assert_eq!(clean_text(text), expected.replace('#', REMOVED));
        }
    }

    #[test]
    fn evidence_stays_as_it_is() {
        for text in [
            "\tError Code                     : A4025021 8C03A000",
            "/usr/local/Ascend/driver/lib64/driver/machine/Ascend910B/lib64/libdcmi.so",
            "container 3f2a9c0d3f2a9c0d3f2a9c0d3f2a9c0d3f2a9c0d3f2a9c0d3f2a9c0d3f2a9c0d",
            "the token has expired at https://192.0.2.1:6443/api",
            "tls-key-file: /etc/npu-agent-tls/tls.key",
            r#"{"note":"ask for the password:","next":1}"#,
        ] {
            assert_eq!(clean_text(text), text);
        }
    }

    proptest! {
        #[test]
        fn any_text_keeps_its_lines_and_loses_its_control_characters(
            text in r#"(token|://|eyJ|-----BEGIN |-----END |Bearer|[ :=@?"'\\\n\t\x1bé风a])*"#,
        ) {
            let clean = clean_text(&text);
            prop_assert_eq!(clean.matches('\n').count(), text.matches('\n').count());
            prop_assert!(!clean.contains('\x1b'));
        }
    }
}
