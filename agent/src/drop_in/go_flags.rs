//! A command line as Go's `flag` package reads it.

use std::collections::BTreeMap;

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
    /// Go stops at the first word that is no flag.
    pub unread: Vec<String>,
}

pub fn parse(words: &[String], kind_of: impl Fn(&str) -> Option<Kind>) -> Result<Parsed, String> {
    let mut words = words.iter().peekable();
    let mut values = BTreeMap::new();
    while let Some(word) = words.next_if(|word| word.starts_with('-') && word.len() > 1) {
        if word == "--" {
            break;
        }
        let flag = word.strip_prefix("--").unwrap_or(&word[1..]);
        let (name, attached) =
            flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let kind = kind_of(name).ok_or_else(|| format!("{word:?} is no flag; -h lists them"))?;
        let text = match attached {
            Some(text) => text,
            None if kind == Kind::Switch => "true",
            None => words.next().ok_or_else(|| format!("-{name} needs a value"))?,
        };
        let value = match kind {
            Kind::Switch => switch(text).map(|on| on.to_string()).ok_or("true or false"),
            Kind::Number => number(text).map(|it| it.to_string()).ok_or("a whole number"),
            Kind::Text => Ok(text.to_owned()),
        };
        let value = value.map_err(|wanted| format!("-{name}: {text:?} is not {wanted}"))?;
        values.insert(name.to_owned(), value);
    }
    Ok(Parsed { values, unread: words.cloned().collect() })
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn number(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text).to_ascii_lowercase();
    let prefixes = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)];
    let (digits, radix) = prefixes
        .into_iter()
        .find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)))
        .filter(|_| unsigned != "0")
        .unwrap_or((&unsigned, 10));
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

    fn read(words: &[impl ToString]) -> Result<Parsed, String> {
        let kinds = [("on", Kind::Switch), ("n", Kind::Number), ("text", Kind::Text)];
        let words: Vec<_> = words.iter().map(ToString::to_string).collect();
        parse(&words, |name| kinds.iter().find(|it| it.0 == name).map(|it| it.1))
    }

    /// A flag's name, one spelling of a value, and that value.
    fn flag() -> impl Strategy<Value = (&'static str, String, String)> {
        let switch = (any::<bool>(), 0..6usize).prop_map(|(on, style)| {
            let spellings = match on {
                true => ["1", "t", "T", "true", "True", "TRUE"],
                false => ["0", "f", "F", "false", "False", "FALSE"],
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
        prop_oneof![switch, number, "[-= aé]{0,5}".prop_map(|it| ("text", it.clone(), it))]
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
                Err(why) => prop_assert!(why.contains('-'), "{why}"),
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
