//! The names of the sockets that the agent creates in kubelet's directories, such as
//! `Ascend910-0badcafe.sock`. The sockets of the vendor's plugin have no such number.

/// A socket's whole path has 107 bytes at most.
const MAX_STEM_BYTES: usize = 32;

/// How the names of a resource's sockets begin.
pub fn stem_for(resource: &str) -> &str {
    let name = resource.rsplit('/').next().unwrap_or_default();
    name.get(..MAX_STEM_BYTES).unwrap_or(name)
}

/// A name with a new random number.
pub fn fresh(stem: &str) -> String {
    format!("{stem}-{:08x}.sock", fastrand::u32(..))
}

/// The stem of a name that [`fresh`] could have returned.
pub fn stem_of(name: &str) -> Option<&str> {
    let (stem, number) = name.strip_suffix(".sock")?.rsplit_once('-')?;
    (number.len() == 8 && u32::from_str_radix(number, 16).is_ok()).then_some(stem)
}
