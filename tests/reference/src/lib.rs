//! Keeps the generated parts of the repository's files in step with the code.
//!
//! A unit test builds the text of a part, and passes it to [`assert_current`]. The test fails if
//! the file has other text. With `UPDATE_DOCS` set, it rewrites the part instead.
//!
//! This crate is internal to npu-agent, and has no stable interface.

#[cfg(test)]
mod status_json;

use std::fs;
use std::path::{Path, PathBuf};

const UPDATE_COMMAND: &str = "UPDATE_DOCS=1 cargo test --workspace --lib --bins is_current";

/// Checks the part of a page in `docs/reference/` that follows `<!-- generated: PART -->`.
pub fn assert_current(page: &str, part: &str, text: &str) {
    let start = format!("<!-- generated: {part} -->\n");
    let text = format!("\n{}\n\n", text.trim());
    assert_between(&format!("docs/reference/{page}"), &start, "<!-- end of generated -->", &text);
}

/// Checks the text between `start` and the next `end`, in a file of the repository.
pub fn assert_between(file: &str, start: &str, end: &str, text: &str) {
    let Some(path) = in_repository(file) else { return };
    let present = read(&path);
    let (before, rest) =
        present.split_once(start).unwrap_or_else(|| panic!("{file} lacks {start}"));
    let (old, after) = rest.split_once(end).unwrap_or_else(|| panic!("{file} lacks {end}"));
    if old != text {
        let may_update = std::env::var_os("UPDATE_DOCS").is_some();
        assert!(may_update, "{file} is out of date. Run: {UPDATE_COMMAND}");
        fs::write(&path, [before, start, text, end, after].concat())
            .unwrap_or_else(|error| panic!("cannot write {file}: {error}"));
    }
}

/// The text of a page in `docs/reference/`, or `None` in a published package.
pub fn page(name: &str) -> Option<String> {
    in_repository(&format!("docs/reference/{name}")).map(|path| read(&path))
}

/// The name and text of each file directly in a directory of the repository.
pub fn files_in(directory: &str) -> Vec<(String, String)> {
    let Some(path) = in_repository(directory) else { return Vec::new() };
    let entries = fs::read_dir(path).unwrap_or_else(|error| panic!("{directory}: {error}"));
    let files = entries.flatten().filter(|entry| entry.path().is_file());
    files.map(|file| (file.file_name().display().to_string(), read(&file.path()))).collect()
}

/// A Markdown table.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut text = format!("| {} |\n|{}\n", header.join(" | "), "---|".repeat(N));
    for row in rows {
        text += &format!("| {} |\n", row.map(|cell| cell.replace('|', "\\|")).join(" | "));
    }
    text
}

/// The lines of a doc comment, as one line.
pub fn one_line(lines: &[&str]) -> String {
    Vec::from_iter(lines.iter().flat_map(|line| line.split_whitespace())).join(" ")
}

/// Returns `None` in a published package, which has only its own files.
fn in_repository(path: &str) -> Option<PathBuf> {
    let this_crate = Path::new(env!("CARGO_MANIFEST_DIR"));
    // Cargo writes this file into each package.
    let is_package = this_crate.join("Cargo.toml.orig").exists();
    (!is_package).then(|| this_crate.join("../..").join(path))
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
