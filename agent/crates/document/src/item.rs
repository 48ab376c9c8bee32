//! A place in a document, and the ways to read its value.

use std::fmt::Display;
use std::ops::RangeInclusive;

use npu_agent_model::{Value, excerpt};

use crate::mistake::Mistake;
use crate::tree::Content;

/// A key that is missing, or has no value, gives an item that is absent.
#[derive(Clone, Debug)]
pub struct Item<'a> {
    pub(crate) path: String,
    pub(crate) line: usize,
    pub(crate) content: &'a Content,
}

impl<'a> Item<'a> {
    pub fn is_absent(&self) -> bool {
        matches!(self.content, Content::Null)
    }

    /// An error or a warning about this item.
    pub fn mistake(&self, why: impl Display) -> Mistake {
        Mistake::new(self.line, &self.path, why)
    }

    pub(crate) fn expected(&self, what: impl Display) -> Mistake {
        let found = match self.content {
            Content::Null => "nothing".to_owned(),
            Content::Text(text) | Content::Unquoted(text) => format!("{:?}", excerpt(text)),
            Content::List(_) => "a list".to_owned(),
            Content::Map(_) => "a map".to_owned(),
        };
        self.mistake(format_args!("expected {what}, and found {found}"))
    }

    /// A single value as it was typed, without the space around it.
    pub fn text(&self) -> Result<&'a str, Mistake> {
        match self.content {
            Content::Text(text) | Content::Unquoted(text) => Ok(text.trim()),
            _ => Err(self.expected("a single value")),
        }
    }

    /// Like [`Self::text`], for a code. JSON would read `80E01` without quotes as a number.
    pub fn quoted_text(&self) -> Result<&'a str, Mistake> {
        match self.content {
            Content::Text(text) => Ok(text.trim()),
            _ => Err(self.expected("text in quotes")),
        }
    }

    pub fn required<T: Value>(&self) -> Result<T, Mistake> {
        let parsed = match self.content {
            Content::List(_) | Content::Map(_) if T::PAIRS => T::parse(&self.pairs::<T>()?),
            _ => T::parse(self.text()?),
        };
        parsed.map_err(|why| self.mistake(why))
    }

    pub fn value<T: Value>(&self) -> Result<Option<T>, Mistake> {
        if self.is_absent() { Ok(None) } else { self.required().map(Some) }
    }

    /// Spells a map, or a list of pairs, as the flag would: `a=b,c=d`. Each pair is first checked
    /// alone, so that an error has its line.
    fn pairs<T: Value>(&self) -> Result<String, Mistake> {
        let mut pairs = Vec::new();
        if let Content::Map(_) = self.content {
            for (key, item) in self.distinct_entries()? {
                let value = if item.is_absent() { "" } else { item.text()? };
                if key.contains([',', '=']) || value.contains(',') {
                    return Err(item.mistake("give each pair a key of its own, with no comma"));
                }
                pairs.push((format!("{key}={value}"), item));
            }
        } else {
            for item in self.list() {
                pairs.push((item.text()?.to_owned(), item));
            }
        }
        let mut all = String::new();
        for (pair, item) in pairs {
            T::parse(&pair).map_err(|why| item.mistake(why))?;
            all += &pair;
            all.push(',');
        }
        Ok(all)
    }

    /// `default` stands in for an absent item. A default outside `range` makes the item required.
    pub fn number(&self, range: RangeInclusive<u64>, default: u64) -> Result<u64, Mistake> {
        let number = match self.content {
            Content::Null => Some(default),
            _ => self.text().ok().and_then(|text| text.parse().ok()),
        };
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            self.expected(format_args!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    /// A single value or map stands for a list of one, and an absent item for an empty list.
    pub fn list(&self) -> Vec<Self> {
        match self.content {
            Content::Null => Vec::new(),
            Content::List(nodes) => {
                let items = nodes.iter().enumerate().map(|(index, node)| Self {
                    path: format!("{}[{index}]", self.path),
                    line: node.line,
                    content: &node.content,
                });
                items.collect()
            }
            _ => vec![self.clone()],
        }
    }

    /// Like [`Self::list`], for a key that must be there.
    pub fn required_list(&self) -> Result<Vec<Self>, Mistake> {
        if self.is_absent() { Err(self.expected("a list")) } else { Ok(self.list()) }
    }
}
