//! What goes up around every run, whichever decider it has.

pub mod identity;
pub mod landlock;
pub mod mounts;
pub mod network;
pub mod root;
pub mod terminal;
