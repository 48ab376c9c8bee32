//! The types of the settings that only this crate reads.

use std::path::PathBuf;
use std::time::Duration;

use npu_agent_api::runtime::usual_sockets;
use npu_agent_model::{HOUR, Value, excerpt, parse_choice, parse_duration};
use strum::{IntoStaticStr, VariantArray};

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
        parse_count(text).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EvictLimit(pub u32);

impl Value for EvictLimit {
    fn parse(text: &str) -> Result<Self, String> {
        parse_count(text).map(Self)
    }
}

fn parse_count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=100).contains(count));
    count.ok_or_else(|| format!("{text:?} is not a number from 1 to 100"))
}

/// A time that may be longer than the hour that other settings are limited to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LongTime(pub Duration);

impl Value for LongTime {
    fn parse(text: &str) -> Result<Self, String> {
        let allowed = Duration::from_millis(10)..=24 * HOUR;
        let duration = parse_duration(text).ok().filter(|time| allowed.contains(time));
        duration
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a time from 10ms to 24h, such as 30m"))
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
