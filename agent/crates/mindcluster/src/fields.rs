//! Reads a document as leniently as Go does, with errors that name the field and its range.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::Value as Json;

use npu_agent_model::Value;
use npu_agent_model::excerpt;

/// An object's fields. Their names match in any letter case, and `null` is as good as absent.
pub struct Fields<'a> {
    path: String,
    unread: BTreeMap<String, (&'a String, &'a Json)>,
}

fn scalar(json: &Json) -> String {
    json.as_str().map_or_else(|| excerpt(&json.to_string()), |text| excerpt(text.trim()))
}

fn parse<T: Value>(path: &str, json: &Json) -> Result<T, String> {
    T::parse(&scalar(json)).map_err(|why| format!("{path}: {why}"))
}

impl<'a> Fields<'a> {
    pub fn of_document(json: &'a Json) -> Result<Self, String> {
        Self::new(String::new(), json)
    }

    fn new(path: String, json: &'a Json) -> Result<Self, String> {
        let what = if path.is_empty() { "the document" } else { &path };
        let object =
            json.as_object().ok_or_else(|| format!("{what} must be an object of named fields"))?;
        let mut unread = BTreeMap::new();
        for (name, value) in object.iter().filter(|(_, value)| !value.is_null()) {
            if let Some((other, _)) = unread.insert(name.to_lowercase(), (name, value)) {
                return Err(format!(
                    "{what} has both {:?} and {:?}",
                    excerpt(other),
                    excerpt(name)
                ));
            }
        }
        Ok(Self { path, unread })
    }

    fn path(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    fn take(&mut self, name: &str) -> Option<&'a Json> {
        self.unread.remove(&name.to_lowercase()).map(|(_, value)| value)
    }

    pub fn complain<T>(&self, name: &str, why: &str) -> Result<T, String> {
        Err(format!("{}: {why}", self.path(name)))
    }

    pub fn value<T: Value>(&mut self, name: &str) -> Result<Option<T>, String> {
        self.take(name).map(|json| parse(&self.path(name), json)).transpose()
    }

    /// `default` stands in for an absent field, and must be in range too.
    pub fn number(
        &mut self,
        name: &str,
        range: RangeInclusive<u64>,
        default: u64,
    ) -> Result<u64, String> {
        let given = self.take(name).map(scalar);
        let number = given.as_ref().map_or(Some(default), |text| text.parse().ok());
        let (what, low, high) = (
            given.map_or("nothing".to_owned(), |text| format!("{text:?}")),
            range.start(),
            range.end(),
        );
        let number = number.filter(|number| range.contains(number));
        number.map_or_else(
            || {
                self.complain(
                    name,
                    &format!("expected a whole number from {low} to {high}, and found {what}"),
                )
            },
            Ok,
        )
    }

    pub fn object(&mut self, name: &str) -> Result<Self, String> {
        let empty = || Ok(Self { path: self.path(name), unread: BTreeMap::new() });
        let found = self.unread.get(&name.to_lowercase()).map(|(_, json)| *json);
        let fields = found.map_or_else(empty, |json| Self::new(self.path(name), json));
        self.take(name);
        fields
    }

    fn items<T>(
        &mut self,
        name: &str,
        read: impl Fn(String, &'a Json) -> Result<T, String>,
    ) -> Result<Option<Vec<T>>, String> {
        let Some(json) = self.take(name) else { return Ok(None) };
        let Some(items) = json.as_array() else { return self.complain(name, "expected a list") };
        let path = self.path(name);
        items
            .iter()
            .enumerate()
            .map(|(at, item)| read(format!("{path}[{at}]"), item))
            .collect::<Result<_, _>>()
            .map(Some)
    }

    pub fn objects(&mut self, name: &str) -> Result<Option<Vec<Self>>, String> {
        self.items(name, Self::new)
    }

    /// Each must be a string: without quotes, a code such as 80E01801 would be read as a number.
    pub fn strings<T: Value>(&mut self, name: &str) -> Result<Option<Vec<T>>, String> {
        self.items(name, |path, json| match json {
            Json::String(_) => parse(&path, json),
            _ => Err(format!("{path}: expected text in quotes")),
        })
    }

    /// The fields that nothing has asked for.
    pub fn unknown(&self) -> impl Iterator<Item = String> {
        self.unread.values().map(|(name, _)| self.path(&excerpt(name)))
    }
}
