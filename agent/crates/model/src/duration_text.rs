//! Reads a duration as people write it, such as `1h 30m`.

use std::time::Duration;

use humantime::DurationError;

/// Use this in place of `humantime::parse_duration`, which panics if the terms of a text add up to
/// exactly 2^64 seconds. That function is given one term at a time, and the sum is checked here.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let mut total = Duration::ZERO;
    let mut rest = text.trim_end();
    loop {
        let (term, after) = rest.split_at(end_of_first_unit(rest));
        let duration = humantime::parse_duration(term)?;
        total = total.checked_add(duration).ok_or(DurationError::NumberOverflow)?;
        if after.is_empty() {
            return Ok(total);
        }
        rest = after;
    }
}

/// Where the first run of letters ends.
fn end_of_first_unit(text: &str) -> usize {
    let from_unit = text.trim_start_matches(|character: char| !character.is_alphabetic());
    text.len() - from_unit.trim_start_matches(char::is_alphabetic).len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_just_past_the_largest_duration_is_an_error() {
        for text in [
            "18446744073709551615s 1000ms",
            "500ms18446744073709551615.5s",
            "18446744073709551614s 1s 1000000µs",
            "18446744073709551615s 1000.0000001ms",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn other_texts_mean_what_they_do_to_humantime() {
        for text in
            ["0", "5s", " 1h 30m ", "1m30s", "1.5 h", "2days 5µs", "", "5", "1h 5", "s", "1x"]
        {
            assert_eq!(parse_duration(text).ok(), humantime::parse_duration(text).ok(), "{text}");
        }
    }
}
