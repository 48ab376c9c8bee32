//! The tests that only `.ci/full` runs, apart from chaos, old kubelets and the upgrade.

mod eviction_limits;
mod eviction_policy;
mod many_agents;
