//! The log's last lines, for a bundle. In the vendor's pod there is no other copy within reach.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct LogTail(Arc<Mutex<VecDeque<u8>>>);

impl LogTail {
    /// `line` ends in a line feed. The oldest lines make room for it.
    pub(super) fn add(&self, line: &str) {
        if line.len() > MAX_BYTES {
            return;
        }
        let mut bytes = self.bytes();
        while bytes.len() + line.len() > MAX_BYTES {
            let oldest = bytes.iter().position(|byte| *byte == b'\n').unwrap_or_default();
            bytes.drain(..=oldest);
        }
        bytes.extend(line.as_bytes());
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes().make_contiguous()).into_owned()
    }

    fn bytes(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_whole_lines_are_kept() {
        let tail = LogTail::default();
        for number in 0..20_000 {
            tail.add(&format!("line {number}\n"));
        }
        let text = tail.text();
        assert!(text.starts_with("line 1") && text.ends_with("line 19999\n"));
        assert!((MAX_BYTES - 20..=MAX_BYTES).contains(&text.len()));
    }
}
