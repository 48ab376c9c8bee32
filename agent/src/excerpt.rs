//! Outside text, cut short for a message. A format's precision does not cut a quoted string.

const MAX_CHARACTERS: usize = 64;

/// What is cut ends in an ellipsis, so that it cannot pass for the whole.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A library's message, which may quote any amount of its input, and names the place at its end.
pub fn abridged(message: &str) -> String {
    let starts = || message.char_indices().map(|(at, _)| at);
    match (starts().nth(2 * MAX_CHARACTERS), starts().nth_back(2 * MAX_CHARACTERS)) {
        (Some(from), Some(to)) if from < to => format!("{}…{}", &message[..from], &message[to..]),
        _ => message.to_owned(),
    }
}
