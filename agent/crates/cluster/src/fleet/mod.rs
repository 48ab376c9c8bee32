//! The state of every node's chips, from the objects in the API server.
//!
//! A node's facts come from the agent's summary annotation. Under the vendor's plugin, or an agent
//! that writes no summary, they are inferred from the other objects.

mod agent;
mod gather;
mod holders;
mod ids;
mod inferred;
mod list;
mod member;
mod node;
mod report;

pub use agent::{Agent, AgentState};
pub use gather::{Fleet, Selection, gather};
pub use ids::is_ascend_resource;
pub use member::Member;
pub use node::NodeState;
pub use report::Fault;

pub use crate::summary::{Reason, Resource};
