//! What the host's git would run, and how to let a run use git without choosing that.

pub mod config;
mod harmless;
mod repository;
mod vet;

pub(crate) use repository::{Repository, read_small};
pub use vet::{ControlFile, Vetting};
