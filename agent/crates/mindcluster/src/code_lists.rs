//! The codes in a policy, and the warnings about codes that were probably mistyped.

use std::collections::BTreeMap;
use std::fmt::Display;

use npu_agent_document::{Item, Mistake, Warnings};
use npu_agent_model::{JOB_HUNG, Level, NETWORK_CODES, Value, excerpt};
use npu_hal::FaultCode;

const DIGITS: usize = 8;
/// A chip's code has this many digits in decimal, and fewer in hexadecimal.
const DECIMAL_DIGITS: usize = 10;

/// The vendor's own files list these codes twice, at these levels. A warning about them would show
/// on every node that uses those files unchanged.
const VENDOR_DUPLICATES: [(&str, [Level; 2]); 5] = [
    ("80818C00", [Level::Separate; 2]),
    ("A2301001", [Level::RestartBusiness, Level::Separate]),
    ("B4060011", [Level::RestartBusiness; 2]),
    ("[0x00f103b0,155907,na,na]", [Level::Separate; 2]),
    ("[0x00f1fef5,155914,npu,na]", [Level::RestartRequest, Level::Separate]),
];

pub(crate) fn read<T: Value>(item: &Item) -> Result<T, Mistake> {
    item.quoted_text()?;
    item.required()
}

/// The entries of a list of codes. An empty text can match no code, so it is left out with a warning.
pub(crate) fn without_blanks<'a>(list: &Item<'a>, warnings: &mut Warnings) -> Vec<Item<'a>> {
    let (blanks, codes): (Vec<_>, _) =
        list.list().into_iter().partition(|item| item.text() == Ok(""));
    for blank in blanks {
        warnings.add(blank.mistake("this is empty, and is skipped"));
    }
    codes
}

/// Reads a code of `faultCode.json`. The vendor's 5.0.0-RC2 wrote them as decimal numbers.
pub(crate) fn read_chip_code(item: &Item, warnings: &mut Warnings) -> Result<FaultCode, Mistake> {
    if item.quoted_text().is_err()
        && let Ok(text) = item.text()
        && text.len() == DECIMAL_DIGITS
        && let Ok(code) = text.parse::<u32>()
    {
        return Ok(FaultCode(code.into()));
    }
    read_hexadecimal(item, warnings)
}

/// Reads a chip's or a BMC's code, with a warning if it has the wrong length.
pub(crate) fn read_hexadecimal<T: Value>(
    item: &Item,
    warnings: &mut Warnings,
) -> Result<T, Mistake> {
    let code = read(item)?;
    check_length(item.text()?, item, warnings);
    Ok(code)
}

/// A code that has lost or gained a digit still parses, and then matches no fault. Zeros may pad a
/// code, and three of the codes that the agent derives have nine digits.
pub fn check_length(text: &str, item: &Item, warnings: &mut Warnings) {
    let Ok(code) = text.parse::<FaultCode>() else { return };
    let digits = text.trim().to_ascii_lowercase().trim_start_matches("0x").len();
    let is_derived = code == JOB_HUNG || NETWORK_CODES.contains(&code);
    if digits < DIGITS || (u32::try_from(code.0).is_err() && !is_derived) {
        let why = format!("{:?} has {digits} digits, and a code has {DIGITS}", excerpt(text));
        warnings.add(item.mistake(why));
    }
}

/// A code that is listed twice gets the worse of its levels, and a warning.
pub(crate) fn add_level<T: Ord + Display>(
    levels: &mut BTreeMap<T, Level>,
    (code, level): (T, Level),
    item: &Item,
    warnings: &mut Warnings,
) {
    let Some(known) = levels.get_mut(&code) else {
        levels.insert(code, level);
        return;
    };
    let worse = known.worse(level);
    if !VENDOR_DUPLICATES.contains(&(&code.to_string(), [level.min(*known), level.max(*known)])) {
        warnings.add(item.mistake(format_args!("{code} is listed twice, and is taken as {worse}")));
    }
    *known = worse;
}
