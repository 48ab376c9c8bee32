//! Chooses a page's content encoding, and applies it.

use std::io::{self, Write};

use axum::http::{HeaderMap, header};
use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Plain,
    Gzip,
}

impl Encoding {
    /// Gzip if the client accepts it, and likes it no less than plain text.
    pub fn accepted(headers: &HeaderMap) -> Self {
        let gzip = ["gzip", "x-gzip", "*"].iter().find_map(|name| quality(headers, name));
        let plain = quality(headers, "identity").unwrap_or(0.0);
        if gzip.is_some_and(|gzip| gzip > 0.0 && gzip >= plain) { Self::Gzip } else { Self::Plain }
    }

    /// Returns the work as a job for any thread. The compressor's tables are allocated here, since
    /// glibc would keep their memory for each thread that had allocated them.
    pub fn prepare(self) -> impl FnOnce(String) -> io::Result<Vec<u8>> + Send {
        let encoder = (self == Self::Gzip).then(|| GzEncoder::new(Vec::new(), Compression::fast()));
        move |text| {
            let Some(mut encoder) = encoder else { return Ok(text.into_bytes()) };
            encoder.write_all(text.as_bytes())?;
            encoder.finish()
        }
    }
}

/// The weight that `Accept-Encoding` gives to an encoding, if it names it.
fn quality(headers: &HeaderMap, encoding: &str) -> Option<f32> {
    let values = headers.get_all(header::ACCEPT_ENCODING).iter();
    let mut entries =
        values.filter_map(|value| value.to_str().ok()).flat_map(|list| list.split(','));
    entries.find_map(|entry| {
        let (name, parameter) = entry.split_once(';').unwrap_or((entry, "q=1"));
        let (_, weight) = parameter.split_once('=')?;
        if name.trim().eq_ignore_ascii_case(encoding) { weight.trim().parse().ok() } else { None }
    })
}
