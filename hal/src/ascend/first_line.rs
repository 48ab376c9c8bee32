//! What a tool or the library said, cut down to fit in an error.

const MAX_CHARACTERS: usize = 300;

/// The first line that is not blank, without control characters.
pub fn first_line(output: &str) -> Option<String> {
    let line = output.lines().map(str::trim).find(|line| !line.is_empty())?;
    let shortened: String = line.chars().take(MAX_CHARACTERS).collect();
    Some(shortened.replace(char::is_control, " "))
}
