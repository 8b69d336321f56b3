//! The fields of a `GovernancePolicy`.

use agent_run_policy::Key;
use anyhow::Result;

use super::block;
use crate::draft::Draft;
use crate::node::Node;
use crate::path::literal;

const KNOWN: &str = "name version description max_tokens max_tool_calls timeout_seconds \
    allowed_tools blocked_patterns require_human_approval confidence_threshold drift_threshold \
    log_all_calls checkpoint_frequency backpressure_threshold";

pub fn convert(root: &Node, draft: &mut Draft) -> Result<()> {
    draft.lose_others(root, KNOWN)?;
    // A field that is left out has the class's default, which binds as well.
    draft.set("limits", "tokens", root.get("max_tokens").count()?.unwrap_or(4096));
    draft.set("limits", "tool_calls", root.get("max_tool_calls").count()?.unwrap_or(10));
    draft.set(
        "limits",
        "time",
        format!("{}s", root.get("timeout_seconds").count()?.unwrap_or(300)),
    );
    for threshold in ["confidence_threshold", "drift_threshold"].map(|key| root.get(key)) {
        if threshold.number()?.is_some_and(|it| it > 0.0) {
            draft.lose(threshold, "agent-run does not score a model's answers");
        }
    }

    let tools = root.get("allowed_tools").items()?;
    let mut tools = tools.iter().map(|it| it.text().map(literal)).collect::<Result<Vec<_>>>()?;
    if root.get("require_human_approval").flag()? == Some(true) {
        tools.extend(tools.is_empty().then(|| "*".into()));
        draft.list(Key::ToolAllow);
        draft.add(Key::ToolAsk, tools);
    } else {
        draft.add(Key::ToolAllow, tools);
    }

    for item in root.get("blocked_patterns").items()? {
        let pattern = if item.value.is_object() { item.get("pattern") } else { item.clone() };
        let text = pattern.text()?;
        let regex = match item.get("type").choice(&["substring", "regex", "glob"])? {
            Some("regex") => text.into(),
            Some("glob") if text.contains('[') => String::new(),
            Some("glob") => {
                regex::escape(text.trim_matches('*')).replace(r"\*", ".*").replace(r"\?", ".")
            }
            _ => regex::escape(text),
        };
        block(&pattern, &regex, draft);
    }
    Ok(())
}
