//! A parsed file.

use crate::item::Item;
use crate::mistake::Mistake;
use crate::{json, yaml};

/// Far deeper than any of our formats.
pub(crate) const MAX_DEPTH: usize = 64;
pub(crate) const TOO_DEEP: &str = "lists and maps are nested too deeply";

#[derive(Clone, Debug)]
pub struct Document(Node);

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub line: usize,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Null,
    /// Every single value of YAML is text, so that a code such as `80E01801` stays as it was typed.
    Text(String),
    /// One of JSON's numbers, `true` or `false`.
    Unquoted(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    /// The key's line.
    pub line: usize,
    pub value: Node,
}

/// A ConfigMap keeps the byte-order mark of the file that it was made from.
fn without_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

impl Document {
    pub fn json(text: &str) -> Result<Self, Mistake> {
        json::parse(without_byte_order_mark(text)).map(Self)
    }

    pub fn yaml(text: &str) -> Result<Self, Mistake> {
        yaml::parse(without_byte_order_mark(text)).map(Self)
    }

    pub fn root(&self) -> Item<'_> {
        Item { path: String::new(), line: self.0.line, content: &self.0.content }
    }
}
