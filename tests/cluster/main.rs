//! The agent as a DaemonSet on a real kubelet, containerd and API server. See `tests/lab/README.md`.
#![allow(clippy::unwrap_used)]

mod cdi;
mod chaos;
mod chart;
mod chart_schema;
mod doctor;
mod dra;
mod drop_in;
mod eviction_chart;
mod fabric;
mod host_health;
mod image;
mod joining;
mod kubeconfigs;
mod kubectl_plugin;
mod lab;
mod maintenance;
mod manifests;
mod mindcluster;
mod monitoring;
mod node;
mod observers;
mod old_kubelets;
mod pci;
mod pools;
mod records;
mod recovery;
mod render;
mod runtime;
mod serving;
mod sharing;
mod slow;
mod upgrade;
mod volcano;
