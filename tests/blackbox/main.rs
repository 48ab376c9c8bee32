//! The real binary, between the mock's real `libdcmi.so` and a simulated kubelet. Needs no root.
//!
//! A name that starts like `k1_` is the test of that row of `docs/failures.md`.
#![allow(clippy::unwrap_used)]

mod absent_api;
mod allocation;
mod api_server;
mod browser;
mod cdi;
mod certificates;
mod cleanup;
mod command_line;
mod control;
mod control_characters;
mod discovery;
mod doctor;
mod dra;
mod driver_errors;
mod drop_in;
mod events;
mod fabric;
mod health;
mod host_files;
mod host_health;
mod lost_chips;
mod mcu;
mod memory;
mod metrics;
mod modes;
mod node;
mod out_of_band;
mod overview;
mod own_metrics;
mod page;
mod pci;
mod placement;
mod policy;
mod problems;
mod record;
mod registration;
mod released;
mod repair;
mod serving;
mod sharing;
mod sharing_outputs;
mod silent_clients;
mod slow_driver;
mod standalone;
mod stress;
mod stuck_files;
mod suspicion;
mod vendor_metrics;
mod vnpu;
