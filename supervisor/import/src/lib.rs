//! Converts other sandboxes' settings into policies that are never wider.
//!
//! Where the languages differ, a grant shrinks and a restriction grows. A restriction that cannot be
//! said at all, or a setting that is not known and so might be one, is reported as lost.

#![forbid(unsafe_code)]

mod agent_os;
mod claude;
mod codex;
mod command;
mod draft;
mod host;
mod input;
mod mac;
mod nesting;
mod node;
mod ordered;
mod path;
mod srt;

use std::path::Path;

use agent_run_policy::{Context, Layers, Policy, Selection};
use anyhow::{Result, anyhow, bail, ensure};

use draft::Draft;
use node::Node;

pub struct Imported {
    /// What the file was taken for.
    pub format: String,
    pub policy: String,
    /// Restrictions that `policy` does not enforce.
    pub lost: Vec<String>,
    /// Where `policy` allows less than the original.
    pub narrowed: Vec<String>,
}

/// `profile` chooses among those of a file that has several.
pub fn import(file: &Path, profile: Option<&str>, context: &Context) -> Result<Imported> {
    let value = input::read(file)?;
    let (root, mut draft) = (Node::root(&value), Draft::default());
    let has = |keys: &[&str]| keys.iter().any(|key| value.get(key).is_some());
    let lists_rules = ["allow", "ask", "deny"].iter().any(|it| value["permissions"][it].is_array());
    let profile = profile.map(str::trim);
    let single = |format: &str| {
        ensure!(profile.is_none(), "{format} have no profiles; leave out --profile");
        Ok(format.to_owned())
    };

    let format = if has(&["sandbox"]) || lists_rules {
        claude::convert(&root, file, context, &mut draft)?;
        single("Claude Code settings")?
    } else if has(&["permissions", "default_permissions", "sandbox_mode"]) {
        format!("the Codex profile {}", codex::convert(&root, profile, context, &mut draft)?)
    } else if has(&["rule", "enforcing"]) || value["default"].is_string() {
        format!("AIagentOS rules for {}", mac::convert(&root, profile, &mut draft)?)
    } else if has(&agent_os::MARKS) {
        agent_os::convert(&root, &mut draft)?;
        single("agent-os policies")?
    } else if has(&["network", "filesystem"]) {
        srt::convert(&root, context, &mut draft)?;
        single("srt settings")?
    } else {
        bail!("it has no settings of srt, Claude Code, Codex, agent-os or AIagentOS");
    };
    let imported = draft.finish(format);
    load(&imported.policy, context)?;
    Ok(imported)
}

/// Does what `agent-run check` will do, so that no policy is printed that it would refuse.
fn load(policy: &str, context: &Context) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, policy)?;
    let policies = vec![file.path().to_string_lossy().into_owned()];
    let loaded = Layers::load(&Selection { policies, ..Selection::default() }, context)
        .and_then(|layers| Policy::compile(&layers, context.clone()));
    loaded.map(drop).map_err(|error| {
        let origin = error.origin.map(|it| it.to_string()).unwrap_or_default();
        let line = origin.strip_prefix(&format!("{}:", file.path().display()));
        let line =
            line.and_then(|it| policy.lines().nth(it.parse::<usize>().ok()?.checked_sub(1)?));
        let at = line.map(|it| format!(" at `{}`", node::shorten(it.trim()))).unwrap_or_default();
        anyhow!("the policy that it gives would not load{at}: {}", error.message)
    })
}
