//! The types of the settings that only this crate reads.

use std::path::PathBuf;

use npu_agent_api::runtime::usual_sockets;
use npu_agent_model::{Value, excerpt, one_of};
use strum::{IntoStaticStr, VariantArray};

/// Parses an enum whose variants are the setting's choices. An error lists them in their order.
fn parse_choice<T: Copy + VariantArray + Into<&'static str>>(text: &str) -> Result<T, String> {
    let choices: Vec<_> = T::VARIANTS.iter().map(|&choice| (choice.into(), choice)).collect();
    one_of(text, &choices)
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Inject {
    Auto,
    Devices,
    Cdi,
    Runtime,
}

impl Value for Inject {
    fn parse(text: &str) -> Result<Self, String> {
        parse_choice(text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

impl Value for LogFormat {
    fn parse(text: &str) -> Result<Self, String> {
        parse_choice(text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

impl Value for LogLevel {
    fn parse(text: &str) -> Result<Self, String> {
        parse_choice(text)
    }
}

impl From<LogLevel> for tracing::Level {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Error => Self::ERROR,
            LogLevel::Warn => Self::WARN,
            LogLevel::Info => Self::INFO,
            LogLevel::Debug => Self::DEBUG,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShareCount(pub u32);

impl Value for ShareCount {
    fn parse(text: &str) -> Result<Self, String> {
        let count = text.parse().ok().filter(|count| (1..=100).contains(count));
        count.map(Self).ok_or_else(|| format!("{text:?} is not a number from 1 to 100"))
    }
}

/// Paths on the host, in the order in which they are tried.
#[derive(Clone, Debug, PartialEq)]
pub struct RuntimeSockets(pub Vec<PathBuf>);

impl Value for RuntimeSockets {
    const PAIRS: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let mut paths = Vec::new();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let path = entry.strip_prefix("unix://").unwrap_or(entry);
            if entry.eq_ignore_ascii_case("auto") {
                paths.extend(usual_sockets());
            } else if path.starts_with('/') {
                paths.push(path.into());
            } else {
                return Err(format!("{:?} is neither auto nor an absolute path", excerpt(entry)));
            }
        }
        Ok(Self(paths))
    }
}
