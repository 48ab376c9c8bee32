//! Publishing on a watch channel.

use tokio::sync::watch;

/// Wakes the receivers only if `value` differs from the one that they have.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|known| {
        let changed = *known != value;
        *known = value;
        changed
    });
}
