//! `agent-run -- COMMAND`

use std::ffi::OsString;
use std::sync::Arc;

use agent_run_runner::{Denial, Ending, FAILED, Outcome, Recipe, Request};
use anyhow::Result;
use nix::sys::signal::{SIGTERM, SigSet, raise};

use crate::args::Options;
use crate::output::{count, explanation, tell};
use crate::review::{self, Fate};
use crate::setting::recipe;

const MAX_LISTED: usize = 10;
const MAX_TARGET: usize = 200;

const AUDIT: &str = "agent-run: audit mode: what the rules would deny is let through, and recorded. These walls \
    remain: paths that nothing grants stay hidden, read-only grants stay read-only, and credentials, the record, \
    the host's policy and the host's sockets and private networks stay out of reach.";

pub fn run(options: &Options, command: Vec<OsString>, mcp: bool) -> Result<i32> {
    let outcome = confine(options, recipe(options)?, command, mcp)?;
    if !options.quiet {
        tell(&summary(&outcome));
    }
    if options.service && matches!(outcome.ending, Ending::Killed { .. }) {
        let directory = std::env::var_os("RUNTIME_DIRECTORY");
        _ = directory.map(|it| {
            std::fs::write(std::path::Path::new(&it).join(agent_run_daemon::units::KILLED), "")
        });
        // No command can end us by this signal, which we pass on. The unit is told not to restart after it.
        _ = SigSet::from(SIGTERM).thread_unblock().and_then(|()| raise(SIGTERM));
    }
    conclude(options, &outcome)
}

/// Deals with the changes that the run has held, if any, and returns its status.
pub fn conclude(options: &Options, outcome: &Outcome) -> Result<i32> {
    let fate = match outcome.ending.status() {
        0 if options.apply_on_success => Fate::Apply,
        _ if options.apply_on_success => Fate::Discard,
        _ if options.review => Fate::Keep,
        status => return Ok(status),
    };
    Ok(if review::conclude_apart(&outcome.id, fate)? { outcome.ending.status() } else { FAILED })
}

pub fn confine(
    options: &Options,
    recipe: Recipe,
    command: Vec<OsString>,
    mcp: bool,
) -> Result<Outcome> {
    // Before the policy is compiled, which hides this directory if it is there.
    agent_run_recorder::Record::prepare(&recipe.context.state_dir)?;
    let (policy, layers) = recipe.trusted_policy()?;
    if policy.audits() && !recipe.selection.learning {
        tell(&[AUDIT.into()]);
    }
    let review = options.review || options.apply_on_success;
    review.then(|| review::warn_of_the_rest(&policy));
    let outcome = agent_run_runner::run(&Request {
        review,
        policy: Arc::new(policy),
        name: options.name.clone(),
        decider: options.decider.into(),
        recipe,
        layers,
        command,
        mcp,
    })?;
    let why = match &outcome.ending {
        Ending::Exited(_) => return Ok(outcome),
        Ending::Violation(_) => {
            "killed the run at its first violation, as on_violation asks".into()
        }
        Ending::Killed { by } => format!("{by} killed the run"),
        Ending::Limit(reached) => format!("ended the run: {} ({})", reached.reason, reached.rule),
    };
    tell(&[format!("agent-run: {why}")]);
    Ok(outcome)
}

fn summary(Outcome { id, summary, .. }: &Outcome) -> Vec<String> {
    let mut lines = Vec::new();
    if !summary.consumption.is_nothing() {
        lines.push(format!("agent-run: {}", summary.consumption));
    }
    if summary.denied > 0 {
        lines.push(format!(
            "agent-run: {}; `agent-run log {id}` shows the whole run",
            count(summary.denied, "denial")
        ));
    }
    for Denial { first, count } in summary.denials.iter().take(MAX_LISTED) {
        let cut = first.target.floor_char_boundary(MAX_TARGET);
        let more = if cut < first.target.len() { "..." } else { "" };
        let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        let audited = if first.enforced { "" } else { " (let through)" };
        lines.push(format!("  {} {}{more}{times}{audited}", first.action, &first.target[..cut]));
        lines.extend(explanation(6, &first.rule, &first.reason, first.fix.as_deref()));
    }
    if summary.denials.len() > MAX_LISTED {
        lines.push("  and more".into());
    }
    if summary.lost > 0 {
        lines.push(format!(
            "agent-run: {} came too fast to be recorded",
            count(summary.lost, "further denial")
        ));
    }
    lines
}
