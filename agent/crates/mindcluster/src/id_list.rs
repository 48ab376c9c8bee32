//! Comma-separated lists of ids, as MindCluster writes them in annotations and ConfigMaps.

use std::collections::BTreeSet;

/// Lists each id once. MindCluster sorts ids as text, so `-10` comes before `-2`.
pub fn join(ids: impl IntoIterator<Item = impl ToString>) -> String {
    let sorted: BTreeSet<_> = ids.into_iter().map(|id| id.to_string()).collect();
    Vec::from_iter(sorted).join(",")
}

/// The items of a comma-separated list, trimmed and without the empty ones.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
