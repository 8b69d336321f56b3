//! The one path matcher. `agent-run why`, the broker and the eBPF programs all walk the same
//! tables with this code, so they cannot disagree.
//!
//! The tables hold a DFA over path bytes. A [`Walk`] feeds a path through it and remembers, for
//! each of the policy's lists, the last entry that matched the path or one of its ancestors.
//! [`Walk::ruling`] then turns those entries into a verdict.

#![no_std]
#![forbid(unsafe_code)]

pub mod event;
mod ruling;
mod table;
mod walk;

pub use ruling::{Access, Ruling};
pub use table::{Cell, Entry, LANES, LISTS, List, Matches, Tables};
pub use walk::Walk;
