//! The HTTP server: compression, TLS, and clients that are many or slow.

use std::fs;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::certificates::{Authority, Pair};
use crate::node::{BINARY, Node, PATIENCE, SERVER, eventually, text};
use crate::page::Page;

/// The cap on connections. `start` allows twice as many open files, so that both limits meet.
const SEATS: usize = 80;
const TLS: [&str; 2] = ["--tls-cert-file=tls.crt", "--tls-key-file=tls.key"];
const CLIENT_CA: &str = "--tls-client-ca-file=ca.crt";
const SCRAPE: &str = "GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n";
const HALF_A_REQUEST: &str = "GET /metrics HTTP/1.0\r\n";

struct Reply {
    status: u16,
    head: String,
    body: Vec<u8>,
}

/// Sends `request` and reads until the connection closes.
async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &str,
) -> io::Result<Reply> {
    stream.write_all(request.as_bytes()).await?;
    let mut bytes = Vec::new();
    // A refusal may be followed by a reset.
    let ended = timeout(PATIENCE, stream.read_to_end(&mut bytes)).await.unwrap();
    let Some(end) = bytes.windows(4).position(|window| window == b"\r\n\r\n") else {
        return Err(ended.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
    };
    let head = text(&bytes[..end]);
    Ok(Reply { status: head[9..12].parse().unwrap(), head, body: bytes.split_off(end + 4) })
}

async fn connect(address: SocketAddr) -> TcpStream {
    timeout(PATIENCE, TcpStream::connect(address)).await.unwrap().unwrap()
}

async fn http(address: SocketAddr, path: &str, headers: &str) -> Reply {
    let request = format!("GET {path} HTTP/1.0\r\n{headers}\r\n");
    exchange(connect(address).await, &request).await.unwrap()
}

async fn handshake(address: SocketAddr, client: &TlsConnector) -> io::Result<TlsStream<TcpStream>> {
    let stream = client.connect("localhost".try_into().unwrap(), connect(address).await);
    timeout(PATIENCE, stream).await.unwrap()
}

/// The status, or `None` if TLS failed.
async fn https(address: SocketAddr, client: &TlsConnector, path: &str) -> Option<u16> {
    let stream = handshake(address, client).await.ok()?;
    Some(exchange(stream, &format!("GET {path} HTTP/1.0\r\n\r\n")).await.ok()?.status)
}

async fn served_to(address: SocketAddr, client: &TlsConnector) {
    eventually("a page", async || {
        https(address, client, "/metrics").await.filter(|code| *code == 200)
    })
    .await;
}

async fn start(node: &mut Node, flags: &[&str]) -> SocketAddr {
    // These tests together hold more sockets than the usual soft limit allows.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let mut limited = node.wrapped("prlimit");
    limited.arg(format!("--nofile={}", 2 * SEATS)).args([BINARY, "run", "--log-level=debug"]);
    node.agent = Some(node.spawn(limited.args(flags)));
    node.unhealthy(&[]).await;
    node.status().await["http_address"].as_str().unwrap().parse().unwrap()
}

async fn logged(node: &Node, words: &str, times: usize) {
    eventually(words, async || (node.log().matches(words).count() >= times).then_some(())).await;
}

fn install(node: &Node, folder: &str, pair: &Pair) {
    fs::create_dir_all(node.path(folder)).unwrap();
    fs::write(node.path(folder).join("tls.crt"), &pair.cert).unwrap();
    fs::write(node.path(folder).join("tls.key"), &pair.key).unwrap();
}

async fn stall(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let mut streams = Vec::new();
    for _ in 0..count {
        let mut stream = connect(address).await;
        stream.write_all(HALF_A_REQUEST.as_bytes()).await.unwrap();
        streams.push(stream);
    }
    streams
}

fn is_whole(page: &[u8]) -> bool {
    Page::parse(&text(page)).node("machine_npu_nums") == Some(8.0)
}

#[tokio::test]
async fn the_page_is_compressed_only_for_those_who_accept_it() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    for accepted in ["gzip", "br, GZIP;q=0.5", "identity;q=0.5, gzip"] {
        let reply = http(address, "/metrics", &format!("Accept-Encoding: {accepted}\r\n")).await;
        assert!(reply.head.contains("content-encoding: gzip"), "{accepted}: {}", reply.head);
        let mut page = Vec::new();
        flate2::read::GzDecoder::new(&reply.body[..]).read_to_end(&mut page).unwrap();
        assert!(is_whole(&page) && reply.body.len() < page.len() / 2);
    }
    for headers in [
        "",
        "Accept-Encoding: gzip;q=0\r\n",
        "Accept-Encoding: br\r\n",
        "Accept-Encoding: gzip;q=0.5, identity\r\n",
    ] {
        let reply = http(address, "/metrics", headers).await;
        assert!(!reply.head.contains("content-encoding") && is_whole(&reply.body), "{headers}");
    }
}

#[tokio::test]
async fn more_scrapers_than_the_cap_are_all_served() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let mut scrapers = JoinSet::new();
    for _ in 0..SEATS + 50 {
        // Blocking calls leave no pause between connecting and asking.
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        io::Write::write_all(&mut stream, b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.set_nonblocking(true).unwrap();
        scrapers.spawn(exchange(TcpStream::from_std(stream).unwrap(), ""));
    }
    for reply in scrapers.join_all().await {
        assert!(is_whole(&reply.unwrap().body));
    }
}

#[tokio::test]
async fn at_the_cap_the_oldest_connection_of_the_busiest_address_makes_way() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let elsewhere = TcpSocket::new_v4().unwrap();
    elsewhere.bind("127.0.0.2:0".parse().unwrap()).unwrap();
    let elsewhere = elsewhere.connect(address).await.unwrap();
    let mut stalled = stall(address, SEATS + 20).await;

    assert_eq!(http(address, "/healthz", "").await.status, 200);
    assert!(is_whole(&http(address, "/metrics", "").await.body));
    assert!(!node.log().contains("idle or slow"), "room was made only by a time-out");
    assert!(exchange(stalled.remove(0), "\r\n").await.is_err());
    assert_eq!(exchange(stalled.pop().unwrap(), "\r\n").await.unwrap().status, 200);
    assert_eq!(exchange(elsewhere, "GET /metrics HTTP/1.0\r\n\r\n").await.unwrap().status, 200);
}

#[tokio::test]
async fn clients_that_never_pause_do_not_keep_others_out() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let mut greedy = JoinSet::new();
    for _ in 0..SEATS {
        let mut stream = connect(address).await;
        stream.write_all(SCRAPE.repeat(500).as_bytes()).await.unwrap();
        greedy.spawn(async move { tokio::io::copy(&mut stream, &mut tokio::io::sink()).await });
    }
    assert_eq!(http(address, "/healthz", "").await.status, 200);
    node.mock("raise 3 80E01801").await;
    node.unhealthy(&[3]).await;
}

#[tokio::test]
async fn a_stall_in_the_handshake_the_request_or_the_download_ends_the_connection() {
    let (mut node, authority) = (Node::new(SERVER), Authority::new("servers"));
    install(&node, "", &authority.issue());
    let (address, client) = (start(&mut node, &TLS).await, authority.client(None));
    let silent = connect(address).await;
    let mut unfinished = handshake(address, &client).await.unwrap();
    unfinished.write_all(HALF_A_REQUEST.as_bytes()).await.unwrap();
    let mut deaf = handshake(address, &client).await.unwrap();
    deaf.write_all(SCRAPE.repeat(1000).as_bytes()).await.unwrap();

    assert_eq!(https(address, &client, "/metrics").await, Some(200));
    assert!(exchange(silent, "").await.is_err());
    assert!(exchange(unfinished, "").await.is_err());
    logged(&node, "closed an idle or slow connection", 3).await;
    let received = exchange(deaf, "").await.map(|reply| text(&reply.body)).unwrap_or_default();
    assert!(received.matches("200 OK").count() < 999, "the download never stalled");
}

/// Asks for more than the kernel's buffers hold, and never reads.
async fn never_read(address: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = timeout(PATIENCE, socket.connect(address)).await.unwrap().unwrap();
    stream.write_all(SCRAPE.repeat(4).as_bytes()).await.unwrap();
    stream
}

#[tokio::test]
async fn clients_that_never_read_are_dropped_and_others_are_served() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let mut deaf = Vec::new();
    for _ in 0..4 * SEATS {
        deaf.push(never_read(address).await);
    }
    assert_eq!(http(address, "/healthz", "").await.status, 200);
    assert!(is_whole(&http(address, "/metrics", "").await.body));
    logged(&node, "evicted a connection", SEATS).await;
    node.succeed("cordon 3").await;
    node.unhealthy(&[3]).await;
    node.metrics_when("news", |page| page.chip("npu_agent_chip_offered", 3) == Some(0.0)).await;
    assert!(!node.log().contains("idle or slow"), "room was made only by a time-out");
}

#[tokio::test]
async fn clients_that_never_read_share_pages_and_lose_the_oldest() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let first = never_read(address).await;
    let mut later = Vec::new();
    while !node.log().contains("held an old page") {
        assert!(later.len() < SEATS - 2, "every client keeps its page");
        let stream = never_read(address).await;
        timeout(PATIENCE, stream.readable()).await.unwrap().unwrap();
        later.push(stream);
        // This sets the pace of new clients. Nothing waits on it.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let received = exchange(first, "").await.map(|reply| text(&reply.body)).unwrap_or_default();
    assert!(received.matches("200 OK").count() < 3, "the first client was served to the end");
    assert!(is_whole(&http(address, "/metrics", "").await.body));
}

#[tokio::test]
async fn oversized_and_malformed_requests_are_refused() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let cookie = |bytes| format!("Cookie: {}\r\n", "a".repeat(bytes));
    assert_eq!(http(address, "/metrics", &cookie(33_000)).await.status, 431);
    assert_eq!(exchange(connect(address).await, "\x16\x03\r\n\r\n").await.unwrap().status, 400);
    assert_eq!(http(address, "/metrics", &cookie(30_000)).await.status, 200);
}

#[tokio::test]
async fn running_out_of_files_neither_ends_nor_blocks_the_server() {
    let mut node = Node::new(SERVER);
    let address = start(&mut node, &[]).await;
    let pid = format!("--pid={}", node.pid());
    assert!(node.wrapped("prlimit").args([&pid, "--nofile=64"]).status().await.unwrap().success());
    let _stalled = stall(address, 100).await;
    logged(&node, "cannot accept a connection", 1).await;
    assert!(is_whole(&http(address, "/metrics", "").await.body));
    assert!(!node.log().contains("idle or slow"), "room was made only by a time-out");
}

#[tokio::test]
async fn a_swapped_secret_is_served_and_a_bad_one_is_not() {
    let (mut node, old, new) = (Node::new(SERVER), Authority::new("old"), Authority::new("new"));
    let publish = |node: &Node, version: &str, pair: &Pair| {
        install(node, version, pair);
        symlink(version, node.path("..data_tmp")).unwrap();
        fs::rename(node.path("..data_tmp"), node.path("..data")).unwrap();
    };
    publish(&node, "..first", &old.issue());
    for name in ["tls.crt", "tls.key"] {
        symlink(format!("..data/{name}"), node.path(name)).unwrap();
    }
    let address = start(&mut node, &TLS).await;
    assert_eq!(https(address, &new.client(None), "/metrics").await, None);
    assert!(exchange(connect(address).await, SCRAPE).await.is_err(), "plain HTTP was served");

    let Pair { cert, key } = new.issue();
    let bad = [
        ("cut short", Pair { cert: cert[..200].to_owned(), key: key.clone() }),
        ("not a usable pair", Pair { cert: cert.clone(), key: new.issue().key }),
        ("no unencrypted PEM private key", Pair { cert: cert.clone(), key: String::new() }),
    ];
    for (why, pair) in bad {
        publish(&node, why, &pair);
        logged(&node, why, 1).await;
        assert_eq!(https(address, &old.client(None), "/metrics").await, Some(200), "{why}");
    }
    let established = handshake(address, &old.client(None)).await.unwrap();
    publish(&node, "..last", &Pair { cert, key });
    served_to(address, &new.client(None)).await;
    assert_eq!(https(address, &old.client(None), "/metrics").await, None);
    assert_eq!(exchange(established, "GET /metrics HTTP/1.0\r\n\r\n").await.unwrap().status, 200);
    assert_eq!(node.log().matches("keeping the last good TLS files").count(), 3);
}

#[tokio::test]
async fn only_the_probes_need_no_client_certificate() {
    let (mut node, servers) = (Node::new(SERVER), Authority::new("servers"));
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    install(&node, "", &servers.issue());
    fs::write(node.path("ca.crt"), ours.pem()).unwrap();
    let address = start(&mut node, &[TLS[0], TLS[1], CLIENT_CA]).await;
    let anonymous = servers.client(None);
    let (known, stranger) =
        (servers.client(Some(&ours.issue())), servers.client(Some(&theirs.issue())));

    for path in ["/healthz", "/readyz", "/healthz?verbose"] {
        eventually(path, async || {
            https(address, &anonymous, path).await.filter(|code| *code == 200)
        })
        .await;
    }
    for path in ["/metrics", "/", "/unknown", "/healthz/../metrics", "/metrics?/healthz"] {
        assert_eq!(https(address, &anonymous, path).await, Some(403), "{path}");
    }
    assert_eq!(https(address, &known, "/metrics").await, Some(200));
    assert_eq!(https(address, &stranger, "/metrics").await, None);

    fs::write(node.path("ca.crt"), theirs.pem()).unwrap();
    served_to(address, &stranger).await;
    assert_eq!(https(address, &known, "/metrics").await, None, "an old session was resumed");
}

#[tokio::test]
async fn pem_from_windows_is_read() {
    let (mut node, authority) = (Node::new(SERVER), Authority::new("both"));
    let windows = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    let pair = authority.issue();
    install(&node, "", &Pair { cert: windows(&pair.cert), key: windows(&pair.key) });
    fs::write(node.path("ca.crt"), windows(&authority.pem())).unwrap();
    let address = start(&mut node, &[TLS[0], TLS[1], CLIENT_CA]).await;
    assert_eq!(https(address, &authority.client(Some(&pair)), "/metrics").await, Some(200));
}

#[tokio::test]
async fn bad_tls_settings_stop_the_start_and_say_why() {
    let (node, authority) = (Node::new(SERVER), Authority::new("servers"));
    install(&node, "", &authority.issue());
    install(&node, "other", &authority.issue());
    let [cert, key] = TLS;
    for (flags, why) in [
        (&[cert][..], "tls-cert-file needs tls-key-file"),
        (&[key], "tls-key-file needs tls-cert-file"),
        (&[CLIENT_CA], "tls-client-ca-file needs tls-cert-file and tls-key-file"),
        (&[cert, key, CLIENT_CA], "tls-client-ca-file ca.crt: No such file"),
        (&["--tls-cert-file=tls.key", key], "tls-cert-file tls.key: it holds no PEM certificate"),
        (&[cert, "--tls-key-file=other"], "tls-key-file other: Is a directory"),
        (&[cert, "--tls-key-file=other/tls.key"], "other/tls.key are not a usable pair"),
    ] {
        let error = node.fail(&format!("run {}", flags.join(" "))).await;
        assert!(error.contains(why), "{error}");
    }
}
