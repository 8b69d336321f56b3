//! A `PolicyDocument`: rules with one condition each, of which the highest priority decides.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use agent_run_policy::Key;
use anyhow::Result;

use super::block;
use crate::draft::Draft;
use crate::node::Node;
use crate::path::literal;

const ACTIONS: [&str; 4] = ["allow", "audit", "deny", "block"];
const OPERATORS: [&str; 10] =
    ["eq", "ne", "gt", "lt", "gte", "lte", "in", "not_in", "matches", "contains"];

/// A rule on some tools, or on all but those.
struct ToolRule<'a> {
    names: BTreeSet<&'a str>,
    on_the_others: bool,
    allows: bool,
}

#[derive(Default)]
struct Found<'a> {
    tools: Vec<ToolRule<'a>>,
    tokens: Vec<u64>,
    calls: Vec<u64>,
}

pub fn convert(root: &Node, draft: &mut Draft) -> Result<()> {
    let known = "version name description rules defaults inherit network_allowlist tool_allowlist";
    draft.lose_others(root, known)?;
    let (defaults, mut found) = (root.get("defaults"), Found::default());
    let listed = root.get("tool_allowlist").items()?;
    if !listed.is_empty() {
        let names = listed.iter().map(Node::text).collect::<Result<_>>()?;
        found.tools.push(ToolRule { names, on_the_others: true, allows: false });
    }
    let mut rules = Vec::new();
    for rule in root.get("rules").items()? {
        let priority = rule.get("priority");
        let number = if priority.is_set() { priority.value.as_i64() } else { Some(0) };
        rules.push((number.ok_or_else(|| priority.expected("a whole number"))?, rule));
    }
    rules.sort_by_key(|(priority, _)| Reverse(*priority));
    rules.iter().try_for_each(|(_, rule)| found.take(rule, draft))?;
    let default = defaults.get("action").choice(&ACTIONS)?;
    found.list_tools(!matches!(default, Some("deny" | "block")), draft);

    found.tokens.extend(defaults.get("max_tokens").count()?);
    found.calls.extend(defaults.get("max_tool_calls").count()?);
    for (key, bounds) in [("tokens", &found.tokens), ("tool_calls", &found.calls)] {
        bounds.iter().min().inspect(|lowest| draft.set("limits", key, **lowest));
    }
    resources(&defaults, draft)?;
    for item in root.get("network_allowlist").items()? {
        draft.allow_host(&item, item.text()?);
    }
    Ok(())
}

fn resources(defaults: &Node, draft: &mut Draft) -> Result<()> {
    let known = "action max_tokens max_tool_calls max_cpu max_memory_mb timeout_seconds \
        network_default";
    draft.lose_others(defaults, known)?;
    defaults.get("max_cpu").number()?.inspect(|cpus| draft.set("limits", "cpus", *cpus));
    for (from, key, unit) in [("max_memory_mb", "memory", "MiB"), ("timeout_seconds", "time", "s")]
    {
        defaults.get(from).count()?.inspect(|it| draft.set("limits", key, format!("{it}{unit}")));
    }
    if defaults.get("network_default").choice(&["allow", "deny"])? == Some("allow") {
        draft.add(Key::NetAllow, ["*:*"]);
    }
    Ok(())
}

impl<'a> Found<'a> {
    fn take(&mut self, rule: &Node<'a>, draft: &mut Draft) -> Result<()> {
        draft.lose_others(rule, "name condition action priority message override")?;
        let allows = matches!(rule.get("action").one_of(&ACTIONS)?, "allow" | "audit");
        let condition = rule.get("condition");
        let (field, value) = (condition.get("field").text()?, condition.get("value"));
        let operator = condition.get("operator").one_of(&OPERATORS)?;
        let name = format!("{rule} ({field} {operator})");
        match (field, operator) {
            ("tool_name", "eq" | "ne" | "in" | "not_in") => {
                let names = if operator.ends_with("in") { value.items()? } else { vec![value] };
                let names = names.iter().map(Node::text).collect::<Result<_>>()?;
                self.tools.push(ToolRule {
                    names,
                    on_the_others: operator.starts_with('n'),
                    allows,
                });
            }
            _ if allows => draft.narrow(name, "not granted"),
            ("tool_name", "contains") => {
                draft.add(Key::ToolDeny, [format!("*{}*", literal(value.text()?))])
            }
            ("tool_name", "matches") if let Some(globs) = globs(value.text()?) => {
                draft.add(Key::ToolDeny, globs)
            }
            ("token_count" | "tool_call_count", "gt" | "gte") => {
                let bound = value.count()?.ok_or_else(|| value.expected("a number"))?;
                let bounds =
                    if field == "token_count" { &mut self.tokens } else { &mut self.calls };
                bounds.push(bound.saturating_sub(u64::from(operator == "gte")));
            }
            ("content", "contains") => block(&value, &regex::escape(value.text()?), draft),
            ("content", "matches") => block(&value, value.text()?, draft),
            _ => draft.lose(name, "agent-run cannot judge this condition"),
        }
        Ok(())
    }

    /// Tools that no rule names all fare alike, so each name can be judged now.
    fn list_tools(&self, default: bool, draft: &mut Draft) {
        let allows = |name: &str| {
            let first = self.tools.iter().find(|it| it.names.contains(name) != it.on_the_others);
            first.map_or(default, |rule| rule.allows)
        };
        let others = allows("");
        let names: BTreeSet<_> = self.tools.iter().flat_map(|rule| &rule.names).collect();
        let exceptions = names.into_iter().filter(|it| allows(it) != others).map(|it| literal(it));
        match others {
            true => draft.add(Key::ToolDeny, exceptions),
            false => draft.list(Key::ToolAllow).extend(exceptions),
        }
    }
}

/// The globs for a regular expression that has only words, `.*`, anchors and `|`.
fn globs(regex: &str) -> Option<Vec<String>> {
    let glob = |branch: &str| {
        let start = branch.strip_prefix('^').map_or(format!(".*{branch}"), String::from);
        let whole = start.strip_suffix('$').map_or(format!("{start}.*"), String::from);
        let is_word =
            |it: &str| it.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it));
        whole.split(".*").all(is_word).then(|| whole.replace(".*", "*").replace("**", "*"))
    };
    regex.split('|').map(|it| glob(it).filter(|it| !it.is_empty())).collect()
}
