use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, de};

use crate::Error;

/// The result of a health check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Health {
    Present {
        /// The worst active alarm, if there is one.
        alarm: Option<Severity>,
        /// The active faults.
        codes: Result<Vec<FaultCode>, Error>,
    },
    /// The driver says that the chip is booting, resetting or off the bus.
    Gone,
}

/// How bad the driver thinks a fault is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warning,
    Minor,
    Major,
    Critical,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultEvent {
    pub code: FaultCode,
    pub assertion: Assertion,
    pub severity: Severity,
    /// The driver's description of the fault; may be empty.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assertion {
    Raised,
    Recovered,
    /// The fault is already over, so no recovery event will follow.
    OneOff,
}

/// A fault's number, written in hexadecimal. Drivers use 32 bits; a few derived codes need more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FaultCode(pub u64);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a fault code: expected hexadecimal digits, such as 80E01801")]
pub struct ParseFaultCodeError(String);

impl fmt::Display for FaultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08X}", self.0)
    }
}

impl FromStr for FaultCode {
    type Err = ParseFaultCodeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.strip_prefix("0x").unwrap_or(&lower);
        match u64::from_str_radix(digits, 16) {
            Ok(code) if !digits.starts_with('+') => Ok(Self(code)),
            _ => Err(ParseFaultCodeError(text.chars().take(40).collect())),
        }
    }
}

impl Serialize for FaultCode {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for FaultCode {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_reads_the_same_however_it_is_typed() {
        for text in ["80E01801", "80e01801", "0x80E01801", "0X80e01801", " 080E01801 "] {
            assert_eq!(text.parse::<FaultCode>().unwrap().to_string(), "80E01801");
        }
        for text in ["", "0x", "+1", "-1", "80E0180G", "80 E0", "11112222333344445"] {
            assert!(text.parse::<FaultCode>().is_err(), "{text}");
        }
    }
}
