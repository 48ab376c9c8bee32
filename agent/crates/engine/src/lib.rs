//! The task that owns the core, the ways to reach it, and what feeds it: the store and the policy.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod activity;
pub mod atomic_file;
mod backoff;
mod blocking;
pub mod clock;
mod command_text;
mod container_log;
mod decision;
mod derived;
mod handle;
mod lease_call;
mod log;
pub mod policy;
mod problems;
mod reader;
mod shown;
pub mod store;
mod task;
pub mod text_file;
pub mod watched_files;

pub use activity::{Counters, Registration, TaskActivity};
pub use backoff::Backoff;
pub use blocking::{BlockingError, BlockingWorker};
pub use decision::Decision;
pub use derived::DerivedMetrics;
pub use handle::{EngineError, EngineHandle};
pub use lease_call::LeaseCall;
pub use problems::{
    DriverProblem, ProblemKind, ProblemReporter, Problems, ScopedReporter, events_off,
};
pub use reader::{IDLE, NodeReader};
pub use shown::{RuntimeHolder, ShownSnapshot};
pub use task::{Engine, EngineConfig, Links};
