//! The style and the script, which are embedded in the page.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

pub const STYLE: &str = include_str!("style.css");
pub const SCRIPT: &str = include_str!("refresh.js");

/// The Content-Security-Policy. It allows this style and script and no other, in case escaping
/// ever fails.
pub static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let hash = |source: &str| BASE64_STANDARD.encode(Sha256::digest(source));
    format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        hash(STYLE),
        hash(SCRIPT),
    )
});
