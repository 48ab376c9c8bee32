//! Puts the host's UMDK libraries on the probe's library path.
//!
//! They share `/usr/lib64` with the host's libc, on which neither the probe nor the programs in its
//! image can run. So the path gets a directory of links to those libraries alone.

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use npu_hal::Host;
use npu_hal::ascend::host_files::umdk_libraries;

/// Brings the links up to date and returns their directory. `None` on a host without UMDK, and
/// where the agent runs on the host itself, whose loader finds the libraries.
pub fn refresh(host_root: &Path) -> Result<Option<PathBuf>> {
    let host_root = path::absolute(host_root)?;
    let host = Host::new(&host_root);
    let libraries = if host_root == Path::new("/") { Vec::new() } else { umdk_libraries(&host) };
    if libraries.is_empty() {
        return Ok(None);
    }
    let mut hasher = DefaultHasher::new();
    host_root.hash(&mut hasher);
    let directory = std::env::temp_dir().join(format!("npu-agent-umdk-{:x}", hasher.finish()));
    let create_links = || -> Result<()> {
        create_private(&directory)?;
        for library in &libraries {
            if let Some((name, target)) = library.file_name().zip(host.locate(library)) {
                link(&target, &directory.join(name))?;
            }
        }
        Ok(())
    };
    create_links()
        .with_context(|| format!("cannot link UMDK's libraries into {}", directory.display()))?;
    Ok(Some(directory))
}

/// The probe loads code from here, so a directory that another user prepared is refused.
fn create_private(directory: &Path) -> Result<()> {
    ignore_already_exists(DirBuilder::new().mode(0o700).create(directory))?;
    let found = directory.symlink_metadata()?;
    let own_user = fs::metadata("/proc/self")?.uid();
    ensure!(
        found.is_dir() && found.uid() == own_user && found.mode() & 0o022 == 0,
        "other users can change it"
    );
    Ok(())
}

/// A correct link is left in place, since a running probe's tools load libraries through it.
fn link(target: &Path, path: &Path) -> io::Result<()> {
    if fs::read_link(path).is_ok_and(|old| old != target) {
        fs::remove_file(path)?;
    }
    ignore_already_exists(symlink(target, path))
}

fn ignore_already_exists(created: io::Result<()>) -> io::Result<()> {
    match created {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_directory_that_others_can_change_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        let directory = scratch.path().join("links");
        let alias = scratch.path().join("alias");
        create_private(&directory).unwrap();
        create_private(&directory).unwrap();
        symlink(&directory, &alias).unwrap();
        assert!(create_private(&alias).is_err());
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(create_private(&directory).is_err());
    }
}
