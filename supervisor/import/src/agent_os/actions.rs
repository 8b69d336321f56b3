//! Rules on named actions: `rules` with an `effect`, and a kernel's `policies`.

use agent_run_policy::Key;
use anyhow::Result;

use super::block;
use crate::draft::Draft;
use crate::node::Node;
use crate::ordered::{self, Action, Rule};
use crate::path::{Syntax, literal};

const TOP: &str = "version name description mode kernel rules policies signals observability audit";
/// Keys of a rule that only describe it.
const REMARKS: &str = "name description reason message severity alert audit category";
const MODES: [&str; 3] = ["strict", "permissive", "audit"];

pub fn convert(root: &Node, draft: &mut Draft) -> Result<()> {
    draft.lose_others(root, TOP)?;
    let kernel = root.get("kernel");
    draft.lose_others(&kernel, "version mode template")?;
    let mut rules = Vec::new();
    for item in root.get("rules").items()? {
        take(&item, None, &mut rules, draft)?;
    }
    let ordered = rules.len();
    for item in root.get("policies").items()? {
        take(&item, None, &mut rules, draft)?;
    }
    // Nothing says that these are tried in order.
    rules[ordered..].sort_by_key(|rule| rule.allows);
    anyhow::ensure!(rules.len() <= crate::node::MAX_ITEMS, "it has too many rules");

    if kernel.get("mode").choice(&MODES)? == Some("strict") {
        draft.set("", "on_violation", "kill");
    }
    let is_kernels = kernel.is_set() || root.get("policies").is_set();
    let is_strict = root.get("mode").choice(&MODES)?.map_or(!is_kernels, |it| it == "strict");
    if is_strict {
        draft.lose("mode \"strict\"", "its built-in checks of SQL and secrets are not made");
        rules.push(Rule::on_everything("mode", Action::Read, true));
    }
    rules.push(Rule::on_everything("mode", Action::Any, !is_strict));
    ordered::convert(&rules, Syntax::Braces, draft);
    Ok(())
}

/// `effect` is that of the list that `item` is in, if it has one.
fn take(item: &Node, effect: Option<&str>, rules: &mut Vec<Rule>, draft: &mut Draft) -> Result<()> {
    let effect = item.get("effect").choice(&["allow", "deny"])?.or(effect);
    let known = format!("{REMARKS} action effect resource");
    if effect == Some("allow") && !item.others(&known)?.is_empty() && !asks(item)? {
        // It may be the limit on what would otherwise be allowed.
        draft.lose(item, "its conditions cannot be judged, and it grants nothing");
        return Ok(());
    }
    let more = "deny patterns blocked_actions requires_approval conditions";
    draft.lose_others(item, &format!("{known} {more}"))?;
    for denial in item.get("deny").items()? {
        take(&denial, Some("deny"), rules, draft)?;
    }
    for pattern in item.get("patterns").items()? {
        block(&pattern, pattern.text()?, draft);
    }
    for action in item.get("blocked_actions").items()? {
        add(&action, action.text()?, "*", false, rules, draft);
    }
    let (action, resource) = (item.get("action"), item.get("resource"));
    if !action.is_set() {
        if resource.is_set() || item.get("conditions").is_set() || asks(item)? {
            return Err(action.expected("the name of an action"));
        }
        return Ok(());
    }
    if asks(item)? {
        draft.add(Key::ToolAsk, [tool(action.text()?)]);
        if kind(action.text()?).is_some() {
            draft.lose(item, "only a tool of this name is asked about");
        }
    }
    match (effect, item.get("conditions").is_set()) {
        (Some("deny"), true) => draft.narrow(item, "denied whatever its conditions say"),
        (_, true) => draft.lose(item.get("conditions"), "agent-run cannot judge them"),
        _ => {}
    }
    // One with a `pattern` has been reported, and would deny too much without it.
    if let Some(effect) = effect.filter(|_| !item.get("pattern").is_set()) {
        let resource = if resource.is_set() { resource.text()? } else { "*" };
        add(item, action.text()?, resource, effect == "allow", rules, draft);
    }
    Ok(())
}

fn asks(item: &Node) -> Result<bool> {
    Ok(item.get("requires_approval").flag()? == Some(true))
}

/// Our lone `*` gives way to other rules.
fn tool(action: &str) -> String {
    if action == "*" { "?*".into() } else { literal(action) }
}

fn kind(action: &str) -> Option<Action> {
    Some(match action {
        "*" => Action::Any,
        "file_read" | "read" => Action::Read,
        "file_write" | "write" => Action::Write,
        "file_delete" => Action::Delete,
        "shell" | "code_execution" => Action::Exec,
        "network" => Action::Net,
        _ => return None,
    })
}

fn add(
    item: &Node,
    action: &str,
    on: &str,
    allows: bool,
    rules: &mut Vec<Rule>,
    draft: &mut Draft,
) {
    let name = format!("{} ({action} {on})", item.place());
    if !allows && (kind(action).is_none() || (action == "*" && on == "*")) {
        draft.add(Key::ToolDeny, [tool(action)]);
    }
    let object = match (kind(action), on) {
        (Some(Action::Net), "external:*") if !allows => "*".into(),
        (Some(Action::Net), host) if host != "*" && !host.contains('/') => {
            format!("https://{host}/**")
        }
        _ => on.into(),
    };
    match kind(action) {
        Some(action) => rules.push(Rule { name, action, object, allows }),
        None if !allows && ["sql", "output", "api_call"].contains(&action) => {
            draft.lose(name, "only a tool of this name is denied")
        }
        None => {}
    }
}
