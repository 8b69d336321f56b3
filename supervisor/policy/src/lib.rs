//! Policies: parse, check, compile and explain. Nothing here does more than read files.
//!
//! [`Layers`] is the text of a policy and its parents, checked and joined. [`Policy`] is that text
//! compiled for one [`Context`]: plain data that the sandbox carries out, and that `why` consults.

#![forbid(unsafe_code)]

pub mod after;
mod answer;
mod automaton;
mod builtin;
pub mod content;
mod context;
mod document;
mod edit;
mod env;
mod error;
pub mod exec;
pub mod files;
pub mod git;
pub mod glob;
mod init;
pub mod inside;
pub mod json;
mod judgement;
mod layers;
pub mod learn;
pub mod limits;
mod lint;
pub mod models;
mod money;
mod named;
pub mod net;
mod policy;
mod question;
pub mod quota;
mod reload;
mod resolve;
mod rule;
pub mod secret;
mod text;
pub mod tools;
pub mod view;

pub use agent_run_matcher::Access;
pub use automaton::{Automaton, Lane, Unstored};
pub use context::{Context, DAEMON_RUNTIME, DAEMON_STATE, PROJECT_POLICY, find_workspace};
pub use document::{Approvals, Level, Mode, OnViolation};
pub use edit::add_lines;
pub use error::Error;
pub use init::starter_policy;
pub use judgement::{Action, Judgement, Verdict};
pub use layers::{Layers, Selection, Trust};
pub use money::Money;
pub use policy::Policy;
pub use question::{Expectation, Question, tool_words};
pub use rule::{Key, Origin, Rule};
pub use text::{is_unsafe, printable};

/// A panic ends the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
