//! Writes to standard output. Unlike `print!`, a closed pipe is an error here and not a panic.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

pub use crate::printable_json::printable_json;

pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&(printable_json(&serde_json::to_string_pretty(value)?) + "\n"))
}
