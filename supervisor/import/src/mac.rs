//! The `[[rule]]` files of AIagentOS.

use std::collections::BTreeSet;

use agent_run_policy::Key;
use anyhow::{Result, bail};

use crate::draft::Draft;
use crate::node::Node;
use crate::ordered::{self, Action, Rule};
use crate::path::Syntax;

const DECISIONS: [&str; 3] = ["allow", "deny", "audit"];

/// Its tools that work on files, programs and URLs, and so meet our rules on those.
const PLAIN_TOOLS: [&str; 3] = [
    "{read,write,create,edit,delete}_file",
    "{list_directory,create_directory,search_files}",
    "{git_status,git_diff,git_commit,http_get,browse_url,run_command}",
];
const IPC_TOOLS: [&str; 2] = [
    "{send_agent_message,check_inbox,discover_agents}",
    "{delegate_task,delegation_status,complete_delegation}",
];

/// Returns the subject whose rules were taken.
pub fn convert(root: &Node, wanted: Option<&str>, draft: &mut Draft) -> Result<String> {
    draft.lose_others(root, "version description enforcing default rule")?;
    if root.get("version").count()?.is_some_and(|it| it != 1) {
        return Err(root.get("version").expected("1"));
    }
    if root.get("enforcing").flag()? == Some(false) {
        draft.narrow(root.get("enforcing"), "the rules are enforced");
    }
    let written = root.get("rule").items()?;
    let subject = subject(&written, wanted)?;
    let default = root.get("default").choice(&DECISIONS)?.unwrap_or("deny");
    let mut audits = default == "audit";
    let mut rules = Vec::new();
    // Whether any such tool may be called. The first rule that can tell decides.
    let (mut custom, mut ipc) = (None, None);

    for rule in &written {
        let decision = rule.get("decision").one_of(&DECISIONS)?;
        let (action, object) = (rule.get("action").text()?, rule.get("object").text()?);
        if !["*", subject].contains(&rule.get("subject").text()?) {
            continue;
        }
        draft.lose_others(rule, "name description subject action object decision")?;
        let (name, allows) = (format!("{rule} ({decision} {action} {object})"), decision != "deny");
        audits |= decision == "audit";
        // What has been given no label has this one.
        let object = if object == "unconfined" && !allows { "*" } else { object };
        let is_total = ordered::is_everything(object);
        for (tools, kind) in [(&mut custom, "execute"), (&mut ipc, "ipc")] {
            if (action == "*" && is_total) || (action == kind && (is_total || !allows)) {
                tools.get_or_insert(allows);
            }
        }
        let action = match action {
            "*" => Action::Any,
            "read" => Action::Read,
            "write" => Action::Write,
            "delete" => Action::Delete,
            "net" => Action::Net,
            "exec" => Action::Exec,
            // Its manual uses this word for programs, and its source for tools of the user's own.
            "execute" if !allows => Action::Exec,
            "execute" | "ipc" => continue,
            _ if allows => continue,
            _ => {
                draft.lose(name, "agent-run knows no such action");
                continue;
            }
        };
        let is_label = !object.contains(['/', '*', '?', '.', ' ']) && action != Action::Exec;
        match (is_label, allows) {
            (true, true) => {
                draft.narrow(name, "not granted, since the file does not say what has this label")
            }
            (true, false) => draft.lose(name, "the file does not say what has this label"),
            _ => rules.push(Rule { name, action, object: object.into(), allows }),
        }
    }

    let allows = default != "deny";
    rules.push(Rule::on_everything("default", Action::Any, allows));
    ordered::convert(&rules, Syntax::Stars, draft);
    match (custom.unwrap_or(allows), ipc.unwrap_or(allows)) {
        (true, true) => {}
        (true, false) => draft.add(Key::ToolDeny, IPC_TOOLS),
        (false, ipc) => {
            draft.add(Key::ToolAllow, PLAIN_TOOLS);
            draft.add(Key::ToolAllow, IPC_TOOLS.into_iter().filter(|_| ipc));
        }
    }
    if audits {
        draft.set("record", "level", "all");
    }
    Ok(subject.into())
}

fn subject<'a>(rules: &[Node<'a>], wanted: Option<&str>) -> Result<&'a str> {
    let mut named =
        rules.iter().map(|it| it.get("subject").text()).collect::<Result<BTreeSet<_>>>()?;
    named.insert("*");
    let is_wanted = |it: &str| Some(it) == wanted || it.strip_prefix("profile:") == wanted;
    match named.iter().find(|it| if wanted.is_some() { is_wanted(it) } else { named.len() == 1 }) {
        Some(subject) => Ok(subject),
        None => {
            bail!("choose one of its subjects with --profile: {}", Vec::from_iter(named).join(", "))
        }
    }
}
