//! Parses JSON into a tree that has lines and repeated keys. `serde_json::Value` has neither.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use crate::mistake::Mistake;
use crate::tree::{Content, Entry, MAX_DEPTH, Node, TOO_DEEP};

pub fn parse(text: &str) -> Result<Node, Mistake> {
    if text.trim().is_empty() {
        return Ok(Node { line: 1, content: Content::Null });
    }
    let token_line = Cell::new(1);
    let reader = LineCounter { rest: text.as_bytes(), line: 1, token_line: &token_line };
    let mut parser = serde_json::Deserializer::from_reader(reader);
    let root = NodeSeed { token_line: &token_line, depth: 0 }.deserialize(&mut parser);
    root.and_then(|root| parser.end().map(|()| root))
        .map_err(|error| Mistake::syntax(token_line.get(), describe(&error)))
}

/// serde_json does not expose the kinds of its errors, so this goes by their text.
fn describe(error: &serde_json::Error) -> &'static str {
    const BY_START: [(&str, &str); 13] = [
        (TOO_DEEP, TOO_DEEP),
        ("EOF while parsing a string", "the file ends before a closing quote"),
        ("EOF", "the file ends before a closing bracket or brace"),
        ("expected `:`", "a colon is missing after the key"),
        ("expected `,` or `]`", "a comma or a closing ] is missing before this"),
        ("expected `,` or `}`", "a comma or a closing } is missing before this"),
        ("trailing comma", "JSON allows no comma before a closing bracket or brace"),
        ("trailing characters", "there is more text after the end of the document"),
        ("key must be", "expected a key in double quotes; JSON has no comments"),
        ("expected", "expected a value, such as text in double quotes; JSON has no comments"),
        ("control character", "a closing quote is missing, or the text holds a tab"),
        ("invalid number", "this is not a valid number; a code needs double quotes"),
        ("number out of range", "this is not a valid number; a code needs double quotes"),
    ];
    let text = error.to_string();
    match BY_START.iter().find(|(start, _)| text.starts_with(start)) {
        Some((_, message)) => message,
        None if text.contains("escape") => "a backslash is followed by something invalid",
        None => "this is not valid JSON",
    }
}

/// Hands the parser one byte at a time, to know the line of what it has just parsed.
struct LineCounter<'a> {
    rest: &'a [u8],
    line: usize,
    /// The line of the last byte that was not white space. The parser reads one byte past a number.
    token_line: &'a Cell<usize>,
}

impl Read for LineCounter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), Some((&byte, rest))) = (buffer.first_mut(), self.rest.split_first())
        else {
            return Ok(0);
        };
        *slot = byte;
        self.rest = rest;
        if byte == b'\n' {
            self.line += 1;
        } else if !byte.is_ascii_whitespace() {
            self.token_line.set(self.line);
        }
        Ok(1)
    }
}

#[derive(Clone, Copy)]
struct NodeSeed<'a> {
    token_line: &'a Cell<usize>,
    depth: usize,
}

impl NodeSeed<'_> {
    fn node<E>(self, content: Content) -> Result<Node, E> {
        Ok(Node { line: self.token_line.get(), content })
    }

    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(TOO_DEEP));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for NodeSeed<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<Node, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NodeSeed<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.node(Content::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.node(Content::Unquoted(value.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node, E> {
        self.node(Content::Unquoted(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node, E> {
        self.node(Content::Unquoted(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        self.node(Content::Unquoted(number.to_string()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        self.node(Content::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let (line, inner) = (self.token_line.get(), self.deeper()?);
        let mut nodes = Vec::new();
        while let Some(node) = list.next_element_seed(inner)? {
            nodes.push(node);
        }
        Ok(Node { line, content: Content::List(nodes) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let (line, inner) = (self.token_line.get(), self.deeper()?);
        let mut entries = Vec::new();
        while let Some(key) = map.next_key()? {
            let line = self.token_line.get();
            entries.push(Entry { key, line, value: map.next_value_seed(inner)? });
        }
        Ok(Node { line, content: Content::Map(entries) })
    }
}
