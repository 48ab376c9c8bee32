//! How a setting's value is read. Flags, variables and the file all spell values alike.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use strum::VariantArray;

use crate::duration_text::parse_duration;
use crate::excerpt::excerpt;
use crate::spelling::did_you_mean;

pub trait Value: Sized {
    /// Whether the flag alone means `true`.
    const SWITCH: bool = false;
    /// Whether the value is like `a=b,c=d`, which a file may also give as a map or a list.
    const PAIRS: bool = false;

    /// The error is a message for the user, to which the caller adds the flag, or the line and key.
    fn parse(text: &str) -> Result<Self, String>;
}

pub fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let hint = did_you_mean(text, &names);
        format!("{:?} is not one of {}{hint}", excerpt(text), names.join(", "))
    })
}

/// Parses an enum whose variants are the setting's choices. An error lists them in their order.
pub fn parse_choice<T: Copy + VariantArray + Into<&'static str>>(text: &str) -> Result<T, String> {
    let choices: Vec<_> = T::VARIANTS.iter().map(|&choice| (choice.into(), choice)).collect();
    one_of(text, &choices)
}

impl Value for bool {
    const SWITCH: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" | "1" => Ok(true),
            "false" | "no" | "n" | "off" | "0" => Ok(false),
            _ => {
                let hint = did_you_mean(text, &["true", "false"]);
                Err(format!("{text:?} is neither true nor false{hint}"))
            }
        }
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
        let duration = parse_duration(text).ok().filter(|time| allowed.contains(time));
        duration.ok_or_else(|| format!("{text:?} is not a time from 10ms to 1h, such as 5s"))
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

/// Empty means none.
impl<T: Value> Value for Option<T> {
    const SWITCH: bool = T::SWITCH;

    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| T::parse(text)).transpose()
    }
}

impl Value for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
            .map_err(|_| format!("{text:?} is not an address such as 0.0.0.0:8082 or [::]:8082"))
    }
}
