//! `[tools]`: calls over MCP, and calls that a model asks for.

mod condition;

use serde_json::Value;

pub use condition::Conditions;
pub(crate) use condition::{Condition, Test};

use crate::after::{Blocks, Staged};
use crate::document::Document;
use crate::named::{Lists, Names};
use crate::net::{Destination, Pattern};
use crate::quota::Resource;
use crate::{Error, Judgement, Key};

/// How sure it is that a destination serves MCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mcp {
    Named,
    /// The policy has rules on tools, and does not say where the servers are.
    Possible,
}

#[derive(Debug, Default)]
pub struct ToolRules {
    names: Names,
    pub(crate) after: Staged<Lists>,
    hosts: Vec<Pattern>,
    everywhere: bool,
    bind: bool,
}

impl ToolRules {
    pub(crate) fn compile(documents: [&Document; 2]) -> Result<ToolRules, Error> {
        let others = [Key::ToolAsk, Key::ToolDeny];
        let binds = |document: &Document| {
            let blocks = document.after.iter().flat_map(|it| [&it.triggers, &it.effects]);
            let has_rules = |it: &Document| {
                it.declared(Key::ToolAllow).is_some()
                    || it.rules.iter().any(|it| others.contains(&it.key))
            };
            blocks.chain([document]).any(has_rules)
                || document.quotas.iter().any(|it| it.resource == Resource::ToolCalls)
        };
        let hosts = documents.iter().flat_map(|it| it.list(Key::ToolHosts)).map(|rule| {
            let parsed = match rule.negated {
                true => Err(Error::new("`tools.hosts` takes no `!`").help("list the MCP servers")),
                false => Pattern::parse(&rule.text),
            };
            parsed.map_err(|error| error.at(&rule.origin))
        });
        Ok(ToolRules {
            names: Names::compile(documents, Key::ToolAllow, Some(others))?,
            after: Staged::compile(documents, |it, firm| {
                Lists::compile(it, firm, Key::ToolAllow, Some(others))
            })?,
            hosts: hosts.collect::<Result<_, _>>()?,
            everywhere: documents
                .iter()
                .any(|it| binds(it) && it.declared(Key::ToolHosts).is_none()),
            bind: documents.into_iter().any(binds),
        })
    }

    /// Whether a call can be refused.
    pub fn bind(&self) -> bool {
        self.bind
    }

    pub(crate) fn are_mentioned(&self) -> bool {
        self.bind || !self.hosts.is_empty()
    }

    pub fn mcp_at(&self, destination: &Destination) -> Option<Mcp> {
        let is_named = self.hosts.iter().any(|it| it.matches(destination, true));
        if is_named { Some(Mcp::Named) } else { self.everywhere.then_some(Mcp::Possible) }
    }

    pub fn judge(&self, tool: &str, arguments: &Value) -> Judgement {
        self.narrowed(tool, Some(arguments))
    }

    fn narrowed(&self, tool: &str, arguments: Option<&Value>) -> Judgement {
        self.after
            .narrow(self.names.judge(tool, arguments), "tools.only", |it| it.judge(tool, arguments))
    }

    /// The blocks that must be in force before this call goes on.
    pub fn triggered_by(&self, tool: &str, arguments: &Value) -> Blocks {
        self.after.triggered(|it| it.judge(tool, Some(arguments)).is_some())
    }

    /// The mildest verdict that a call of `tool` could get.
    pub fn judge_name(&self, tool: &str) -> Judgement {
        self.narrowed(tool, None)
    }
}
