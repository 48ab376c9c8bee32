//! The agent's end of a probe's socket. It never waits for the probe to read, since a probe may not
//! have started yet, may be frozen, or may itself be waiting to write.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::unix::net;

use npu_agent_engine::clock::uptime;
use npu_agent_model::{Observation, Uptime};
use npu_hal::Health;
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_stream::StreamExt;
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::protocol::Report;

const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// No message is added while this much is unsent. A single message may be larger.
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// Why a command did not reach a probe.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("the driver is not open")]
    DriverNotOpen,
    #[error("the driver's process does not read its commands")]
    NotReading,
    #[error(transparent)]
    Encode(#[from] serde_json::Error),
    #[error(transparent)]
    Write(#[from] io::Error),
}

pub struct Channel {
    reports: FramedRead<OwnedReadHalf, LinesCodec>,
    commands: OwnedWriteHalf,
    /// What the socket had no room for. [`Self::next`] writes it.
    unsent: VecDeque<u8>,
    /// Polls that began before this say nothing about a chip's faults.
    polls_count_from: Uptime,
}

impl Channel {
    pub fn new(socket: net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (reports, commands) = UnixStream::from_std(socket)?.into_split();
        Ok(Self {
            reports: FramedRead::new(reports, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES)),
            commands,
            unsent: VecDeque::new(),
            polls_count_from: Uptime::default(),
        })
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<(), SendError> {
        if self.unsent.len() >= MAX_UNSENT_BYTES {
            return Err(SendError::NotReading);
        }
        self.unsent.extend(serde_json::to_vec(message)?);
        self.unsent.push_back(b'\n');
        Ok(self.write_what_fits()?)
    }

    /// Call this when the probe takes over from another. A poll of its own that began earlier may
    /// lack a fault that the other has reported since. It would end that fault, and the next poll
    /// would count it a second time.
    pub fn distrust_earlier_polls(&mut self) {
        self.polls_count_from = Uptime(uptime());
    }

    /// `None` once the probe has ended, or has sent a line that cannot be parsed. Safe to cancel.
    pub async fn next(&mut self) -> Option<Observation> {
        let line = loop {
            tokio::select! {
                line = self.reports.next() => break line?.ok()?,
                _ = self.commands.writable(), if !self.unsent.is_empty() => {
                    // If the probe has ended, the next read shows that.
                    let _ = self.write_what_fits();
                }
            }
        };
        Some(match serde_json::from_str::<Report>(&line).ok()? {
            (Observation::Health(chip, Ok(Health::Present { .. })), Some(began))
                if began.0 < self.polls_count_from.0 =>
            {
                Observation::Answered(chip)
            }
            (observation, _) => observation,
        })
    }

    fn write_what_fits(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.unsent.is_empty() {
            match self.commands.try_write(self.unsent.make_contiguous()) {
                Ok(written) => {
                    self.unsent.drain(..written);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => outcome = Err(error),
            }
        }
        // This also frees the room that a large configuration took.
        self.unsent = VecDeque::new();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Duration;

    use npu_hal::DeviceId;

    use super::*;

    #[tokio::test]
    async fn a_poll_that_began_before_the_takeover_only_shows_that_the_chip_answers() {
        let (ours, mut theirs) = net::UnixStream::pair().unwrap();
        let mut channel = Channel::new(ours).unwrap();
        let before = uptime() - Duration::from_millis(1);
        channel.distrust_earlier_polls();
        let well = Health::Present { alarm: None, codes: Ok(Vec::new()) };
        for (health, began) in [(well.clone(), before), (Health::Gone, before), (well, uptime())] {
            let health = Observation::Health(DeviceId("chip".into()), Ok(health));
            writeln!(theirs, "{}", serde_json::json!((health, Uptime(began)))).unwrap();
        }
        assert!(matches!(channel.next().await, Some(Observation::Answered(_))));
        assert!(matches!(channel.next().await, Some(Observation::Health(_, Ok(Health::Gone)))));
        assert!(matches!(channel.next().await, Some(Observation::Health(..))));
    }

    #[tokio::test]
    async fn commands_for_a_probe_that_never_reads_are_bounded() {
        let (ours, _theirs) = net::UnixStream::pair().unwrap();
        let mut channel = Channel::new(ours).unwrap();
        channel.send(&"a".repeat(2 * MAX_UNSENT_BYTES)).unwrap();
        assert!(matches!(channel.send(&"b"), Err(SendError::NotReading)));
    }
}
