//! Reads a document as leniently as Go does, with errors that name the field and its range.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use npu_agent_model::{Value, excerpt};
use serde_json::Value as Json;

use crate::document_error::DocumentError;

/// An object's fields. Their names match in any letter case, and `null` counts as absent.
/// Reading a field removes it, so the fields that remain are the unknown ones.
pub struct Fields<'a> {
    /// Where the object is in its document. Empty for the document itself.
    path: String,
    /// Each field's name as written and its value, by its name in lower case.
    unread: BTreeMap<String, (&'a String, &'a Json)>,
}

/// A value as text, cut to a length that an error can quote.
fn text_of(json: &Json) -> String {
    match json.as_str() {
        Some(text) => excerpt(text.trim()),
        None => excerpt(&json.to_string()),
    }
}

fn parse<T: Value>(path: String, json: &Json) -> Result<T, DocumentError> {
    T::parse(&text_of(json)).map_err(|why| DocumentError::InvalidField { path, why })
}

impl<'a> Fields<'a> {
    pub fn of_document(json: &'a Json) -> Result<Self, DocumentError> {
        Self::new(String::new(), json)
    }

    fn new(path: String, json: &'a Json) -> Result<Self, DocumentError> {
        let shown_path = if path.is_empty() { "the document" } else { &path };
        let Some(object) = json.as_object() else {
            return Err(DocumentError::NotAnObject { path: shown_path.to_owned() });
        };
        let mut unread = BTreeMap::new();
        for (name, value) in object.iter().filter(|(_, value)| !value.is_null()) {
            if let Some((earlier, _)) = unread.insert(name.to_lowercase(), (name, value)) {
                return Err(DocumentError::RepeatedField {
                    path: shown_path.to_owned(),
                    first: excerpt(earlier),
                    second: excerpt(name),
                });
            }
        }
        Ok(Self { path, unread })
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    fn take(&mut self, name: &str) -> Option<&'a Json> {
        self.unread.remove(&name.to_lowercase()).map(|(_, value)| value)
    }

    /// An error about one of these fields.
    pub fn invalid(&self, name: &str, why: &str) -> DocumentError {
        DocumentError::InvalidField { path: self.path_of(name), why: why.to_owned() }
    }

    pub fn value<T: Value>(&mut self, name: &str) -> Result<Option<T>, DocumentError> {
        self.take(name).map(|json| parse(self.path_of(name), json)).transpose()
    }

    /// `default` stands in for an absent field. A default outside `range` makes the field required.
    pub fn number(
        &mut self,
        name: &str,
        range: RangeInclusive<u64>,
        default: u64,
    ) -> Result<u64, DocumentError> {
        let (number, found) = match self.take(name).map(text_of) {
            Some(text) => (text.parse().ok(), format!("{text:?}")),
            None => (Some(default), "nothing".to_owned()),
        };
        if let Some(number) = number
            && range.contains(&number)
        {
            return Ok(number);
        }
        let (low, high) = range.into_inner();
        let why = format!("expected a whole number from {low} to {high}, and found {found}");
        Err(self.invalid(name, &why))
    }

    /// An absent object reads as an empty one.
    pub fn object(&mut self, name: &str) -> Result<Self, DocumentError> {
        let path = self.path_of(name);
        match self.take(name) {
            Some(json) => Self::new(path, json),
            None => Ok(Self { path, unread: BTreeMap::new() }),
        }
    }

    /// `read` is given each item's path and value.
    fn list<T>(
        &mut self,
        name: &str,
        read: impl Fn(String, &'a Json) -> Result<T, DocumentError>,
    ) -> Result<Option<Vec<T>>, DocumentError> {
        let Some(json) = self.take(name) else { return Ok(None) };
        let items = json.as_array().ok_or_else(|| self.invalid(name, "expected a list"))?;
        let path = self.path_of(name);
        let mut values = Vec::new();
        for (index, item) in items.iter().enumerate() {
            values.push(read(format!("{path}[{index}]"), item)?);
        }
        Ok(Some(values))
    }

    pub fn objects(&mut self, name: &str) -> Result<Option<Vec<Self>>, DocumentError> {
        self.list(name, Self::new)
    }

    /// Each item must be a string: without quotes, a code such as 80E01801 would be read as a number.
    pub fn strings<T: Value>(&mut self, name: &str) -> Result<Option<Vec<T>>, DocumentError> {
        self.list(name, |path, json| match json {
            Json::String(_) => parse(path, json),
            _ => Err(DocumentError::InvalidField { path, why: "expected text in quotes".into() }),
        })
    }

    /// The paths of the fields that have not been read.
    pub fn unknown(&self) -> impl Iterator<Item = String> {
        self.unread.values().map(|(name, _)| self.path_of(&excerpt(name)))
    }
}
