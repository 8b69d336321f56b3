//! The built-in policies, and what they need that a policy's text cannot say.

mod registries;
mod remotes;

use std::path::PathBuf;
use std::sync::Arc;

use crate::document::Document;
use crate::rule::{Source, SourceKind};
use crate::text::toml_string;
use crate::{Context, Error, inside};

macro_rules! embedded {
    ($($name:literal),* ; $directory:literal, $ending:literal) => {
        [$(($name, include_str!(concat!("../../../../policies/", $directory, $name, $ending)))),*]
    };
}

pub(crate) const BUILTIN: [(&str, &str); 16] = embedded!(
    "readonly", "default", "supervised", "permissive", "workspace", "git", "credentials",
    "claude", "codex", "gemini", "aider", "opencode", "python", "node", "rust", "git-ssh";
    "", ".toml"
);

/// Each goes beneath [`inside::DIRECTORY`], in a run whose policy its first name is.
const AGENTS_FILES: [(&str, &str); 3] = embedded!(
    "claude/.claude-plugin/plugin.json", "claude/hooks/hooks.json", "opencode/plugin.js";
    "given/", ""
);
const INSTRUCTIONS: &str = include_str!("../../../../policies/given/instructions.md");
const GEMINI_SETTINGS: &str = include_str!("../../../../policies/given/gemini/settings.json");
const CODEX_SETTINGS: &str = include_str!("../../../../policies/given/codex/config.toml");

/// A file that a run finds, and the host does not have.
#[derive(Debug)]
pub(crate) struct Given {
    pub path: PathBuf,
    pub content: String,
}

/// What a built-in policy takes from the user's settings.
#[derive(Default)]
struct Findings {
    /// Lines of policy.
    lines: Vec<String>,
    given: Vec<Given>,
}

impl Findings {
    fn list(&mut self, key: &str, entries: impl IntoIterator<Item = String>) {
        let entries: Vec<_> = entries.into_iter().collect();
        self.lines
            .extend((!entries.is_empty()).then(|| format!("{key} = [{}]", entries.join(", "))));
    }

    fn give(&mut self, path: PathBuf, content: impl Into<String>) {
        self.given.push(Given { path, content: content.into() });
    }
}

/// The entry for exactly `host`, on `port` unless it has its own.
fn destination(host: &str, port: u16) -> Option<String> {
    let has_port = host.contains(':') && !host.ends_with(']');
    let spelled = if has_port { host.into() } else { format!("{host}:{port}") };
    Some(crate::net::Pattern::parse(&spelled).ok()?.destination()?.to_string())
}

/// Adds the rules that the built-in layers among `sources` find, and returns the files that they give.
pub(crate) fn complete(
    document: &mut Document,
    sources: &mut Vec<Arc<Source>>,
    context: &Context,
) -> Result<Vec<Given>, Error> {
    let builtins = sources.iter().filter(|source| source.kind == SourceKind::Builtin);
    let names = builtins.filter_map(|it| it.name.strip_circumfix("builtin/", ".toml"));
    // Not on PATH itself, where a folder called `claude` would be taken for the program.
    let (mut given, own) = (Vec::new(), PathBuf::from(inside::DIRECTORY).join("for"));
    for name in names.map(String::from).collect::<Vec<_>>() {
        let mut found = Findings::default();
        match &*name {
            "python" => registries::python(&mut found, context),
            "node" => registries::node(&mut found, context),
            "rust" => registries::rust(&mut found, context),
            "git-ssh" => remotes::find(&mut found, document, context),
            // Else it keeps half of its settings in `~/.claude.json`, which is in no cache.
            "claude" => {
                let directory = context.home.join(".claude").to_string_lossy().into();
                document.set.entry("CLAUDE_CONFIG_DIR".into()).or_insert(directory);
            }
            "codex" => {
                let settings =
                    CODEX_SETTINGS.replace("\"INSTRUCTIONS\"", &toml_string(INSTRUCTIONS));
                found.give(context.home.join(".codex/config.toml"), settings)
            }
            // It ignores system settings that are not root's, and the hook's text when a tool fails.
            "gemini" => {
                found.give(context.home.join(".gemini/settings.json"), GEMINI_SETTINGS);
                found.give(context.home.join(".gemini/AGENT-RUN.md"), INSTRUCTIONS)
            }
            "aider" => found.give(own.join("aider/instructions.md"), INSTRUCTIONS),
            _ => {}
        }
        for (path, text) in AGENTS_FILES.iter().filter(|it| it.0.split('/').next() == Some(&name)) {
            found.give(own.join(path), *text);
        }
        given.append(&mut found.given);
        if !found.lines.is_empty() {
            let text = format!("version = 1\n{}\n", found.lines.join("\n"));
            let source = Source::new(format!("builtin/{name}+settings"), text, SourceKind::Builtin);
            // First, so that every layer can lift them.
            document.rules.splice(..0, Document::parse(&source)?.rules);
            sources.push(source);
        }
    }
    Ok(given)
}
