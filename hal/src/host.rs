use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

/// Linux's own limit on the links that one look-up may follow.
const MAX_LINKS: usize = 40;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The host's file system, as seen from wherever it is mounted.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Where this process finds the host's `path`, if it exists.
    ///
    /// Absolute links are followed from the host's root, not ours. `openat2` could do that, but
    /// needs Linux 5.6, and many Ascend servers run 4.19.
    pub fn locate(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let mut found = PathBuf::new();
        let mut rest = path.as_ref().to_owned();
        let mut links = 0;
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return Some(self.root.join(found)) };
            let mut after = parts.as_path().to_owned();
            match part {
                Component::RootDir => found.clear(),
                Component::ParentDir => {
                    found.pop();
                }
                Component::Normal(name) => {
                    let here = self.root.join(&found).join(name);
                    if !here.symlink_metadata().ok()?.is_symlink() {
                        found.push(name);
                    } else if links == MAX_LINKS {
                        return None;
                    } else {
                        links += 1;
                        after = here.read_link().ok()?.join(after);
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = after;
        }
    }

    pub(crate) fn has(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path).is_some()
    }

    /// The host paths of a directory's entries, sorted.
    pub fn entries(&self, directory: impl AsRef<Path>) -> Vec<PathBuf> {
        let directory = directory.as_ref();
        let entries = self.locate(directory).and_then(|path| fs::read_dir(path).ok());
        let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut paths: Vec<_> = names.map(|name| directory.join(name)).collect();
        paths.sort();
        paths
    }

    /// `None` if the file cannot be read, or is over 16 MiB.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let (file, mut bytes) = (File::open(self.locate(path)?).ok()?, Vec::new());
        let count = file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).ok()?;
        (count as u64 <= MAX_FILE_BYTES).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// User and system time of one of the host's processes.
    pub(crate) fn cpu_milliseconds(&self, pid: u32) -> Option<u64> {
        const MILLISECONDS_PER_TICK: u64 = 10;
        let stat = self.read(format!("/proc/{pid}/stat"))?;
        // The process name comes before the other fields and can contain anything, even brackets.
        let mut times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).map(str::parse::<u64>);
        times.next()?.ok()?.checked_add(times.next()?.ok()?)?.checked_mul(MILLISECONDS_PER_TICK)
    }

    /// Every runtime and cgroup driver puts the container's id in its cgroup's path.
    pub(crate) fn container(&self, pid: u32) -> Option<String> {
        let cgroups = self.read(format!("/proc/{pid}/cgroup"))?;
        cgroups
            .split(|c: char| !c.is_ascii_hexdigit())
            .find(|word| word.len() == 64)
            .map(str::to_owned)
    }

    /// The NUMA node of a PCI device. `None` if the kernel reports -1.
    pub(crate) fn numa_node(&self, pci_address: &str) -> Option<u32> {
        self.read(format!("/sys/bus/pci/devices/{pci_address}/numa_node"))?.trim().parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_inside_the_hosts_root() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir(at("opt")).unwrap();
        fs::write(at("opt/tool"), "").unwrap();
        symlink("/opt", at("absolute")).unwrap();
        symlink("../../../opt/tool", at("opt/climbing")).unwrap();
        symlink("/proc", at("ours-only")).unwrap();
        symlink("loop", at("loop")).unwrap();

        let host = Host::new(root.path());
        assert_eq!(host.locate("/absolute/tool"), Some(at("opt/tool")));
        assert_eq!(host.locate("/opt/climbing"), Some(at("opt/tool")));
        assert_eq!(host.locate("/ours-only"), None);
        assert_eq!(host.locate("/loop"), None);
    }

    #[test]
    fn an_endless_file_is_not_read() {
        assert_eq!(Host::new("/").read("/dev/zero"), None);
    }
}
