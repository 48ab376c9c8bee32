//! Builds the tree from the YAML parser's events. Through serde, `80E01801` and `1.10` would
//! arrive as numbers wherever a reader accepts both a single value and a list.

use std::collections::{BTreeMap, BTreeSet};

use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError, StrInput};

use crate::mistake::Mistake;
use crate::tree::{Content, Entry, MAX_DEPTH, Node, TOO_DEEP};

/// Aliases of aliases can make a small file stand for gigabytes.
const MAX_COPIED_BYTES: usize = 4 << 20;
const MERGE_KEY: &str = "<<";
/// The parser's anchor id for a node that has no anchor.
const NO_ANCHOR: usize = 0;

pub fn parse(text: &str) -> Result<Node, Mistake> {
    let mut builder = Builder {
        text,
        parser: Parser::new_from_str(text),
        anchors: BTreeMap::new(),
        copied_bytes: 0,
    };
    let mut root = Node { line: 1, content: Content::Null };
    loop {
        match builder.next_event()? {
            (Event::StreamEnd, _) => return Ok(root),
            (Event::DocumentStart(..), line) => match builder.next_node(0)? {
                None | Some(Node { content: Content::Null, .. }) => {}
                Some(node) if matches!(root.content, Content::Null) => root = node,
                Some(_) => {
                    let why = "a second document begins here; remove the `---`";
                    return Err(Mistake::syntax(line, why));
                }
            },
            _ => {}
        }
    }
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Node>,
    copied_bytes: usize,
}

impl<'a> Builder<'a> {
    /// The next event that is not a comment, and its line.
    fn next_event(&mut self) -> Result<(Event<'a>, usize), Mistake> {
        loop {
            match self.parser.next() {
                None => return Ok((Event::StreamEnd, 1)),
                Some(Ok((Event::Comment(..), _))) => {}
                Some(Ok((event, span))) => return Ok((event, span.start.line())),
                Some(Err(error)) => {
                    let line = error.marker().line();
                    let mistake = lookalike_near(self.text, line);
                    return Err(mistake.unwrap_or_else(|| Mistake::syntax(line, describe(&error))));
                }
            }
        }
    }

    /// `None` at the end of a list or map.
    fn next_node(&mut self, depth: usize) -> Result<Option<Node>, Mistake> {
        let (event, line) = self.next_event()?;
        if depth > MAX_DEPTH {
            return Err(Mistake::syntax(line, TOO_DEEP));
        }
        let (content, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _)
                if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") =>
            {
                (Content::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Content::Text(text.into_owned()), anchor),
            Event::SequenceStart(_, anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(_, anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                let Some(node) = self.anchors.get(&anchor).cloned() else {
                    return Err(Mistake::syntax(line, "this alias is inside the value it names"));
                };
                self.count_copy(&node, line)?;
                (node.content, NO_ANCHOR)
            }
            _ => return Ok(None),
        };
        let node = Node { line, content };
        if anchor != NO_ANCHOR {
            self.count_copy(&node, line)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn list(&mut self, depth: usize) -> Result<Content, Mistake> {
        let mut nodes = Vec::new();
        while let Some(node) = self.next_node(depth)? {
            nodes.push(node);
        }
        Ok(Content::List(nodes))
    }

    fn map(&mut self, depth: usize) -> Result<Content, Mistake> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        while let Some(Node { line, content }) = self.next_node(depth)? {
            let (Content::Text(key), Some(value)) = (content, self.next_node(depth)?) else {
                return Err(Mistake::syntax(line, "expected a name before the colon"));
            };
            if key == MERGE_KEY {
                merged.extend(entries_to_merge(value)?);
            } else {
                entries.push(Entry { key, line, value });
            }
        }
        if !merged.is_empty() {
            // A map's own keys win over merged ones, and earlier merged keys over later ones.
            let mut keys: BTreeSet<_> = entries.iter().map(|entry| entry.key.clone()).collect();
            entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        }
        Ok(Content::Map(entries))
    }

    fn count_copy(&mut self, node: &Node, line: usize) -> Result<(), Mistake> {
        self.copied_bytes += bytes_of(node);
        if self.copied_bytes > MAX_COPIED_BYTES {
            return Err(Mistake::syntax(line, "anchors and aliases make the file over 4 MiB"));
        }
        Ok(())
    }
}

fn entries_to_merge(node: Node) -> Result<Vec<Entry>, Mistake> {
    match node.content {
        Content::Null => Ok(Vec::new()),
        Content::Map(entries) => Ok(entries),
        Content::List(nodes) => {
            let maps: Result<Vec<_>, _> = nodes.into_iter().map(entries_to_merge).collect();
            Ok(maps?.concat())
        }
        _ => Err(Mistake::syntax(node.line, "`<<` takes a map, or a list of maps")),
    }
}

fn bytes_of(node: &Node) -> usize {
    let inside = match &node.content {
        Content::Null => 0,
        Content::Text(text) | Content::Unquoted(text) => text.len(),
        Content::List(nodes) => nodes.iter().map(bytes_of).sum(),
        Content::Map(entries) => {
            entries.iter().map(|entry| entry.key.len() + bytes_of(&entry.value)).sum()
        }
    };
    size_of::<Entry>() + inside
}

/// Finds a key that only seems to end in a colon and a space. The parser notices that on the same
/// line or the next.
fn lookalike_near(text: &str, line: usize) -> Option<Mistake> {
    const LOOKALIKES: [(&str, &str); 3] = [
        ("\u{ff1a}", "a full-width colon is in place of a plain one"),
        (":\u{a0}", "a no-break space follows the colon; type a plain space"),
        (":\u{3000}", "a full-width space follows the colon; type a plain space"),
    ];
    (1..).zip(text.lines()).skip(line.saturating_sub(2)).take(2).find_map(|(number, line)| {
        let before_comment = line.split('#').next()?;
        let (_, why) = LOOKALIKES.iter().find(|(typed, _)| before_comment.contains(typed))?;
        Some(Mistake::syntax(number, why))
    })
}

fn describe(error: &ScanError) -> &'static str {
    use ErrorKind::*;
    match error.kind() {
        TabNotAllowed
        | TabInBlockIndentation
        | TabAtBlockScalarStart
        | TabInIndentation
        | TabInPlainScalar => "YAML allows no tab here; indent with spaces",
        UnknownAnchor => "this alias names no anchor; a value that begins with * needs quotes",
        RecursionLimitExceeded => TOO_DEEP,
        UnclosedQuotedScalar | InvalidQuotedScalarIndent | DocumentIndicatorInQuotedScalar => {
            "a closing quote is missing, here or above"
        }
        InvalidTrailingSingleQuotedScalar | InvalidTrailingDoubleQuotedScalar => {
            "there is more text after the closing quote"
        }
        UnknownQuotedScalarEscape | InvalidQuotedScalarHexEscape | InvalidUnicodeEscape => {
            "a backslash is followed by something invalid; use single quotes"
        }
        UnexpectedEofFlowSequence
        | UnexpectedEofFlowMapping
        | UnexpectedEofImplicitFlowMapping
        | UnclosedFlowCollection { .. }
        | MismatchedFlowCollectionEnd { .. }
        | MisplacedFlowCollectionEnd
        | InvalidFlowScalarIndent => "the brackets or braces do not match, here or above",
        ExpectedFlowMappingSeparator | ExpectedFlowSequenceSeparator => {
            "a comma, or a closing bracket or brace, is missing"
        }
        SimpleKeyExpected | InvalidSimpleKey => {
            "expected `key: value` here or just above, with a space after the colon"
        }
        MappingValueNotAllowed | MappingKeyNotAllowed | InvalidColonPlacement => {
            "a key cannot begin here; check the indentation, and that the key above has a colon \
             and a space"
        }
        InvalidIndentation
        | ExpectedBlockMappingKey
        | ExpectedBlockSequenceEntry
        | BlockSequenceEntryNotAllowed
        | ExpectedDocumentStart => {
            "this does not fit the lines above; check the indentation, and put quotes around a \
             value that begins with a bracket"
        }
        UnexpectedCharacter { .. } => {
            "a character is not allowed here; try quotes around the value"
        }
        _ => "this is not valid YAML",
    }
}
