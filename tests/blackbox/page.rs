//! A parsed `/metrics` page.

use std::collections::{BTreeMap, BTreeSet};

pub struct Page(pub Vec<Series>);

#[derive(Debug)]
pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Page {
    /// Fails on a duplicate series or a timestamp. Label values stay escaped.
    pub fn parse(text: &str) -> Self {
        let mut seen = BTreeSet::new();
        let series = text.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (key, value) = line.rsplit_once(' ').unwrap();
            assert!(seen.insert(key), "duplicate series: {line}");
            let (name, labels) = key.split_once('{').unwrap_or((key, "\"}"));
            let pairs = labels.strip_suffix("\"}").expect(line).split("\",");
            let labels = pairs.filter_map(|pair| pair.split_once("=\""));
            Series {
                name: name.to_owned(),
                labels: labels.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
                value: value.parse().unwrap(),
            }
        });
        Self(series.collect())
    }

    pub fn find(&self, name: &str, labels: &[(&str, &str)]) -> Option<&Series> {
        let has = |series: &Series, (label, value): &(&str, &str)| {
            series.labels.get(*label).is_some_and(|found| found == value)
        };
        self.0
            .iter()
            .find(|series| series.name == name && labels.iter().all(|label| has(series, label)))
    }

    pub fn node(&self, name: &str) -> Option<f64> {
        self.find(name, &[]).map(|series| series.value)
    }

    pub fn chip(&self, name: &str, id: u32) -> Option<f64> {
        self.find(name, &[("id", &id.to_string())]).map(|series| series.value)
    }
}
