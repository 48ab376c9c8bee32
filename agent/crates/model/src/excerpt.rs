//! Shortens untrusted text for use in a message. `{:.64?}` would not: `Debug` ignores a precision.

const MAX_CHARACTERS: usize = 64;

/// The start of `text`, with an ellipsis if anything was cut.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The start and end of a parser's error, which may quote all its input and ends with the position.
pub fn abridged(message: &str) -> String {
    let starts = || message.char_indices().map(|(at, _)| at);
    match (starts().nth(2 * MAX_CHARACTERS), starts().nth_back(2 * MAX_CHARACTERS)) {
        (Some(from), Some(to)) if from < to => format!("{}…{}", &message[..from], &message[to..]),
        _ => message.to_owned(),
    }
}
