//! Labels and taints, checked at start: the API server would refuse every patch that held a bad one.

use std::collections::BTreeMap;

use crate::value::{Value, one_of};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels(pub BTreeMap<String, String>);

#[derive(Clone, Debug, PartialEq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: &'static str,
}

impl Labels {
    /// The nearest text that a label can hold.
    pub fn valid_value(text: &str) -> String {
        let allowed =
            |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' };
        let text: String = text.chars().map(allowed).take(63).collect();
        text.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
    }
}

fn pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    let (key, value) = (key.trim(), value.trim());
    check_label(key, value).map(|()| (key.to_owned(), value.to_owned()))
}

pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    let (prefix, name) = key.split_once('/').unwrap_or(("none", key));
    let valid = |part: &str| Labels::valid_value(part) == part;
    let domain_part = |part: &str| {
        !part.is_empty()
            && valid(part)
            && !part.contains(|c: char| c == '_' || c.is_ascii_uppercase())
    };
    if name.is_empty() || !valid(name) || prefix.len() > 253 || !prefix.split('.').all(domain_part)
    {
        return Err(format!("{key:?} is not a key such as team or example.com/team"));
    }
    if !valid(value) {
        return Err(format!("{value:?} is not a value of up to 63 letters, digits and inner -_."));
    }
    Ok(())
}

impl Value for Labels {
    const PAIRS: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        text.split(',')
            .filter(|item| !item.trim().is_empty())
            .map(pair)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl Value for Taint {
    fn parse(text: &str) -> Result<Self, String> {
        let (rest, effect) = text
            .rsplit_once(':')
            .ok_or_else(|| format!("{text:?} is not of the form key=value:Effect"))?;
        let effect = one_of(
            effect.trim(),
            &["NoSchedule", "PreferNoSchedule", "NoExecute"].map(|name| (name, name)),
        )?;
        pair(rest).map(|(key, value)| Self { key, value, effect })
    }
}
