//! The library's error log. A status such as -8005 says little, and the cause is written only there.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use super::abi;
use super::first_line::first_line;

/// Other threads and programs also write to the log, so the wanted line may follow many of theirs.
const MAX_BYTES_READ: u64 = 64 << 10;

pub struct ErrorLog(PathBuf);

impl ErrorLog {
    pub fn locate() -> Self {
        Self(std::env::var_os(abi::ERROR_LOG_VARIABLE).unwrap_or(abi::ERROR_LOG.into()).into())
    }

    /// The offset at which the next logged line will begin.
    pub fn end(&self) -> u64 {
        self.0.metadata().map_or(0, |file| file.len())
    }

    /// The first line that this thread has logged from `offset` on. A failure is logged at each
    /// level on its way out, so the first line is the cause.
    pub fn cause_since(&self, offset: u64) -> Option<String> {
        let (mut file, mut bytes) = (File::open(&self.0).ok()?, Vec::new());
        let rotated = self.end() < offset;
        file.seek(SeekFrom::Start(if rotated { 0 } else { offset })).ok()?;
        file.take(MAX_BYTES_READ).read_to_end(&mut bytes).ok()?;
        let thread = format!("[{:04}", nix::unistd::gettid().as_raw());
        String::from_utf8_lossy(&bytes).lines().find_map(|line| {
            // [time][thread][user][address][file,function,line]:message
            let fields: Vec<_> = line.splitn(5, ']').collect();
            let [_, writer, _, _, message] = fields[..] else { return None };
            (writer == thread).then(|| first_line(message))?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_this_threads_first_new_line_also_after_a_rotation() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = ErrorLog(file.path().into());
        let own = nix::unistd::gettid().as_raw();
        let line = |thread: i32, message| {
            format!("[2026/01/02 03:04:05][{thread:04}][root][127.0.0.1][a.c,f,7]:{message}\r\n")
        };
        let earlier = line(own, "earlier").repeat(3);
        std::fs::write(&file, &earlier).unwrap();
        let offset = log.end();
        assert_eq!(log.cause_since(offset), None);

        let new = [line(own + 1, "other"), line(own, "cause [1]"), line(own, "effect")];
        std::fs::write(&file, earlier + &new.concat()).unwrap();
        assert_eq!(log.cause_since(offset).unwrap(), "[a.c,f,7]:cause [1]");
        std::fs::write(&file, &new[2]).unwrap();
        assert_eq!(log.cause_since(offset).unwrap(), "[a.c,f,7]:effect");
    }
}
