//! The proxy against a real API server, judged by real packets. See `docs/testing.md`.
#![cfg(target_os = "linux")]

mod affinity;
mod endpoints;
mod explain;
mod frontends;
mod health;
mod host_ports;
mod isolation;
mod masquerade;
mod restart;
mod retirement;
mod ruleset;
mod scene;
mod udp;
mod upgrade;
mod verdicts;
