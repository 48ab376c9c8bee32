//! Makes untrusted text safe to show.

/// Replaces each character that could steer a terminal, break a line or reorder the text around it
/// with a space.
pub fn printable(text: &str) -> String {
    // Nearly all text is plain ASCII, and a scrape passes thousands of labels through here.
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.to_owned();
    }
    text.replace(is_unprintable, " ")
}

/// Like [`printable`], and keeps the line feeds.
pub fn printable_lines(text: &str) -> String {
    text.replace(|character| character != '\n' && is_unprintable(character), " ")
}

fn is_unprintable(character: char) -> bool {
    let separates_lines = matches!(character, '\u{2028}' | '\u{2029}');
    let sets_direction = matches!(
        character,
        '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || separates_lines || sets_direction
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_overrides_become_spaces_and_other_scripts_stay() {
        let text = "a\x1b[2J\x7f\u{9b}\u{202e}\u{2066}\u{2028}\n\r风扇 é שלום";
        assert_eq!(printable(text), "a [2J       风扇 é שלום");
        assert_eq!(printable_lines(text), "a [2J     \n 风扇 é שלום");
    }
}
