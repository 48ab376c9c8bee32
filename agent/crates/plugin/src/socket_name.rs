//! The names of the sockets that the agent makes in kubelet's folders, such as
//! `Ascend910-0badcafe.sock`. The vendor's have no number.

const MAX_STEM_BYTES: usize = 32;

/// How the names of a resource's sockets begin. A socket's whole path has 107 bytes at most.
pub fn stem_for(resource: &str) -> &str {
    let name = resource.rsplit('/').next().unwrap_or_default();
    name.get(..MAX_STEM_BYTES).unwrap_or(name)
}

pub fn fresh(stem: &str) -> String {
    format!("{stem}-{:08x}.sock", fastrand::u32(..))
}

/// Absent unless [`fresh`] could have made the name.
pub fn stem_of(name: &str) -> Option<&str> {
    let (stem, number) = name.strip_suffix(".sock")?.rsplit_once('-')?;
    (number.len() == 8 && u32::from_str_radix(number, 16).is_ok()).then_some(stem)
}
