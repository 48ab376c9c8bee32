//! Reading the files that operators write.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::blocking::BlockingError;

const MAX_BYTES: u64 = 1 << 20;
/// A read that takes longer is taken to be stuck, as on a dead mount.
pub(crate) const READ_LIMIT: Duration = Duration::from_secs(3);

/// The text, `None` if there is no such file, or why it cannot be read.
pub type Contents = Result<Option<String>, String>;

/// This can block for ever, so it must not be called on the runtime's thread.
pub fn read(path: &Path) -> Contents {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.to_string()),
        Ok(count) if count as u64 > MAX_BYTES => Err("the file is over 1 MiB".to_owned()),
        Ok(_) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
    }
}

/// For commands, and for the agent before its runtime starts.
pub fn read_or_give_up(path: &Path) -> Contents {
    let path = path.to_owned();
    within_limit(move || read(&path)).unwrap_or_else(|| Err(no_answer()))
}

/// `None` if `read` is stuck. Its thread is then left behind.
pub(crate) fn within_limit(read: impl FnOnce() -> Contents + Send + 'static) -> Option<Contents> {
    let (sender, receiver) = mpsc::channel();
    match thread::Builder::new().spawn(move || sender.send(read())) {
        Ok(_) => receiver.recv_timeout(READ_LIMIT).ok(),
        Err(error) => Some(Err(error.to_string())),
    }
}

pub(crate) fn no_answer() -> String {
    BlockingError::TimedOut(READ_LIMIT).to_string()
}
