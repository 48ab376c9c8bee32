//! Draws the demo: in place on a terminal, and otherwise as a transcript.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use npu_agent_engine::NodeReader;
use npu_agent_telemetry::status::Status;
use npu_agent_telemetry::status::table::{self, CLEAR_SCREEN};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

const FRAME: Duration = Duration::from_millis(250);
const SETTINGS: &str =
    "Eviction and reset are on, waits are short, and the acceptance test is /bin/true.";
const STORY_LINES: usize = 10;

/// Sends the story's lines to the screen.
pub struct Narrator(pub UnboundedSender<String>);

impl Narrator {
    pub fn say(&self, line: String) {
        // The screen is gone only while the demo stops.
        let _ = self.0.send(line);
    }
}

pub struct Screen {
    title: String,
    footer: String,
}

impl Screen {
    pub fn new(machine: &str, footer: String) -> Self {
        Self {
            title: format!("npu-agent on a simulated {machine}. Ctrl-C stops.\n{SETTINGS}\n"),
            footer,
        }
    }

    pub async fn show(
        self,
        reader: NodeReader,
        mut lines: UnboundedReceiver<String>,
    ) -> Result<()> {
        let Self { title, footer } = self;
        let started = Instant::now();
        let is_terminal = io::stdout().is_terminal();
        let mut story = VecDeque::new();
        let mut frames = tokio::time::interval(FRAME);
        // The part of the transcript that has yet to be printed.
        let mut unprinted = format!("{title}{footer}\n");
        loop {
            tokio::select! {
                Some(line) = lines.recv() => {
                    let line = format!("{:>7.3}s  {line}\n", started.elapsed().as_secs_f64());
                    unprinted += &line;
                    story.push_back(line);
                    if story.len() > STORY_LINES {
                        story.pop_front();
                    }
                }
                _ = frames.tick() => {
                    let status = Status::gather(&reader);
                    let table = table::render(&status);
                    if is_terminal {
                        let story: String = story.iter().map(String::as_str).collect();
                        write!(io::stdout(), "{CLEAR_SCREEN}{title}\n{table}\n{story}\n{footer}")?;
                        unprinted.clear();
                    } else if status.ready && !unprinted.is_empty() {
                        writeln!(io::stdout(), "{unprinted}\n{table}")?;
                        unprinted.clear();
                    }
                }
            }
        }
    }
}
