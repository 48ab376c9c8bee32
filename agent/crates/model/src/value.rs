//! How a setting's value is read. Flags, variables and the file all spell values alike.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

pub trait Value: Sized {
    /// Whether the flag alone means `true`.
    const SWITCH: bool = false;

    /// The error is a message for the user, which clap or serde prints as it is.
    fn parse(text: &str) -> Result<Self, String>;
}

/// For `deserialize_with`, so that an error in the file gets its line.
pub fn from_yaml<'de, D: Deserializer<'de>, T: Value>(yaml: D) -> Result<Option<T>, D::Error> {
    let text = Option::<String>::deserialize(yaml)?;
    text.map(|text| T::parse(text.trim()).map_err(de::Error::custom)).transpose()
}

pub fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

impl Value for bool {
    const SWITCH: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" | "1" => Ok(true),
            "false" | "no" | "n" | "off" | "0" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
        let duration = humantime::parse_duration(text).ok().filter(|time| allowed.contains(time));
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
