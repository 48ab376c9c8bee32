//! The client of the node's container runtime.
//!
//! Whoever can use a runtime's socket is root on the host, so nothing here connects unless the
//! settings name a socket.

mod connection;
mod cri;
mod devices;
mod inspect;
mod listing;

pub use connection::{RuntimeError, Sockets, usual_sockets};
pub use devices::Devices;
pub use listing::{ContainerLister, Listing, RunningContainer};

pub(crate) use connection::MAX_REPLY_BYTES;
pub(crate) use inspect::{OciSpec, SpecNode};
