//! The text of `/metrics`.
//!
//! A scrape copies what it needs from the engine ([`scrape`]), builds the metric families in
//! sections ([`collector`]), and encodes them with the `prometheus` crate ([`encode`]). No series
//! is kept between scrapes, so none can go stale.
//!
//! To add a metric of the agent's own, declare it in [`series`], and add it in [`own`].

mod alerting;
mod collector;
mod containers;
mod degradation;
mod derived;
mod encode;
mod eviction;
mod families;
mod host;
mod other_devices;
mod own;
mod pcie;
mod process;
mod scrape;
mod series;
mod vendor;

pub(crate) use encode::prepare;
pub use encode::render;
