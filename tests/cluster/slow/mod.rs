//! The tests that only `.ci/full` runs, apart from chaos, old kubelets and the upgrade.

mod containers;
mod eviction_limits;
mod eviction_policy;
mod eviction_workloads;
mod many_agents;
mod rollback;
