//! The values of a policy, as the settings file and the vendor's documents spell them.

use std::ops::RangeInclusive;
use std::time::Duration;

use npu_hal::{FaultCode, ParseFaultCodeError};
use strum::VariantArray;

use crate::level::Level;
use crate::policy::Check;
use crate::time::HOUR;
use crate::value::{Value, one_of};

/// The window of the rule for repeat offenders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WindowHours(pub Duration);

/// The threshold of the rule for repeat offenders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold(pub usize);

/// The time after which a repeat offender is released, or `None` for never.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FreeHours(pub Option<Duration>);

fn within(text: &str, range: RangeInclusive<u32>, what: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => Err(format!("{text:?} is not {what} from {} to {}", range.start(), range.end())),
    }
}

impl Value for WindowHours {
    fn parse(text: &str) -> Result<Self, String> {
        within(text, 1..=720, "a window in hours").map(|hours| Self(hours * HOUR))
    }
}

impl Value for Threshold {
    fn parse(text: &str) -> Result<Self, String> {
        within(text, 1..=50, "a threshold").map(|count| Self(count as usize))
    }
}

impl Value for FreeHours {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "-1" {
            return Ok(Self(None));
        }
        within(text, 1..=240, "-1, for never, or hours").map(|hours| Self(Some(hours * HOUR)))
    }
}

impl Value for Level {
    fn parse(text: &str) -> Result<Self, String> {
        one_of(text, &Self::named())
    }
}

impl Value for FaultCode {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error: ParseFaultCodeError| error.to_string())
    }
}

impl Value for Check {
    fn parse(text: &str) -> Result<Self, String> {
        let named: Vec<_> = Self::VARIANTS.iter().map(|check| (check.into(), *check)).collect();
        one_of(text, &named)
    }
}
