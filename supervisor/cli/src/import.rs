//! `agent-run import`

use std::path::PathBuf;

use agent_run_policy::{Context, find_workspace};
use anyhow::{Context as _, Result};
use clap::Args;
use serde_json::json;

use crate::args::Options;
use crate::output::{Output, count, tell};
use crate::setting::{own_context, recipe};

const EXAMPLES: &str = "\
Examples:
  agent-run import ~/.srt-settings.json >agent-run.toml
  agent-run import .claude/settings.json --partial >agent-run.toml
  agent-run import ~/.codex/config.toml --profile review >review.toml";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Import {
    /// Settings of srt, Claude Code, Codex, agent-os or AIagentOS
    file: PathBuf,
    /// Which of Codex's profiles, or of AIagentOS's subjects
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Print the policy although it lacks some of the original's restrictions
    #[arg(long)]
    partial: bool,
}

pub fn import(options: &Options, Import { file, profile, partial }: Import) -> Result<i32> {
    let imported = agent_run_import::import(&file, profile.as_deref(), &context(options)?)
        .with_context(|| format!("cannot import {}", file.display()))?;
    let is_accepted = partial || imported.lost.is_empty();
    let mut output = Output::new();
    if options.json {
        output.json(&json!({
            "format": imported.format, "policy": is_accepted.then_some(&imported.policy),
            "lost": imported.lost, "narrowed": imported.narrowed,
        }))?;
        return output.finish(is_accepted);
    }
    if !imported.lost.is_empty() {
        let number = count(imported.lost.len() as u64, "restriction");
        let mut lines = vec![format!("agent-run: {number} cannot be carried over")];
        lines.extend(imported.lost.iter().map(|note| format!("  {note}")));
        lines.extend((!partial).then(|| "to print the policy all the same, add --partial".into()));
        tell(&lines);
    }
    // A redirection would otherwise leave a policy that is too wide, whatever the status.
    if is_accepted {
        output.lines(imported.policy.lines())?;
    }
    output.finish(is_accepted)
}

/// A user's own settings are often imported from HOME, for whichever project beneath it.
fn context(options: &Options) -> Result<Context> {
    let own = own_context()?;
    if options.workspace.is_none() && find_workspace(&own.cwd, &own.home).is_err() {
        return Ok(Context { workspace: own.home.join("project"), ..own });
    }
    Ok(recipe(options)?.context)
}
