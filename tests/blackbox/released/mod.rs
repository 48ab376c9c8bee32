//! What users and their scripts saw in the released build must still be there. See `README.md`.

mod commands;
mod events;
mod facts;
mod fixed_api;
mod golden;
mod help;
mod routes;
mod scenarios;
mod state;
