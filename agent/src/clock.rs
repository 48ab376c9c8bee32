//! The real clock, in the core's terms.

use std::time::{Instant, SystemTime};

use crate::core::{Moment, Stamp};

#[derive(Clone, Copy)]
pub struct Clock {
    origin: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { origin: Instant::now() }
    }

    pub fn now(self) -> Stamp {
        Stamp { at: Moment::default() + self.origin.elapsed(), wall: SystemTime::now() }
    }

    pub async fn reach(self, moment: Option<Moment>) {
        match moment {
            Some(moment) => tokio::time::sleep(moment.since(self.now().at)).await,
            None => std::future::pending().await,
        }
    }
}
