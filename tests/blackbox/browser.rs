//! Headless Chromium, driven through the `chromedriver` on `PATH`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::node::{PATIENCE, eventually};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage";

pub const PHONE_WIDTH: u64 = 360;

pub struct Browser {
    driver: Child,
    port: u16,
    /// What the path of each command starts with.
    prefix: String,
    dir: tempfile::TempDir,
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let driver = Command::new("chromedriver")
            .arg("--port=0")
            .env("TMPDIR", dir.path())
            .stdout(fs::File::create(&log).unwrap())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("chromedriver must be on PATH");
        let mut browser = Self { driver, port: 0, prefix: "/session".to_owned(), dir };
        browser.port = eventually("chromedriver's port", async || {
            let log = fs::read_to_string(&log).ok()?;
            log.split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        })
        .await;

        let mut flags: Vec<_> = FLAGS.split(' ').collect();
        // Chromium refuses to start as root with its sandbox.
        let root = browser.dir.path().metadata().unwrap().uid() == 0;
        flags.extend(root.then_some("--no-sandbox"));
        let wanted = json!({ "alwaysMatch": { "goog:chromeOptions": { "args": flags } } });
        let started = browser.post("", json!({ "capabilities": wanted })).await;
        browser.prefix = format!("/session/{}", started["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": url })).await;
        browser
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return {expression}");
        self.post("/execute/sync", json!({ "script": script, "args": [] })).await
    }

    /// Shows the page as a narrow phone in dark mode would.
    pub async fn become_dark_phone(&self) {
        let screen =
            json!({ "width": PHONE_WIDTH, "height": 740, "deviceScaleFactor": 1, "mobile": true });
        let dark = json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] });
        for (command, params) in [("setDeviceMetricsOverride", screen), ("setEmulatedMedia", dark)]
        {
            let body = json!({ "cmd": format!("Emulation.{command}"), "params": params });
            self.post("/goog/cdp/execute", body).await;
        }
    }

    /// Waits until a visible element that matches `selector` has these words.
    pub async fn shows(&self, selector: &str, words: &str) {
        let look = format!(
            "[...document.querySelectorAll({})]\
             .some(it => it.checkVisibility() && it.innerText.includes({}))",
            json!(selector),
            json!(words),
        );
        let seen = async || (self.evaluate(&look).await == true).then_some(());
        eventually(&format!("{words:?} in {selector}"), seen).await;
    }

    async fn post(&self, command: &str, body: Value) -> Value {
        let body = body.to_string();
        let request = format!(
            "POST {}{command} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {}\r\n\r\n{body}",
            self.prefix,
            body.len(),
        );
        // A cold start of Chromium is slow.
        let mut reply = timeout(PATIENCE * 3, exchange(self.port, &request)).await.unwrap();
        assert!(reply["value"]["error"].is_null(), "{request}: {reply}");
        reply["value"].take()
    }
}

/// Chromedriver leaves the connection open, so the reply is read by its length.
async fn exchange(port: u16, request: &str) -> Value {
    let mut stream = BufReader::new(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut body = Vec::new();
    loop {
        let mut line = String::new();
        stream.read_line(&mut line).await.unwrap();
        match line.to_lowercase().strip_prefix("content-length:") {
            Some(length) => body.resize(length.trim().parse().unwrap(), 0),
            None if line.trim().is_empty() => break,
            None => {}
        }
    }
    stream.read_exact(&mut body).await.unwrap();
    serde_json::from_slice(&body).unwrap()
}

impl Drop for Browser {
    /// Ends the whole group, since Chromium would outlive its driver.
    fn drop(&mut self) {
        if let Some(pid) = self.driver.id() {
            let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }
}
