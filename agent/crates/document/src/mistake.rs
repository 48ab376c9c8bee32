//! What is wrong with a file, and where.

use std::fmt::{self, Display};

use npu_agent_model::abridged;
use thiserror::Error;

const MAX_WARNINGS: usize = 100;

/// Displays like `line 3: policy.withhold[0]: "hung" is not one of ...`. The caller names the file.
#[derive(Clone, Debug, PartialEq, Error)]
pub struct Mistake {
    line: usize,
    /// The keys and indexes that lead to the place. Empty for the document itself.
    path: String,
    why: String,
}

impl Mistake {
    pub(crate) fn new(line: usize, path: &str, why: impl Display) -> Self {
        Self { line, path: path.to_owned(), why: abridged(&why.to_string()) }
    }

    /// The same mistake, and what comes of it.
    pub fn followed_by(&self, consequence: &str) -> Self {
        Self { why: format!("{}; {consequence}", self.why), ..self.clone() }
    }

    pub(crate) fn syntax(line: usize, why: impl Display) -> Self {
        Self::new(line, "", why)
    }
}

impl Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_str() {
            "" => write!(f, "line {}: {}", self.line, self.why),
            path => write!(f, "line {}: {path}: {}", self.line, self.why),
        }
    }
}

/// The mistakes that do not get a document refused. The first 100 are kept, and the rest counted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Warnings {
    kept: Vec<Mistake>,
    count: usize,
    unknown_keys: Vec<String>,
    pub(crate) ignores_unknown_keys: bool,
}

impl Warnings {
    /// With these, an unknown key in one of the vendor's formats is neither an error nor a warning.
    pub fn ignoring_unknown_keys() -> Self {
        Self { ignores_unknown_keys: true, ..Self::default() }
    }

    pub fn add(&mut self, warning: Mistake) {
        self.count += 1;
        if self.kept.len() < MAX_WARNINGS {
            let place = self.kept.partition_point(|earlier| earlier.line <= warning.line);
            self.kept.insert(place, warning);
        }
    }

    pub(crate) fn add_unknown_key(&mut self, path: String, warning: Mistake) {
        if self.unknown_keys.len() < MAX_WARNINGS {
            self.unknown_keys.push(path);
        }
        self.add(warning);
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The paths of the keys that were ignored.
    pub fn unknown_keys(&self) -> &[String] {
        &self.unknown_keys
    }

    /// Up to `limit` messages in the order of their lines, and then one that counts the rest.
    pub fn messages(&self, limit: usize) -> Vec<String> {
        let mut messages: Vec<_> = self.kept.iter().take(limit).map(Mistake::to_string).collect();
        if self.count > messages.len() {
            messages.push(format!("and {} more", self.count - messages.len()));
        }
        messages
    }
}
