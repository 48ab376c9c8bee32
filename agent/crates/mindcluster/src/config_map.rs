//! What the keys of the device-info ConfigMap have in common.

use std::collections::BTreeMap;

use npu_hal::FaultCode;

/// A ConfigMap's `data`.
pub type Data = BTreeMap<String, String>;

/// A code as the vendor's plugin writes it. Two codes that the plugin raises itself have nine digits.
pub fn format_code(code: FaultCode) -> String {
    if matches!(code.0, 0x2000_1002 | 0x2000_0002) { format!("0{code}") } else { code.to_string() }
}
