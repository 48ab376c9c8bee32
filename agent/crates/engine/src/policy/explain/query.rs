//! The ways in which an operator may write a code.

use std::str::FromStr;

use npu_agent_mindcluster::switch_faults::{self, ALL_UPLINKS};
use npu_agent_model::{Value, excerpt};
use npu_hal::FaultCode;
use serde::{Deserialize, Serialize};

/// What dashboards put between thousands, in one language or another.
const SEPARATORS: [char; 8] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];
/// No code has more digits in decimal.
const MAX_DIGITS: usize = 11;
const MAX_BYTES: usize = 100;

/// The argument of `npu-agent explain`. It travels as its text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Query {
    pub(super) text: String,
    pub(super) written: Written,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Written {
    /// Spelt as an alarm's code is.
    Switch(String),
    Hexadecimal(FaultCode),
    Decimal(FaultCode),
    /// In scientific notation, with fewer digits than the number has.
    MaybeRounded(FaultCode),
    /// Digits alone.
    Either {
        hexadecimal: FaultCode,
        decimal: FaultCode,
    },
}

impl FromStr for Query {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let written = if text.len() > MAX_BYTES {
            None
        } else if text.eq_ignore_ascii_case(ALL_UPLINKS) {
            Some(Written::Switch(ALL_UPLINKS.to_owned()))
        } else if text.starts_with('[') || text.to_ascii_lowercase().ends_with("na") {
            Some(Written::Switch(switch_faults::Code::parse(text)?.to_string()))
        } else {
            number(text)
        };
        let written = written.ok_or_else(|| {
            format!(
                "{:?} is not a fault code: expected one like 80E01801, its decimal value \
                 2162169857 with every digit, or a switch's [0x08520003,na,npu,na]",
                excerpt(text)
            )
        })?;
        Ok(Self { text: text.to_owned(), written })
    }
}

impl TryFrom<String> for Query {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Query> for String {
    fn from(query: Query) -> Self {
        query.text
    }
}

fn number(text: &str) -> Option<Written> {
    // Hexadecimal comes first, since a code such as 80E01801 also looks like a power of ten.
    if let Ok(hexadecimal) = text.parse() {
        // Metrics have no leading zeros, and many codes do.
        let decimal = digits(text).filter(|_| !text.starts_with('0'));
        return Some(match decimal {
            Some(decimal) => Written::Either { hexadecimal, decimal },
            None => Written::Hexadecimal(hexadecimal),
        });
    }
    scientific(text).or_else(|| grouped(text).map(Written::Decimal))
}

fn digits(text: &str) -> Option<FaultCode> {
    let is_digits = text.len() <= MAX_DIGITS && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_digits).map(FaultCode)
}

/// Such as `2.162169857e+09`.
fn scientific(text: &str) -> Option<Written> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let fraction = fraction.trim_end_matches('0');
    let zeros = usize::from(exponent.parse::<u8>().ok()?).checked_sub(fraction.len())?;
    let code = digits(&format!("{whole}{fraction}{}", "0".repeat(zeros)))?;
    match whole {
        "" => None,
        _ if zeros == 0 => Some(Written::Decimal(code)),
        _ => Some(Written::MaybeRounded(code)),
    }
}

/// Such as `2,162,169,857` or `2162169857.00`.
fn grouped(text: &str) -> Option<FaultCode> {
    let whole = match text.rsplit_once(['.', ',']) {
        Some((whole, "0" | "00")) => whole,
        _ => text,
    };
    let groups: Vec<_> = whole.split(SEPARATORS).collect();
    let is_regular = match &groups[..] {
        [_] => true,
        [first, rest @ ..] => {
            (1..=3).contains(&first.len()) && rest.iter().all(|group| group.len() == 3)
        }
        [] => false,
    };
    digits(&groups.concat()).filter(|_| is_regular)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(text: &str) -> Option<Written> {
        text.parse::<Query>().ok().map(|query| query.written)
    }

    #[test]
    fn a_metrics_value_reads_the_same_however_it_is_printed() {
        for text in [
            "2.162169857e+09",
            "2.162169857E9",
            "2.1621698570e+9",
            "2,162,169,857",
            "2,162,169,857.00",
            "2.162.169.857,00",
            "2\u{202f}162\u{202f}169\u{202f}857",
            " 2162169857.0 ",
        ] {
            assert_eq!(written(text), Some(Written::Decimal(FaultCode(0x80E0_1801))), "{text}");
        }
    }

    #[test]
    fn a_code_with_an_e_is_not_a_power_of_ten() {
        assert_eq!(written("80E00009"), Some(Written::Hexadecimal(FaultCode(0x80E0_0009))));
    }

    #[test]
    fn what_is_no_whole_number_is_refused() {
        for text in [
            "", ".e+1", "e+9", "hot", "-1", "+1", "2.5", "2.16 Bil", "21,62", "1.25e+1", "1e-3",
            "1.0e+255", "1e+99999", "1,,000", "[0x1]", "é,é", "NaN",
        ] {
            assert_eq!(written(text), None, "{text}");
        }
    }
}
