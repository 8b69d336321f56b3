//! One run, from launch to exit.
//!
//! The main thread starts the sandbox and then tends its signals and terminal. A second thread
//! hears what the broker reports and runs the gateway. A third writes the record. Others take orders,
//! and hear the eBPF programs.

mod approvals;
mod book;
mod cage;
mod compiled;
mod connection;
mod control;
mod decider;
mod doctor;
mod events;
mod inquiries;
mod launch;
mod link;
mod listeners;
mod mcp;
mod observer;
mod prompt;
mod publish;
#[allow(unsafe_code)]
mod readiness;
mod recipe;
mod reload;
mod scribe;
mod supervise;
mod terminal;
mod watch;

use std::ffi::OsString;
use std::sync::Arc;

use agent_run_policy::{Layers, Policy};
use anyhow::{Result, bail};

pub use agent_run_sandbox::{User, override_own_permissions};
pub use control::user_name;
pub use decider::{Choice, Kind};
pub use doctor::{Finding, examine};
pub use recipe::{Recipe, trust};
pub use scribe::{Denial, Summary};
pub use supervise::Ending;

use decider::NoEbpf;
use launch::attempt;
use link::Offer;

/// The status of a run that `agent-run` itself failed.
pub const FAILED: i32 = 125;

pub struct Request {
    pub recipe: Recipe,
    pub layers: Layers,
    pub policy: Arc<Policy>,
    pub command: Vec<OsString>,
    pub name: Option<String>,
    pub decider: Choice,
    /// Whether changes to the workspace wait for a person.
    pub review: bool,
    /// Whether the command is an MCP server, whose messages are to be judged.
    pub mcp: bool,
}

pub struct Outcome {
    pub id: String,
    pub ending: Ending,
    pub summary: Summary,
}

/// Runs the command to its end. The caller has one thread, and has made the state directory.
pub fn run(request: &Request) -> Result<Outcome> {
    for unstored in &request.policy.files.automaton.unstored {
        _ = compiled::store(unstored)
            .inspect_err(|error| log::info!("cannot cache the compiled policy: {error}"));
    }
    let offer = find_daemon(&request.policy)?;
    match attempt(request, request.decider.given(offer.as_ref()), offer) {
        Err(error) if request.decider == Choice::Auto && error.is::<NoEbpf>() => {
            log::info!("using the broker: {error:#}");
            attempt(request, Kind::Broker, find_daemon(&request.policy)?)
        }
        outcome => outcome,
    }
}

fn find_daemon(policy: &Policy) -> Result<Option<Offer>> {
    match (Offer::find()?, &policy.requires_daemon) {
        (None, Some(origin)) => bail!(
            "{origin}: the daemon is required, and is not running; as root, run `systemctl start agent-run.socket`"
        ),
        (offer, _) => Ok(offer),
    }
}
