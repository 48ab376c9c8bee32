//! Replaces a file so that a reader sees either all of the old contents or all of the new.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The directory must exist. The contents reach the disk before they replace the old ones.
///
/// The temporary file is named `<prefix>*.new`, so that one which a crash has left can be found.
/// No error contains that random name, so a repeated failure always has the same text.
pub fn replace(path: &Path, contents: &[u8], mode: u32, prefix: &str) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let temporary = tempfile::Builder::new().prefix(prefix).suffix(".new").tempfile_in(directory);
    let temporary = temporary.map_err(|error| error.kind())?;
    let mut file = temporary.as_file();
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(contents)?;
    file.sync_all()?;
    temporary.persist(path)?;
    Ok(())
}
