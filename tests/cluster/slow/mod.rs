//! The tests that only `.ci/full` runs, apart from chaos, old kubelets and the upgrade.
