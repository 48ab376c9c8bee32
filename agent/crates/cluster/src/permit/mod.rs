//! The cluster-wide limits on eviction, which the agents keep among themselves with no controller.
//!
//! A node gets a permit if it holds one of a few Leases ([`slots`]), and work does not have to leave
//! too many nodes at once ([`census`]). Those two modules have the rules, and `task` the requests.

pub mod census;
pub mod slots;
mod task;
#[cfg(test)]
mod tests;

pub(crate) use task::keep_permit;
