//! One layer's TOML, checked against the policy language.

use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::values::amount;
use super::{Document, Level, Mode, OnViolation, WrittenSecret};
use crate::limits::{Bounded, Limit};
use crate::quota::{Quota, Resource};
use crate::rule::Source;
use crate::text::closest;
use crate::{Error, Key, Origin, Rule};

/// Every key that is not a [`Key`].
pub const SETTINGS: [&str; 31] = [
    "after",
    "version",
    "extends",
    "mode",
    "on_violation",
    "secrets",
    "net.hosts",
    "net.publish",
    "env.set",
    "git.identity",
    "content.known_keys",
    "content.responses",
    "limits.upload",
    "limits.requests",
    "limits.tokens",
    "limits.spend",
    "limits.tool_calls",
    "limits.pool",
    "limits.at_cap",
    "models.hosts",
    "models.prices",
    "tools.limits",
    "limits.time",
    "limits.memory",
    "limits.cpus",
    "limits.processes",
    "record.level",
    "require_daemon",
    "approvals.timeout",
    "approvals.command",
    "approvals.prompt",
];

const SECTIONS: [&str; 12] = [
    "files",
    "exec",
    "net",
    "env",
    "git",
    "content",
    "models",
    "tools",
    "limits",
    "record",
    "approvals",
    "expect",
];

pub(super) type Value<'a> = Spanned<DeValue<'a>>;

pub fn read(source: &Arc<Source>) -> Result<Document, Error> {
    let mut reader = Reader { source, document: Document::default() };
    let table = DeTable::parse(&source.text).map_err(|error| {
        let help = match error.message().contains("duplicate") {
            true => "add the entry to the list or [section] that is there already",
            false => "strings go in quotes, and lists in brackets: read = [\"~/data\"]",
        };
        Error::new(format!("invalid TOML: {}", error.message()))
            .help(help)
            .at(&reader.origin(error.span().unwrap_or(0..0)))
    })?;
    reader.table("", table.get_ref())?;
    if reader.document.version.is_none() {
        let error = Error::new("the policy has no `version`");
        return Err(error.help("begin the file with `version = 1`").at(&reader.origin(0..0)));
    }
    Ok(reader.document)
}

pub(super) struct Reader<'a> {
    source: &'a Arc<Source>,
    pub(super) document: Document,
}

impl Reader<'_> {
    pub(super) fn origin(&self, span: std::ops::Range<usize>) -> Origin {
        Origin { source: self.source.clone(), span }
    }

    fn table(&mut self, prefix: &str, table: &DeTable) -> Result<(), Error> {
        for (key, value) in table {
            let name = format!("{prefix}{}", key.get_ref());
            let origin = self.origin(key.span());
            if key.get_ref().contains('.') {
                return Err(unknown(&name).at(&origin));
            }
            self.entry(&name, origin, value)?;
        }
        Ok(())
    }

    fn entry(&mut self, name: &str, origin: Origin, value: &Value) -> Result<(), Error> {
        match name {
            "version" => {
                if value.get_ref().as_integer().is_none_or(|number| number.as_str() != "1") {
                    return Err(self.expected(value, name, "1", "version = 1"));
                }
                self.document.version = Some(origin);
            }
            "extends" => self.document.extends = Some(self.strings(name, value)?),
            "mode" => {
                let choices = [("enforce", Mode::Enforce), ("audit", Mode::Audit)];
                self.document.mode = Some((self.choice(name, value, &choices)?, origin));
            }
            "on_violation" => {
                use OnViolation::{Deny, Kill, Pause};
                let choices = [("deny", Deny), ("pause", Pause), ("kill", Kill)];
                self.document.on_violation = Some(self.choice(name, value, &choices)?);
            }
            "after" => self.after(value)?,
            "git.identity" => self.document.git_identity = Some(self.boolean(name, value)?),
            "net.hosts" => self.document.hosts = self.pairs(name, value)?,
            "net.publish" => {
                let ports = self.list(name, value)?.iter().map(|item| self.port(name, item));
                self.document.publish = Some(ports.collect::<Result<_, _>>()?);
            }
            "content.known_keys" => {
                self.document.known_keys = Some((self.boolean(name, value)?, origin))
            }
            "content.responses" => self.document.scan_responses = Some(self.boolean(name, value)?),
            _ if let Some(resource) = Resource::ALL.into_iter().find(|it| it.key() == name) => {
                let quota = Quota::parse(resource, amount(value), origin);
                let (what, example) = resource.syntax();
                let quota = quota.ok_or_else(|| self.expected(value, name, what, example))?;
                self.document.quotas.push(quota);
            }
            "limits.pool" => self.document.pool = Some(self.pool(name, value)?),
            "limits.at_cap" => {
                let choices = [("refuse", false), ("ask", true)];
                self.document.asks_at_cap = Some(self.choice(name, value, &choices)?);
            }
            "models.hosts" => self.model_hosts(name, value)?,
            "models.prices" => self.prices(name, value)?,
            "tools.limits" => self.tool_limits(name, value)?,
            _ if let Some(kind) = Bounded::ALL.into_iter().find(|it| it.key() == name) => {
                let limit = Limit::parse(kind, amount(value), origin);
                let (what, example) = kind.syntax();
                self.document
                    .limits
                    .set(limit.ok_or_else(|| self.expected(value, name, what, example))?);
            }
            "record.level" => {
                let choices = [("changes", Level::Changes), ("all", Level::All)];
                self.document.level = Some(self.choice(name, value, &choices)?);
            }
            "require_daemon" => {
                self.document.requires_daemon = Some((self.boolean(name, value)?, origin))
            }
            "approvals.timeout" => {
                self.document.approvals.timeout = Some(self.duration(name, value)?)
            }
            "approvals.command" => {
                self.document.approvals.command = Some(self.string(name, value)?.0)
            }
            "approvals.prompt" => self.document.approvals.prompt = Some(self.boolean(name, value)?),
            "secrets" => self.secrets(name, value)?,
            "env.set" => self.variables(name, value)?,
            _ if SECTIONS.contains(&name) => {
                let example = format!("[{name}]");
                let table = value.get_ref().as_table();
                let table = table.ok_or_else(|| self.expected(value, name, "a table", &example))?;
                self.table(&format!("{name}."), table)?;
            }
            _ => {
                let key = Key::ALL.into_iter().find(|key| key.name() == name);
                let key = key.ok_or_else(|| unknown(name).at(&origin))?;
                self.document.merge(self.rules(key, name, origin, value)?);
            }
        }
        Ok(())
    }

    /// A document with this one list.
    pub(super) fn rules(
        &self,
        key: Key,
        name: &str,
        origin: Origin,
        value: &Value,
    ) -> Result<Document, Error> {
        let mut document = Document::default();
        for item in self.list(name, value)? {
            let rule = match (key, item.get_ref().as_table()) {
                (Key::NetAllow | Key::NetAsk | Key::NetDeny, Some(table)) => {
                    self.rule_for_program(key, item, table)?
                }
                (Key::ToolAllow | Key::ToolAsk | Key::ToolDeny, Some(table)) => {
                    self.rule_for_tool(key, item, table)?
                }
                _ => {
                    self.string(name, item).map(|(entry, origin)| Rule::new(key, &entry, origin))?
                }
            };
            document.rules.push(rule);
        }
        document.lists.push((key, origin));
        Ok(document)
    }

    fn rule_for_program(&self, key: Key, item: &Value, table: &DeTable) -> Result<Rule, Error> {
        let field = |name| table.get(name).and_then(|it| it.get_ref().as_str());
        let example = "{ to = \"git.example.com:22\", program = \"git\" }";
        let fields = field("to").zip(field("program")).filter(|_| table.len() == 2);
        let (to, program) = fields.ok_or_else(|| {
            self.expected(item, key.name(), "text, or a table of `to` and `program`", example)
        })?;
        Ok(Rule {
            program: Some(program.trim().into()),
            ..Rule::new(key, to, self.origin(item.span()))
        })
    }

    fn variables(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        for (variable, text, origin) in self.pairs(name, value)? {
            if variable.is_empty() || variable.contains(['=', '\0']) || text.contains('\0') {
                let error = Error::new("this cannot be an environment variable");
                return Err(error.help("a name has no `=`, and nothing has NUL").at(&origin));
            }
            self.document.set.insert(variable, text);
        }
        Ok(())
    }

    fn secrets(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        let wrong = || self.expected(value, name, "a table", "[secrets.GITHUB_TOKEN]");
        for (key, value) in value.get_ref().as_table().ok_or_else(wrong)? {
            let secret = self.secret(key.get_ref(), self.origin(key.span()), value)?;
            self.document.secrets.push(secret);
        }
        Ok(())
    }

    fn secret(&self, name: &str, origin: Origin, value: &Value) -> Result<WrittenSecret, Error> {
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        // Not quoted: this may be the secret itself.
        let wrong = || {
            Error::new(format!("{origin}: a secret is a table, named after its variable"))
                .help("for example: [secrets.GITHUB_TOKEN]")
        };
        let table = value.get_ref().as_table().filter(|_| is_name).ok_or_else(wrong)?;
        let mut secret = WrittenSecret {
            name: name.into(),
            origin,
            from: None,
            hosts: Vec::new(),
            expose: None,
            ttl: None,
            optional: None,
        };
        for (key, value) in table {
            match key.get_ref().as_ref() {
                "from" => secret.from = Some(self.string("from", value)?),
                "hosts" => secret.hosts = self.strings("hosts", value)?,
                "expose" => secret.expose = Some(self.boolean("expose", value)?),
                "optional" => secret.optional = Some(self.boolean("optional", value)?),
                "ttl" => secret.ttl = Some(self.duration("ttl", value)?),
                other => {
                    let error = Error::new(format!("unknown key `secrets.{name}.{other}`"));
                    return Err(error
                        .help("the keys here are: from, hosts, ttl, expose, optional")
                        .at(&self.origin(key.span())));
                }
            }
        }
        Ok(secret)
    }
}

fn unknown(name: &str) -> Error {
    let (section, word) = name.rsplit_once('.').unwrap_or(("", name));
    let known = || SETTINGS.into_iter().chain(SECTIONS).chain(Key::ALL.map(Key::name));
    let split = |name: &'static str| name.rsplit_once('.').unwrap_or(("", name));
    let siblings: Vec<_> = known().map(split).filter(|it| it.0 == section).map(|it| it.1).collect();
    let help = match (closest(word, siblings.clone()), known().map(split).find(|it| it.1 == word)) {
        _ if SECTIONS.contains(&word) => format!("put this under [{word}], without the `{word}.`"),
        (Some(meant), _) => format!("did you mean `{meant}`?"),
        (None, Some(("", _))) => format!("`{word}` belongs above the first [section]"),
        (None, Some((home, _))) if section.is_empty() => format!("`{word}` belongs under [{home}]"),
        _ => format!("the keys here are: {}", siblings.join(", ")),
    };
    Error::new(format!("unknown key `{name}`")).help(help)
}
