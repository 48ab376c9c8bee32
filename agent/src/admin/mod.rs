//! The socket through which the command line reaches a running agent: one line of JSON each way.

mod client;
mod pause;
mod request;
mod server;

pub use client::ask;
pub use request::Request;
pub use server::Server;
