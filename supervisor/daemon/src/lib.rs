//! The root service and its protocol, and what else takes privilege: eBPF programs and cgroups.
//! A supervisor that has the privilege itself uses those directly.

pub mod archive;
pub mod cgroup;
pub mod kernel;
pub mod process;
pub mod protocol;
mod service;
pub mod units;
mod wire;

pub use service::{Endpoint, Settings, serve, unload};
pub use wire::{ControlSocket, Refused, Wire};
