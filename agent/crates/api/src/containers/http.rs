//! One HTTP/1.1 request on a connection of its own.

use anyhow::{Result, anyhow};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use crate::runtime::MAX_REPLY_BYTES;

/// The caller sets the deadline.
pub async fn request(
    stream: UnixStream,
    method: Method,
    path: &str,
) -> Result<(StatusCode, Bytes)> {
    let request = Request::builder().method(method).uri(path);
    let request = request.header("Host", "localhost").header("Connection", "close");
    let request = request.body(Empty::<Bytes>::new())?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
        Ok((head.status, body.map_err(|error| anyhow!(error))?.to_bytes()))
    };
    // A connection that fails also fails the exchange.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        reply = exchange => reply,
        never = drive => never,
    }
}
