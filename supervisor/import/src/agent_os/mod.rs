//! The policies of agent-os, which come in three shapes.

mod actions;
mod conditions;
mod governance;

use agent_run_policy::Key;
use anyhow::Result;

use crate::draft::Draft;
use crate::node::Node;

/// Keys by which its files are known.
pub const MARKS: [&str; 12] = [
    "rules",
    "defaults",
    "policies",
    "kernel",
    "tool_allowlist",
    "network_allowlist",
    "max_tokens",
    "max_tool_calls",
    "allowed_tools",
    "blocked_patterns",
    "require_human_approval",
    "timeout_seconds",
];

pub fn convert(root: &Node, draft: &mut Draft) -> Result<()> {
    let has = |keys: &[&str]| keys.iter().any(|key| root.value.get(key).is_some());
    let has_effects = root.get("rules").items()?.iter().any(|it| it.get("effect").is_set());
    if has_effects || has(&["kernel", "policies", "mode"]) {
        return actions::convert(root, draft);
    }
    draft.narrow("files and hosts", "as in `default`; add the model's host to net.allow");
    if has(&["rules", "defaults", "tool_allowlist", "network_allowlist"]) {
        conditions::convert(root, draft)
    } else {
        governance::convert(root, draft)
    }
}

/// Keeps what matches `pattern` from being sent. The original also looks where we cannot.
fn block(what: &Node, pattern: &str, draft: &mut Draft) {
    let pattern = format!("(?i){pattern}");
    let built =
        regex::bytes::RegexBuilder::new(&pattern).unicode(false).size_limit(1 << 16).build();
    if built.is_ok_and(|it| !it.is_match(b"")) {
        draft.add(Key::ContentDeny, [pattern]);
        draft.lose(what, "refused in what the run sends, but not in the arguments of local tools");
    } else {
        draft.lose(what, "the pattern cannot be converted");
    }
}
