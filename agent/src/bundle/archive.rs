//! The archive and its manifest. All contents pass through here, so that none can skip the removal
//! of secrets or the limit of size.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::Serialize;
use serde_json::{Value, json};

use super::secrets;

const TOP_DIRECTORY: &str = "npu-bundle";
const MANIFEST_FORMAT: u32 = 1;
/// Before compression, and without the manifest.
const MAX_BYTES: usize = 64 << 20;

/// One file of the archive.
pub struct Item {
    /// Fixed text and numbers only. A name that was found on the host goes in `source`.
    path: String,
    text: String,
    source: Option<String>,
    is_cut: bool,
}

impl Item {
    pub fn text(path: impl Into<String>, text: &str) -> Self {
        Self { path: path.into(), text: secrets::clean_text(text), source: None, is_cut: false }
    }

    pub fn json(path: impl Into<String>, value: &impl Serialize) -> Result<Self> {
        let mut value = serde_json::to_value(value)?;
        secrets::clean_json(&mut value);
        let text = serde_json::to_string_pretty(&value)? + "\n";
        Ok(Self { path: path.into(), text, source: None, is_cut: false })
    }

    pub fn with_source(self, source: &Path) -> Self {
        Self { source: Some(source.display().to_string()), ..self }
    }

    /// Notes whether the start was left out for its size.
    pub fn cut_if(self, is_cut: bool) -> Self {
        Self { is_cut, ..self }
    }
}

/// What collecting one part gave.
#[derive(Default)]
pub struct Part {
    pub items: Vec<Item>,
    /// Why something that belongs to the part is not among the items.
    pub gaps: Vec<String>,
}

impl Part {
    pub fn of(items: impl Into<Vec<Item>>) -> Self {
        Self { items: items.into(), gaps: Vec::new() }
    }
}

#[derive(Serialize)]
struct Listed {
    path: String,
    bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    cut: bool,
}

#[derive(Serialize)]
struct Missing {
    part: &'static str,
    why: String,
}

/// It is built in memory, so that a failure leaves no half of a file behind.
pub struct Archive {
    tar: tar::Builder<GzEncoder<Vec<u8>>>,
    files: Vec<Listed>,
    missing: Vec<Missing>,
}

pub struct Bundle {
    pub bytes: Vec<u8>,
    /// The parts that are missing, wholly or in part.
    pub incomplete: Vec<&'static str>,
}

impl Archive {
    pub fn new() -> Self {
        let tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        Self { tar, files: Vec::new(), missing: Vec::new() }
    }

    /// Adds a part, or notes why there is none.
    pub fn add(&mut self, name: &'static str, part: Result<Part>) -> io::Result<()> {
        let Part { items, gaps } =
            part.unwrap_or_else(|why| Part { items: Vec::new(), gaps: vec![format!("{why:#}")] });
        for Item { path, text, source, is_cut } in items {
            let used: usize = self.files.iter().map(|file| file.bytes).sum();
            if used + text.len() > MAX_BYTES {
                self.note_missing(name, format!("{path} would take the archive over 64 MiB"));
                continue;
            }
            self.append(&path, &text)?;
            self.files.push(Listed { path, bytes: text.len(), source, cut: is_cut });
        }
        for why in gaps {
            self.note_missing(name, why);
        }
        Ok(())
    }

    pub fn note_missing(&mut self, part: &'static str, why: impl Display) {
        self.missing.push(Missing { part, why: format!("{why:#}") });
    }

    pub fn finish(mut self, host: Value) -> Result<Bundle> {
        let manifest = json!({
            "format": MANIFEST_FORMAT,
            "version": env!("CARGO_PKG_VERSION"),
            "created": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "host": host,
            "files": self.files,
            "missing": self.missing,
        });
        let manifest = Item::json("manifest.json", &manifest)?;
        self.append(&manifest.path, &manifest.text)?;
        let mut incomplete: Vec<_> = self.missing.iter().map(|missing| missing.part).collect();
        incomplete.sort_unstable();
        incomplete.dedup();
        Ok(Bundle { bytes: self.tar.into_inner()?.finish()?, incomplete })
    }

    fn append(&mut self, path: &str, text: &str) -> io::Result<()> {
        let mut header = tar::Header::new_ustar();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header
            .set_mtime(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
        self.tar.append_data(&mut header, format!("{TOP_DIRECTORY}/{path}"), text.as_bytes())
    }
}

/// Whether gzip's length and checksum at the end match all that comes before them.
pub fn is_complete(archive: &[u8]) -> bool {
    io::copy(&mut GzDecoder::new(archive), &mut io::sink()).is_ok_and(|count| count > 0)
}
