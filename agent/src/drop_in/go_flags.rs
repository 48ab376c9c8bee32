//! A command line as Go's `flag` package reads it.

use std::collections::BTreeMap;

use thiserror::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Switch,
    Number,
    Text,
}

#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    /// Each flag's last value: `true` or `false`, a decimal number, or the text as given.
    pub values: BTreeMap<String, String>,
    /// Go stops at the first word that is not a flag. These are the words from there on.
    pub unread: Vec<String>,
}

#[derive(Debug, PartialEq, Error)]
pub enum FlagError {
    #[error("{0:?} is no flag; -h lists them")]
    Unknown(String),
    #[error("-{0} needs a value")]
    MissingValue(String),
    #[error("-{name}: {text:?} is not {expected}")]
    BadValue { name: String, text: String, expected: &'static str },
}

pub fn parse(
    words: &[String],
    kind_of: impl Fn(&str) -> Option<Kind>,
) -> Result<Parsed, FlagError> {
    let mut words = words.iter().peekable();
    let mut values = BTreeMap::new();
    while let Some(word) = words.next_if(|word| word.starts_with('-') && word.len() > 1) {
        if word == "--" {
            break;
        }
        let flag = word.strip_prefix("--").unwrap_or(&word[1..]);
        let (name, attached) =
            flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let kind = kind_of(name).ok_or_else(|| FlagError::Unknown(word.clone()))?;
        let text = match attached {
            Some(text) => text,
            None if kind == Kind::Switch => "true",
            None => words.next().ok_or_else(|| FlagError::MissingValue(name.to_owned()))?,
        };
        let value = match kind {
            Kind::Switch => switch(text).map(|on| on.to_string()).ok_or("true or false"),
            Kind::Number => number(text).map(|number| number.to_string()).ok_or("a whole number"),
            Kind::Text => Ok(text.to_owned()),
        };
        let value = value.map_err(|expected| FlagError::BadValue {
            name: name.to_owned(),
            text: text.to_owned(),
            expected,
        })?;
        values.insert(name.to_owned(), value);
    }
    Ok(Parsed { values, unread: words.cloned().collect() })
}

/// As Go's `strconv.ParseBool`.
fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// As Go's `strconv.ParseInt` with base 0, which allows a prefix and underscores.
fn number(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text).to_ascii_lowercase();
    let prefixes = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)];
    let prefixed = prefixes
        .into_iter()
        .find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)));
    let (digits, radix) = match prefixed {
        // A lone zero is a digit, and not the octal prefix.
        Some(prefixed) if unsigned != "0" => prefixed,
        _ => (unsigned.as_str(), 10),
    };
    if unsigned.split('_').any(str::is_empty) || digits.contains(['-', '+']) {
        return None;
    }
    let sign = if text.starts_with('-') { "-" } else { "" };
    i64::from_str_radix(&format!("{sign}{}", digits.replace('_', "")), radix).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(words: &[impl ToString]) -> Result<Parsed, FlagError> {
        let kinds = [("on", Kind::Switch), ("n", Kind::Number), ("text", Kind::Text)];
        let words: Vec<_> = words.iter().map(ToString::to_string).collect();
        parse(&words, |name| kinds.iter().find(|(known, _)| *known == name).map(|(_, kind)| *kind))
    }

    /// A flag's name, one spelling of a value, and that value.
    fn flag() -> impl Strategy<Value = (&'static str, String, String)> {
        let switch = (any::<bool>(), 0..6usize).prop_map(|(on, style)| {
            let spellings = if on {
                ["1", "t", "T", "true", "True", "TRUE"]
            } else {
                ["0", "f", "F", "false", "False", "FALSE"]
            };
            ("on", spellings[style].to_owned(), on.to_string())
        });
        let number = (any::<i64>(), 0..64u32, 0..5usize).prop_map(|(number, shift, style)| {
            let number = number >> shift;
            let (sign, n) = (if number < 0 { "-" } else { "" }, number.unsigned_abs());
            let digits = [
                format!("{n}"),
                format!("0X{n:x}"),
                format!("0{n:o}"),
                format!("0o_{n:o}"),
                format!("0b{n:b}"),
            ];
            ("n", format!("{sign}{}", digits[style]), number.to_string())
        });
        prop_oneof![switch, number, "[-= aé]{0,5}".prop_map(|text| ("text", text.clone(), text))]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_spelling_gives_the_last_value(
            flags in prop::collection::vec((flag(), "--?", any::<bool>()), 0..8),
        ) {
            let (mut words, mut values) = (Vec::new(), BTreeMap::new());
            for ((name, spelt, value), dashes, apart) in flags {
                match (name, apart, &*value) {
                    ("on", true, "true") => words.push(format!("{dashes}on")),
                    ("n" | "text", true, _) => words.extend([format!("{dashes}{name}"), spelt]),
                    _ => words.push(format!("{dashes}{name}={spelt}")),
                }
                values.insert(name.to_owned(), value);
            }
            prop_assert_eq!(read(&words), Ok(Parsed { values, unread: Vec::new() }));
        }

        #[test]
        fn any_words_are_read_or_refused_and_only_a_tail_is_left(
            words in prop::collection::vec("-{0,3}(on|n|text|é|)=?[-+0_x9é]{0,4}", 0..5),
        ) {
            match read(&words) {
                Ok(parsed) => prop_assert!(words.ends_with(&parsed.unread)),
                Err(why) => prop_assert!(why.to_string().contains('-'), "{why}"),
            }
        }
    }

    #[test]
    fn a_switch_takes_no_separate_value_and_what_go_refuses_is_refused() {
        let parsed = read(&["-on", "false", "-n=1"]).unwrap();
        assert_eq!((&*parsed.values["on"], parsed.unread.len()), ("true", 2));
        for bad in ["---on", "-ON", "-on=yes", "-n", "-n=", "-n=08", "-n=_1", "-n=0x-1", "-n=--1"] {
            assert!(read(&[bad]).is_err(), "{bad}");
        }
    }
}
