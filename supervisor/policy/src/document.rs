//! One layer's TOML, checked against the policy language.

use std::collections::BTreeMap;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::rule::Source;
use crate::text::closest;
use crate::{Error, Key, Origin, Rule};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Enforce,
    Audit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OnViolation {
    #[default]
    Deny,
    Pause,
    Kill,
}

/// Every key that is not a [`Key`].
pub(crate) const SETTINGS: [&str; 7] =
    ["version", "extends", "mode", "on_violation", "net.hosts", "env.set", "git.identity"];

const SECTIONS: [&str; 6] = ["files", "exec", "net", "env", "git", "expect"];

/// Keys of the language that this version cannot enforce, and so refuses.
const NOT_BUILT: [&str; 10] = [
    "files.ask",
    "exec.ask",
    "net.ask",
    "net.publish",
    "secrets",
    "limits",
    "models",
    "tools",
    "after",
    "record",
];

/// A layer or, after [`Document::merge`], several.
#[derive(Clone, Debug, Default)]
pub struct Document {
    pub version: Option<Origin>,
    pub extends: Option<Vec<(String, Origin)>>,
    pub mode: Option<(Mode, Origin)>,
    pub on_violation: Option<OnViolation>,
    pub rules: Vec<Rule>,
    /// Where each list was opened, even an empty one.
    pub lists: Vec<(Key, Origin)>,
    pub hosts: Vec<(String, String, Origin)>,
    pub set: BTreeMap<String, String>,
    pub git_identity: Option<bool>,
}

type Value<'a> = Spanned<DeValue<'a>>;

impl Document {
    pub fn parse(source: &Arc<Source>) -> Result<Document, Error> {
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

    /// Lays `child` over this: lists join, tables merge by key, and the last scalar wins.
    pub fn merge(&mut self, child: Document) {
        self.version = child.version.or(self.version.take());
        self.mode = child.mode.or(self.mode.take());
        self.on_violation = child.on_violation.or(self.on_violation);
        self.git_identity = child.git_identity.or(self.git_identity);
        self.rules.extend(child.rules);
        self.lists.extend(child.lists);
        self.hosts.extend(child.hosts);
        self.set.extend(child.set);
    }

    pub fn list(&self, key: Key) -> impl DoubleEndedIterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.key == key)
    }

    /// The last place where `key` was written.
    pub fn declared(&self, key: Key) -> Option<&Origin> {
        self.lists.iter().rfind(|(declared, _)| *declared == key).map(|(_, origin)| origin)
    }

    /// The line to cite when nothing in the list `key` matches.
    pub fn cite(&self, key: Key) -> String {
        self.declared(key).or(self.version.as_ref()).map(Origin::to_string).unwrap_or_default()
    }
}

struct Reader<'a> {
    source: &'a Arc<Source>,
    document: Document,
}

impl Reader<'_> {
    fn origin(&self, span: std::ops::Range<usize>) -> Origin {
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
            "git.identity" => self.document.git_identity = Some(self.boolean(name, value)?),
            "net.hosts" => self.document.hosts = self.pairs(name, value)?,
            "env.set" => {
                for (variable, text, origin) in self.pairs(name, value)? {
                    if variable.is_empty() || variable.contains(['=', '\0']) || text.contains('\0')
                    {
                        let error = Error::new("this cannot be an environment variable");
                        return Err(error
                            .help("a name has no `=`, and nothing has NUL")
                            .at(&origin));
                    }
                    self.document.set.insert(variable, text);
                }
            }
            _ if SECTIONS.contains(&name) => {
                let example = format!("[{name}]");
                let table = value.get_ref().as_table();
                let table = table.ok_or_else(|| self.expected(value, name, "a table", &example))?;
                self.table(&format!("{name}."), table)?;
            }
            _ => {
                let key = Key::ALL.into_iter().find(|key| key.name() == name);
                let key = key.ok_or_else(|| unknown(name).at(&origin))?;
                for (entry, origin) in self.strings(name, value)? {
                    self.document.rules.push(Rule::new(key, &entry, origin));
                }
                self.document.lists.push((key, origin));
            }
        }
        Ok(())
    }

    fn expected(&self, value: &Value, name: &str, what: &str, example: &str) -> Error {
        Error::new(format!("`{name}` must be {what}"))
            .help(format!("for example: {example}"))
            .at(&self.origin(value.span()))
    }

    fn boolean(&self, name: &str, value: &Value) -> Result<bool, Error> {
        let example = format!("{name} = false");
        value
            .get_ref()
            .as_bool()
            .ok_or_else(|| self.expected(value, name, "true or false", &example))
    }

    fn choice<T: Copy>(&self, name: &str, value: &Value, of: &[(&str, T)]) -> Result<T, Error> {
        let given = value.get_ref().as_str().unwrap_or_default().trim();
        of.iter().find(|(word, _)| *word == given).map(|(_, choice)| *choice).ok_or_else(|| {
            let words = of.iter().map(|(word, _)| *word);
            let all = words.clone().map(|word| format!("\"{word}\"")).collect::<Vec<_>>();
            let example = format!("{name} = \"{}\"", closest(given, words).unwrap_or(of[0].0));
            self.expected(value, name, &all.join(" or "), &example)
        })
    }

    fn strings(&self, name: &str, value: &Value) -> Result<Vec<(String, Origin)>, Error> {
        let wrong = |value: &Value| {
            let example = format!("{name} = [\"{}\"]", value.get_ref().as_str().unwrap_or("..."));
            self.expected(value, name, "a list of strings", &example)
        };
        let items = value.get_ref().as_array().ok_or_else(|| wrong(value))?;
        items
            .iter()
            .map(|item| match item.get_ref().as_str() {
                Some(text) => Ok((text.to_owned(), self.origin(item.span()))),
                None => Err(wrong(item)),
            })
            .collect()
    }

    fn pairs(&self, name: &str, value: &Value) -> Result<Vec<(String, String, Origin)>, Error> {
        let example = format!("{name} = {{ \"name\" = \"value\" }}");
        let wrong = |value| self.expected(value, name, "a table of strings", &example);
        let table = value.get_ref().as_table().ok_or_else(|| wrong(value))?;
        table
            .iter()
            .map(|(key, item)| match item.get_ref().as_str() {
                Some(text) => Ok((key.get_ref().to_string(), text.into(), self.origin(key.span()))),
                None => Err(wrong(item)),
            })
            .collect()
    }
}

fn unknown(name: &str) -> Error {
    if NOT_BUILT.contains(&name) {
        return Error::new(format!("`{name}` is not supported by this version of agent-run"))
            .help("remove it: a policy is refused rather than enforced in part");
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_has_exactly_the_keys_that_are_read() {
        let schema: serde_json::Value =
            serde_json::from_str(include_str!("../../../policies/schema.json")).unwrap();
        let mut published = Vec::new();
        for (name, value) in schema["properties"].as_object().unwrap() {
            match value["properties"].as_object() {
                Some(keys) => published.extend(keys.keys().map(|key| format!("{name}.{key}"))),
                None => published.push(name.clone()),
            }
        }
        let mut read: Vec<_> = SETTINGS.into_iter().chain(Key::ALL.map(Key::name)).collect();
        read.sort_unstable();
        published.sort_unstable();
        assert_eq!(published, read);
    }
}
