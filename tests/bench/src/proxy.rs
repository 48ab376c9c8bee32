//! Requests to the lab's API server through `kubectl proxy`, for more objects than kubectl could
//! create one by one.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

const SOCKET: &str = "/run/lab/proxy.sock";

/// Ends the proxy when dropped.
pub struct Proxy {
    _process: Child,
}

pub struct Connection(SendRequest<String>);

impl Proxy {
    pub async fn start() -> Result<Self> {
        let mut command = Command::new("kubectl");
        command.args(["proxy", "--unix-socket", SOCKET]).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().context("cannot run kubectl")?;
        let output = BufReader::new(process.stdout.as_mut().context("no output")?);
        output.lines().next_line().await?.context("kubectl proxy ended")?;
        Ok(Self { _process: process })
    }

    pub async fn connect(&self) -> Result<Connection> {
        let stream = TokioIo::new(UnixStream::connect(SOCKET).await?);
        let (sender, connection) = handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Connection(sender))
    }
}

impl Connection {
    pub async fn get(&mut self, path: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.send(Method::GET, path, String::new()).await?)?)
    }

    /// Returns the answer's body. A patch is a merge patch.
    pub async fn send(&mut self, method: Method, path: &str, body: String) -> Result<Vec<u8>> {
        let is_patch = method == Method::PATCH;
        let format = if is_patch { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(method).uri(path);
        let request = request.header("host", "localhost").header("content-type", format);
        self.0.ready().await?;
        let response = self.0.send_request(request.body(body)?).await?;
        let status = response.status();
        let answer = response.collect().await?.to_bytes();
        ensure!(status.is_success(), "{path}: {}", String::from_utf8_lossy(&answer));
        Ok(answer.into())
    }
}
