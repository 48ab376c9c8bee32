//! Keeps the end of what a test prints, which is where a verdict or an error stands.

use npu_agent_model::printable_lines;

const MAX_BYTES: usize = 4096;

#[derive(Default)]
pub struct OutputTail {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl OutputTail {
    pub fn add(&mut self, more: &[u8]) {
        self.bytes.extend(more);
        let excess = self.bytes.len().saturating_sub(MAX_BYTES);
        self.is_cut |= excess > 0;
        self.bytes.drain(..excess);
    }

    /// Printable, and no longer than the limit apart from the ellipsis that marks a cut.
    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes).replace("\r\n", "\n");
        let text = printable_lines(&text.replace(char::REPLACEMENT_CHARACTER, "?"));
        format!("{}{}", if self.is_cut { "…" } else { "" }, text.trim_end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_is_kept_and_it_is_printable() {
        let mut tail = OutputTail::default();
        tail.add(b"first\r\n\x1b[2Jsecond\n");
        assert_eq!(tail.text(), "first\n [2Jsecond");

        tail.add(&[0xff; 3 * MAX_BYTES]);
        tail.add(b"\nFAIL");
        assert_eq!(tail.text(), format!("…{}\nFAIL", "?".repeat(MAX_BYTES - 5)));
    }
}
