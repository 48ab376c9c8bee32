//! Reading the files that operators write.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 1 << 20;

/// The text, `None` if there is no such file, or why it cannot be read.
pub type Contents = Result<Option<String>, String>;

pub fn read(path: &Path) -> Contents {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.to_string()),
        Ok(count) if count as u64 > MAX_BYTES => Err("the file is over 1 MiB".to_owned()),
        Ok(_) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
    }
}
