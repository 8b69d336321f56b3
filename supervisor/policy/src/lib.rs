//! Policies: parse, check, compile and explain. Nothing here does more than read files.
//!
//! [`Layers`] is the text of a policy and its parents, checked and joined. [`Policy`] is that text
//! compiled for one [`Context`]: plain data that the sandbox carries out, and that `why` consults.

#![forbid(unsafe_code)]

mod automaton;
pub mod content;
mod context;
mod document;
mod env;
mod error;
pub mod exec;
pub mod files;
pub mod git;
pub mod glob;
mod init;
mod judgement;
mod layers;
mod lint;
pub mod net;
mod policy;
mod question;
pub mod quota;
mod resolve;
mod rule;
pub mod secret;
mod text;
pub mod view;

pub use agent_run_matcher::Access;
pub use automaton::{Automaton, Unstored};
pub use context::{Context, PROJECT_POLICY, find_workspace};
pub use document::{Mode, OnViolation};
pub use error::Error;
pub use init::starter_policy;
pub use judgement::{Action, Judgement};
pub use layers::{Layers, Selection, Trust};
pub use policy::Policy;
pub use question::{Expectation, Question};
pub use rule::{Key, Origin, Rule};
pub use text::{is_unsafe, printable};
