//! `agent-run -- COMMAND`

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;

use agent_run_policy::printable;
use agent_run_runner::{Denial, Outcome, Request};
use anyhow::Result;

use crate::args::Options;
use crate::output::{count, explanation};
use crate::setting::Setting;

const MAX_LISTED: usize = 10;
const MAX_TARGET: usize = 200;

const AUDIT: &str = "agent-run: audit mode: what the rules would deny is let through, and recorded. These walls \
    remain: paths that nothing grants stay hidden, read-only grants stay read-only, and credentials, the record, \
    the host's policy and the host's sockets and private networks stay out of reach.";

pub fn run(options: &Options, command: Vec<OsString>) -> Result<i32> {
    let setting = Setting::new(options)?;
    // Before the policy is compiled, which hides this directory if it is there.
    agent_run_recorder::Record::prepare(&setting.context.state_dir)?;
    let (policy, layers) = setting.trusted_policy()?;
    if policy.audits() {
        tell(&[AUDIT.into()]);
    }
    let outcome = agent_run_runner::run(&Request {
        policy: Arc::new(policy),
        layers: layers.names().map(String::from).collect(),
        command,
        name: options.name.clone(),
        user: setting.user,
        decider: options.decider.into(),
    })?;
    if outcome.killed {
        tell(&["agent-run: killed the run at its first violation, as on_violation asks".into()]);
    }
    if !options.quiet {
        tell(&summary(&outcome));
    }
    Ok(outcome.status)
}

/// The command's status is what matters, so a closed standard error is no failure.
fn tell(lines: &[String]) {
    _ = std::io::stderr()
        .write_all(lines.iter().map(|line| printable(line) + "\n").collect::<String>().as_bytes());
}

fn summary(Outcome { id, summary, .. }: &Outcome) -> Vec<String> {
    let mut lines = Vec::new();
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
        lines.extend(
            explanation(&first.rule, &first.reason, first.fix.as_deref())
                .iter()
                .map(|line| format!("      {line}")),
        );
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
