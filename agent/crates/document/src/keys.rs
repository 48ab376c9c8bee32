//! Reads the keys of a map, and decides what becomes of unknown and repeated ones.

use std::collections::BTreeMap;

use npu_agent_model::{did_you_mean, excerpt};

use crate::item::Item;
use crate::mistake::{Mistake, Warnings};
use crate::tree::Content;

/// An error about an unknown key lists the known ones, unless there are more than this.
const MAX_LISTED_KEYS: usize = 10;

impl<'a> Item<'a> {
    fn child(&self, key: &str, line: usize, content: &'a Content) -> Self {
        let key = excerpt(key).escape_debug().to_string();
        let path = if self.path.is_empty() { key } else { format!("{}.{key}", self.path) };
        Self { path, line, content }
    }

    /// Every key with its item, repeated ones too. An absent item reads as an empty map.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, Mistake> {
        match self.content {
            Content::Null => Ok(Vec::new()),
            Content::Map(entries) => {
                let items = entries.iter().map(|entry| {
                    (entry.key.as_str(), self.child(&entry.key, entry.line, &entry.value.content))
                });
                Ok(items.collect())
            }
            _ => Err(self.expected("keys with values")),
        }
    }

    /// Like [`Self::entries`], and a repeated key is an error.
    pub fn distinct_entries(&self) -> Result<Vec<(&'a str, Self)>, Mistake> {
        let entries = self.entries()?;
        let mut lines = BTreeMap::new();
        for (key, item) in &entries {
            if let Some(earlier) = lines.insert(*key, item.line) {
                return Err(item.mistake(format_args!("duplicate of the key on line {earlier}")));
            }
        }
        Ok(entries)
    }

    /// The item of each of `names`, in one of our own formats. Any other key is an error.
    pub fn keys<const N: usize>(&self, names: [&str; N]) -> Result<[Self; N], Mistake> {
        let mut items = names.map(|name| self.child(name, self.line, &Content::Null));
        for (key, item) in self.distinct_entries()? {
            match names.iter().position(|name| *name == key) {
                Some(index) => items[index] = item,
                None => return Err(unknown_key(&item, key, &names)),
            }
        }
        Ok(items)
    }

    /// The item of each of `names`, in one of the vendor's formats. As in Go, a key matches in any
    /// letter case, and the last of two applies. A key that is misspelt or cut short is an error.
    /// Any other unknown key is a warning, since a later release of the vendor's may have added it.
    pub fn vendor_keys<const N: usize>(
        &self,
        names: [&str; N],
        warnings: &mut Warnings,
    ) -> Result<[Self; N], Mistake> {
        for (key, item) in self.entries()? {
            let is_known = names.iter().any(|name| name.eq_ignore_ascii_case(key));
            if !is_known && !warnings.ignores_unknown_keys && !did_you_mean(key, &names).is_empty()
            {
                return Err(unknown_key(&item, key, &names));
            }
        }
        self.lenient_keys(names, warnings)
    }

    /// Like [`Self::vendor_keys`], and a misspelt key is only a warning too.
    pub fn lenient_keys<const N: usize>(
        &self,
        names: [&str; N],
        warnings: &mut Warnings,
    ) -> Result<[Self; N], Mistake> {
        let mut items = names.map(|name| self.child(name, self.line, &Content::Null));
        let mut lines = [None; N];
        for (key, item) in self.entries()? {
            if let Some(index) = names.iter().position(|name| name.eq_ignore_ascii_case(key)) {
                if let Some(earlier) = lines[index].replace(item.line) {
                    let why = format!("duplicate of the key on line {earlier}, which is ignored");
                    warnings.add(item.mistake(why));
                }
                items[index] = item;
            } else if !warnings.ignores_unknown_keys {
                let hint = did_you_mean(key, &names);
                let warning = item.mistake(format_args!("unknown key, which is ignored{hint}"));
                warnings.add_unknown_key(item.path, warning);
            }
        }
        Ok(items)
    }
}

fn unknown_key(item: &Item, key: &str, names: &[&str]) -> Mistake {
    let hint = did_you_mean(key, names);
    if hint.is_empty() && names.len() <= MAX_LISTED_KEYS {
        item.mistake(format_args!("unknown key; the keys here are {}", names.join(", ")))
    } else {
        item.mistake(format_args!("unknown key{hint}"))
    }
}
