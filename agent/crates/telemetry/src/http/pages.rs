//! Shares rendered pages among clients, so that the memory for unsent answers does not grow with
//! the number of clients.
//!
//! A request normally gets a page that was begun after it arrived, along with all others that were
//! waiting. Only while slow clients hold several pages does it get the newest of those instead.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use axum::body::Bytes;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::limiter::Slot;

/// While this many pages are unsent, one that is younger than [`REUSE_FOR`] is served again.
const PAGES_BEFORE_REUSE: usize = 2;
const REUSE_FOR: Duration = Duration::from_secs(1);
/// A further page closes the connections that hold the oldest. Because of the reuse, that page is
/// at least 3 s old by then.
const MAX_UNSENT_PAGES: usize = 4;

/// The renderings of one path in one encoding.
#[derive(Default)]
pub struct SharedPages {
    /// The page that waiting requests will get. Its rendering has not begun.
    next: Mutex<Weak<OnceCell<Arc<Page>>>>,
    /// Held while a page is rendered, so that any number of clients cost one thread.
    turn: Arc<tokio::sync::Mutex<()>>,
    downloads: Mutex<Vec<Weak<Download>>>,
}

struct Page {
    bytes: Vec<u8>,
    begun: Instant,
}

/// One answer's body. The connection drops it once the last byte has gone to the kernel.
struct Download {
    page: Arc<Page>,
    connection: Slot,
}

struct DownloadBytes(Arc<Download>);

impl AsRef<[u8]> for DownloadBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0.page.bytes
    }
}

impl SharedPages {
    /// `prepare` runs on the runtime's thread, which also decides health, so it should only copy.
    /// The job that it returns runs on another thread.
    pub async fn get<Job>(
        &self,
        connection: Slot,
        prepare: impl FnOnce() -> Job,
    ) -> io::Result<Bytes>
    where
        Job: FnOnce() -> io::Result<Vec<u8>> + Send + 'static,
    {
        let next = self.join_next();
        let page = next.get_or_try_init(|| self.render(prepare)).await?.clone();
        let download = Arc::new(Download { page, connection });
        lock(&self.downloads).push(Arc::downgrade(&download));
        Ok(Bytes::from_owner(DownloadBytes(download)))
    }

    fn join_next(&self) -> Arc<OnceCell<Arc<Page>>> {
        let mut next = lock(&self.next);
        let page = next.upgrade().unwrap_or_default();
        *next = Arc::downgrade(&page);
        page
    }

    async fn render<Job>(&self, prepare: impl FnOnce() -> Job) -> io::Result<Arc<Page>>
    where
        Job: FnOnce() -> io::Result<Vec<u8>> + Send + 'static,
    {
        let turn = self.turn.clone().lock_owned().await;
        // A request that arrives from now on must get a later page.
        *lock(&self.next) = Weak::new();
        if let Some(page) = self.reuse_or_make_room() {
            return Ok(page);
        }
        let begun = Instant::now();
        let job = prepare();
        // The job owns the turn, since it runs to its end even if the client goes away. It hands
        // the turn back, so that the next page is not begun before this one counts as unsent.
        let (bytes, _turn) = spawn_blocking(move || (job(), turn)).await?;
        Ok(Arc::new(Page { bytes: bytes?, begun }))
    }

    /// Returns the page to serve again, if there should be no new one yet.
    fn reuse_or_make_room(&self) -> Option<Arc<Page>> {
        let mut downloads = lock(&self.downloads);
        downloads.retain(|download| download.strong_count() > 0);
        let unsent: Vec<_> = downloads.iter().filter_map(Weak::upgrade).collect();
        let pages: BTreeSet<_> = unsent.iter().map(|download| download.page.begun).collect();
        let newest = unsent.iter().map(|download| &download.page).max_by_key(|page| page.begun)?;
        if pages.len() >= PAGES_BEFORE_REUSE && newest.begun.elapsed() < REUSE_FOR {
            return Some(newest.clone());
        }
        let too_old = pages.iter().nth_back(MAX_UNSENT_PAGES - 1)?;
        for download in unsent.iter().filter(|download| download.page.begun <= *too_old) {
            download.connection.close();
        }
        None
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
