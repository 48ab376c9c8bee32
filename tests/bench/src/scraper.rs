//! Scrapes `/metrics` over one connection that is kept alive, as Prometheus does.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, HOST};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{sleep, sleep_until, timeout};

use crate::node::{Node, PATIENCE};
use crate::samples::Samples;

/// The vendor's exporter refuses an address that comes back within 50 ms.
const PAUSE: Duration = Duration::from_millis(70);
/// One series of each group that is read once a minute.
const SLOWEST_OF_TRAINING: [&str; 6] = [
    "npu_chip_info_hbm_used_memory{",
    "npu_chip_info_hccs_bandwidth_info_total_rx{",
    "npu_chip_info_pcie_rx_p_bw{",
    "npu_chip_info_link_status{",
    "npu_chip_mac_rx_pause_num{",
    "npu_chip_optical_state{",
];
const SLOWEST_OF_INFERENCE: [&str; 1] = ["npu_chip_info_used_memory{"];

#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Plain,
    Gzip,
}

pub struct Scraper {
    connection: SendRequest<String>,
    label: String,
    /// When the last request was sent.
    pub asked: Instant,
}

/// Scrapes as the chart's monitors do, four times a `minute`, and returns after `minutes`.
pub async fn scrape_regularly(node: &Node, minute: Duration, minutes: u32) -> Result<()> {
    let (began, interval) = (Instant::now(), minute / 4);
    for turn in 0..minutes * 4 {
        sleep_until((began + interval * turn + interval / 2).into()).await;
        // Either side may close a connection that is silent for this long.
        Scraper::connect(node).await?.time(Encoding::Gzip, 1).await?;
    }
    sleep_until((began + minute * minutes).into()).await;
    Ok(())
}

impl Scraper {
    /// Waits until the page has the slowest readings of every chip.
    pub async fn ready(node: &Node) -> Result<Self> {
        let spec = node.machine.spec();
        let slowest = if spec.roce { &SLOWEST_OF_TRAINING[..] } else { &SLOWEST_OF_INFERENCE };
        let (mut scraper, began) = (Self::connect(node).await?, Instant::now());
        loop {
            let page = scraper.page().await?;
            let lacking =
                slowest.iter().find(|name| page.matches(*name).count() < spec.chips.len());
            let Some(name) = lacking else { return Ok(scraper) };
            ensure!(began.elapsed() < PATIENCE, "{}: the page lacks {name}", node.label());
        }
    }

    pub async fn connect(node: &Node) -> Result<Self> {
        let began = Instant::now();
        let stream = loop {
            match TcpStream::connect((Ipv4Addr::LOCALHOST, node.port)).await {
                Err(_) if began.elapsed() < PATIENCE => sleep(PAUSE).await,
                outcome => break outcome.with_context(|| node.label())?,
            }
        };
        let (connection, driver) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(Self { connection, label: node.label(), asked: began })
    }

    pub async fn page(&mut self) -> Result<String> {
        Ok(String::from_utf8(self.scrape(Encoding::Plain).await?.1.into())?)
    }

    /// Also gives the bytes in the last answer.
    pub async fn time(&mut self, encoding: Encoding, count: usize) -> Result<(Samples, f64)> {
        let (mut samples, mut size) = (Samples::default(), 0);
        for _ in 0..count {
            let (took, body) = self.scrape(encoding).await?;
            samples.push(took);
            size = body.len();
        }
        Ok((samples, size as f64))
    }

    /// From the request to the last byte of the answer.
    async fn scrape(&mut self, encoding: Encoding) -> Result<(Duration, Bytes)> {
        let gzip = encoding == Encoding::Gzip;
        let request = Request::get("/metrics")
            .header(HOST, "localhost")
            .header(ACCEPT_ENCODING, if gzip { "gzip" } else { "identity" })
            .body(String::new())?;
        sleep(PAUSE).await;
        let exchange = async {
            self.connection.ready().await?;
            self.asked = Instant::now();
            let (head, body) = self.connection.send_request(request).await?.into_parts();
            let body = body.collect().await?;
            let took = self.asked.elapsed();
            ensure!(head.status.is_success(), "the answer is {}", head.status);
            let compressed =
                head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
            ensure!(compressed == gzip, "the answer has the wrong encoding");
            Ok((took, body.to_bytes()))
        };
        let outcome = timeout(PATIENCE, exchange).await.unwrap_or_else(|late| Err(late.into()));
        outcome.with_context(|| format!("{}: cannot scrape", self.label))
    }
}
