//! Draws the demo: in place on a terminal, and otherwise as a transcript.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc::UnboundedReceiver;

use npu_agent_telemetry::status::Status;
use npu_agent_telemetry::status::table::{self, CLEAR_SCREEN};
use npu_agent_engine::NodeReader;

const FRAME: Duration = Duration::from_millis(250);
const STORY_LINES: usize = 8;

pub struct Screen {
    title: String,
    footer: String,
}

impl Screen {
    pub fn new(machine: &str, footer: String) -> Self {
        Self { title: format!("npu-agent on a simulated {machine}. Ctrl-C stops.\n"), footer }
    }

    pub async fn show(self, reader: NodeReader, mut lines: UnboundedReceiver<String>) -> Result<()> {
        let Self { title, footer } = self;
        let (started, live) = (Instant::now(), io::stdout().is_terminal());
        let mut story = VecDeque::new();
        let mut frames = tokio::time::interval(FRAME);
        let mut news = format!("{title}{footer}\n");
        loop {
            tokio::select! {
                Some(line) = lines.recv() => {
                    let line = format!("{:>7.3}s  {line}\n", started.elapsed().as_secs_f64());
                    news += &line;
                    story.push_back(line);
                    story.drain(..story.len().saturating_sub(STORY_LINES));
                }
                _ = frames.tick() => {
                    let status = Status::gather(&reader);
                    let news = if status.ready || live { std::mem::take(&mut news) } else { String::new() };
                    let table = table::render(&status);
                    if live {
                        let story: String = story.iter().map(String::as_str).collect();
                        write!(io::stdout(), "{CLEAR_SCREEN}{title}\n{table}\n{story}\n{footer}")?;
                    } else if !news.is_empty() {
                        writeln!(io::stdout(), "{news}\n{table}")?;
                    }
                }
            }
        }
    }
}
