//! Parsers for the arguments of `npu-agent mock`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use npu_agent_model::parse_duration;
use npu_hal::FaultCode;

pub fn duration(text: &str) -> Result<Duration> {
    let duration = parse_duration(text)?;
    ensure!(duration.as_secs() <= 86_400, "at most a day");
    Ok(duration)
}

pub fn chip(text: &str) -> Result<u32> {
    let number = text.rsplit_once('-').map_or(text, |(_, number)| number);
    number.parse().ok().context("expected a physical id, such as 3 or Ascend910-3")
}

pub fn code(text: &str) -> Result<u32> {
    let FaultCode(code) = text.parse()?;
    u32::try_from(code).ok().context("a driver's code has at most 8 digits")
}
