//! The HTTP routes.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::facts::Facts;
use super::golden;
use crate::node::*;

/// The status code and the content type.
async fn describe_reply(address: &str, request: &str) -> String {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = String::new();
    timeout(PATIENCE, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
    let code = reply.split(' ').nth(1).unwrap();
    let content_type = reply.lines().find_map(|line| line.strip_prefix("content-type: "));
    format!("{request}: {code}, {}", content_type.unwrap_or("no content type"))
}

#[tokio::test]
async fn routes_keep_their_status_codes_and_content_types() {
    let node = Node::running("atlas-300v", &[]).await;
    let status = node.status().await;
    let address = status["http_address"].as_str().unwrap();
    golden::check("routes.txt", async || {
        let mut facts = Facts::new();
        for method in ["GET", "HEAD", "POST"] {
            for path in ["/", "/metrics", "/healthz", "/readyz", "/unknown"] {
                facts.insert(describe_reply(address, &format!("{method} {path}")).await);
            }
        }
        facts
    })
    .await;
}
