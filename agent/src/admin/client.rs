//! The command line's end of the admin socket.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::request::Request;

const ANSWER_LIMIT: Duration = Duration::from_secs(20);

pub fn ask<T: DeserializeOwned>(socket: &Path, request: &Request) -> Result<T> {
    let mut stream = UnixStream::connect(socket).with_context(|| {
        format!(
            "cannot reach an agent at {}; run this where it runs, as its user",
            socket.display()
        )
    })?;
    stream.set_read_timeout(Some(ANSWER_LIMIT))?;
    let mut reply = Vec::new();
    writeln!(stream, "{}", serde_json::to_string(request)?)
        .and_then(|()| stream.read_to_end(&mut reply))
        .context("the agent did not answer")?;
    let reply: Result<T, String> = serde_json::from_slice(&reply)
        .context("the agent's answer is cut short or of another version")?;
    reply.map_err(anyhow::Error::msg)
}
