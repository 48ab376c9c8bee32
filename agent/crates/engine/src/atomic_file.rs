//! Replaces a file so that a reader sees either all of the old contents or all of the new.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// The directory must exist. The temporary file is hidden, and is removed if a step fails.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(())
}

/// As [`replace`], and the contents reach the disk before they replace the old ones.
///
/// The temporary file is named `<prefix>*.new`, so that one which a crash has left can be found.
/// No error contains that random name, so a repeated failure always has the same text.
pub fn replace_synced(path: &Path, contents: &[u8], mode: u32, prefix: &str) -> io::Result<()> {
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
