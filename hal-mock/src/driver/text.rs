//! Text fields in the driver's replies.

/// Like `strncpy`: text that fills the field gets no NUL.
pub fn c_text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

pub fn fault_text(code: u32) -> String {
    format!(
        "simulated fault in module {:#04x}, sensor {:#04x}",
        code >> 17 & 0xff,
        code >> 9 & 0xff
    )
}
