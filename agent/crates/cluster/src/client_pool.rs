//! Shares a few connections among watches whose number has no fixed bound.

use std::sync::{Arc, Weak};

use kube::Client;
use npu_agent_api::Api;
use tokio::sync::Mutex;

/// A server may allow only 100 requests at once on a connection.
const WATCHES_PER_CLIENT: usize = 90;

#[derive(Clone, Default)]
pub struct ClientPool(Arc<Mutex<Vec<Weak<Client>>>>);

impl ClientPool {
    /// A client with room for one more watch. Keep the `Arc` for as long as the watch runs, since
    /// its count is the number of watches. A connection closes with its last watch.
    pub async fn take(&self, api: &Api) -> Arc<Client> {
        let mut clients = self.0.lock().await;
        clients.retain(|client| client.strong_count() > 0);
        let with_room = clients.iter().find(|client| client.strong_count() < WATCHES_PER_CLIENT);
        if let Some(client) = with_room.and_then(Weak::upgrade) {
            return client;
        }
        let client = Arc::new(api.separate_client().await);
        clients.push(Arc::downgrade(&client));
        client
    }
}
