//! Claude Code's `sandbox`, and the `permissions` that it merges into that.

use std::ffi::OsStr;
use std::path::Path;

use agent_run_policy::{Context, Key};
use anyhow::Result;

use crate::draft::Draft;
use crate::node::Node;
use crate::path::{Tree, literal};
use crate::{command, srt};

/// Keys that restrict nothing, or only choose among files of settings.
const SANDBOX: &str = "network filesystem credentials enabled failIfUnavailable limits \
    autoAllowBashIfSandboxed allowUnsandboxedCommands excludedCommands \
    allowManagedExcludedCommandsOnly";
const NETWORK: &str = "allow ask deny covers allowManagedDomainsOnly allowLocalPorts";
const FILESYSTEM: &str = "allow ask deny allowManagedReadPathsOnly";
const PERMISSIONS: &str = "allow ask deny additionalDirectories defaultMode disableAutoMode \
    disableBypassPermissionsMode";

/// What its sandbox hides unasked.
const STORES: &str =
    "~/.{ssh,aws,azure,okta,gnupg,vault-token,terraformrc,terraform.d,config/gcloud}";

pub fn convert(root: &Node, file: &Path, context: &Context, draft: &mut Draft) -> Result<()> {
    let (sandbox, permissions) = (root.get("sandbox"), root.get("permissions"));
    draft.lose_others(&sandbox, &format!("{SANDBOX} {}", srt::INERT))?;
    draft.lose_others(&sandbox.get("network"), &format!("{NETWORK} {}", srt::NETWORK))?;
    draft.lose_others(&sandbox.get("filesystem"), &format!("{FILESYSTEM} {}", srt::FILESYSTEM))?;
    draft.lose_others(&permissions, PERMISSIONS)?;
    draft.leave_out(&sandbox, "excludedCommands");
    if *permissions.get("defaultMode").value == "plan" {
        draft.lose(permissions.get("defaultMode"), "agent-run has no such mode");
    }
    if root.get("hooks").get("PreToolUse").is_set() {
        draft.lose("hooks.PreToolUse", "agent-run runs no hooks");
    }

    let Bases { sandbox: base, rules } = Bases::of(file, context)?;
    srt::sandbox(&sandbox, &base, context, draft)?;
    srt::allow_write(&sandbox, &Tree::new("."), draft);
    draft.add(Key::Readonly, ["**/.claude"]);
    if sandbox.get("credentials").get("preset").choice(&["standard", "none"])? != Some("none") {
        draft.add(Key::Deny, [STORES, "~/.claude/.credentials.json"]);
    }
    for item in permissions.get("additionalDirectories").items()? {
        srt::allow_write(&item, &Tree::new(item.text()?), draft);
    }
    listed_paths(&sandbox.get("filesystem"), &base, draft)?;
    listed_domains(&sandbox.get("network"), draft)?;
    for item in permissions.get("allow").items()? {
        allow(&item, &rules, draft)?;
    }
    for (key, asks) in [("ask", true), ("deny", false)] {
        for item in permissions.get(key).items()? {
            rules.iter().try_for_each(|base| restrict(&item, asks, base, draft))?;
        }
    }
    srt::conclude(&sandbox, &base, context, draft)
}

/// Where paths start, which depends on whose settings the file holds.
struct Bases {
    sandbox: Tree,
    /// For a rule's `/path`. There are two where the file's place does not tell.
    rules: Vec<Tree>,
}

impl Bases {
    fn of(file: &Path, context: &Context) -> Result<Bases> {
        let directory = std::path::absolute(file)?.with_file_name("");
        let directory = directory.canonicalize().unwrap_or(directory);
        let is = |path: &Path| path.canonicalize().is_ok_and(|it| it == directory);
        let (project, beside) = (Tree::new("."), Tree::new(&directory.to_string_lossy()));
        let moved = context.env.get(OsStr::new("CLAUDE_CONFIG_DIR"));
        let only = |base: Tree| Bases { sandbox: base.clone(), rules: vec![base] };
        Ok(if is(&context.home.join(".claude")) {
            only(Tree::new("~/.claude"))
        } else if moved.is_some_and(|it| is(it.as_ref())) {
            only(beside)
        } else if directory.ends_with(".claude") || is(&context.workspace) {
            only(project)
        } else {
            // A copy of the project's settings, or a file for `--settings`.
            Bases { sandbox: project.clone(), rules: vec![project, beside] }
        })
    }
}

/// What an entry is about: it is that text, or a table that has it under `key`.
fn subjects<'a>(item: &Node<'a>, key: &str) -> Result<Vec<Node<'a>>> {
    let subject = if item.value.is_object() { item.get(key) } else { item.clone() };
    if subject.is_set() { subject.one_or_more() } else { Err(subject.expected("text or a list")) }
}

/// Our `ask` lists grant what is approved, and that may be more than the original would.
const NOT_ASKED: &str = "denied, not asked about";

fn listed_paths(files: &Node, base: &Tree, draft: &mut Draft) -> Result<()> {
    for key in ["allow", "ask", "deny"] {
        for item in files.get(key).items()? {
            let list = if *item.get("access").value == "write" { Key::Readonly } else { Key::Deny };
            for path in subjects(&item, "path")? {
                let tree = base.resolve(path.text()?);
                match key {
                    "allow" if list == Key::Readonly || !item.get("access").is_set() => {
                        srt::allow_write(&path, &tree, draft)
                    }
                    "allow" => draft.narrow(&path, "not granted"),
                    _ => srt::restrict(list, &path, &tree, draft),
                }
                if key == "ask" {
                    draft.narrow(&path, NOT_ASKED);
                }
            }
        }
    }
    Ok(())
}

fn listed_domains(network: &Node, draft: &mut Draft) -> Result<()> {
    for key in ["allow", "ask", "deny"] {
        for item in network.get(key).items()? {
            let is_partial = item.value.is_object() && !item.others("domain reason")?.is_empty();
            for domain in subjects(&item, "domain")? {
                match key {
                    "allow" if !is_partial => srt::allow_domain(&domain, domain.text()?, draft),
                    // A narrower grant also overrides one of the whole domain.
                    _ => draft.deny_host(&domain, domain.text()?),
                }
                if is_partial {
                    draft.narrow(&domain, "the whole domain is denied");
                } else if key == "ask" {
                    draft.narrow(&domain, NOT_ASKED);
                }
            }
        }
    }
    Ok(())
}

/// `Tool` or `Tool(specifier)`
fn parse<'a>(item: &Node<'a>) -> Result<(&'a str, Option<&'a str>)> {
    let Some((tool, rest)) = item.text()?.split_once('(') else { return Ok((item.text()?, None)) };
    let specifier = rest.strip_suffix(')').ok_or_else(|| item.expected("Tool(specifier)"))?.trim();
    Ok((tool.trim(), Some(specifier).filter(|it| !matches!(*it, "" | "*"))))
}

/// In a rule, one slash starts at the settings and two at the root.
fn rule_path(text: &str, base: &Tree) -> Tree {
    match text.strip_prefix('/') {
        Some(rest) if !rest.starts_with('/') => base.join(rest),
        _ => Tree::new(text),
    }
}

/// Other grants only spare the user a prompt.
fn allow(item: &Node, bases: &[Tree], draft: &mut Draft) -> Result<()> {
    // Commands that were approved once are saved here whole, newlines and all.
    if item.value.as_str().is_some_and(|it| it.trim_start().starts_with("Bash")) {
        return Ok(());
    }
    match parse(item)? {
        ("Edit", Some(path)) => {
            let tree = rule_path(path, &bases[0]);
            match bases.iter().all(|base| rule_path(path, base) == tree) {
                true => srt::allow_write(item, &tree, draft),
                false => draft.narrow(item, "not granted, as it is unclear where the path starts"),
            }
        }
        ("WebFetch", Some(what)) if let Some(domain) = what.strip_prefix("domain:") => {
            srt::allow_domain(item, domain.trim(), draft)
        }
        _ => {}
    }
    Ok(())
}

fn restrict(item: &Node, asks: bool, base: &Tree, draft: &mut Draft) -> Result<()> {
    match parse(item)? {
        (tool @ ("Read" | "Edit" | "Write"), Some(path)) => {
            let mut tree = rule_path(path, base);
            // As in .gitignore, a lone name matches at any depth.
            if !tree.to_string().contains('/') && !path.starts_with(['/', '~']) {
                tree = Tree::new("**").join(&tree.to_string());
            }
            let list = if tool == "Read" { Key::Deny } else { Key::Readonly };
            srt::restrict(list, item, &tree, draft);
            asks.then(|| draft.narrow(item, NOT_ASKED));
        }
        ("WebFetch", Some(what)) if let Some(domain) = what.strip_prefix("domain:") => {
            draft.deny_host(item, domain.trim());
            asks.then(|| draft.narrow(item, NOT_ASKED));
        }
        ("Bash", Some(pattern)) => {
            let pattern = pattern.trim_suffix(":*");
            match command::restriction(pattern) {
                Some(entry) => draft.add(if asks { Key::ExecAsk } else { Key::ExecDeny }, [entry]),
                None => draft.lose(item, "it is not a program, then plain words"),
            }
        }
        (tool, None) => draft.add(if asks { Key::ToolAsk } else { Key::ToolDeny }, tools(tool)),
        _ => draft.lose(item, "agent-run has nothing like this rule"),
    }
    Ok(())
}

/// The tools that a rule on `name` is about.
fn tools(name: &str) -> Vec<String> {
    let glob = name.split('*').map(literal).collect::<Vec<_>>().join("*");
    match name {
        "Read" => vec!["{Read,Grep,Glob}".into()],
        "Edit" => vec!["{Edit,MultiEdit,Write,NotebookEdit}".into()],
        // Our lone `*` gives way to other rules.
        "*" => vec!["?*".into()],
        _ if name.starts_with("mcp__") => vec![format!("{glob}__*"), glob],
        _ => vec![glob],
    }
}
