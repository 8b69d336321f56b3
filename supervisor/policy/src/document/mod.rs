//! What a layer says, before any of it is compiled.

mod after;
mod agents;
mod reader;
mod values;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::after::Block;
use crate::glob::Word;
use crate::limits::Limits;
use crate::models::{Format, Price};
use crate::net::Pattern;
use crate::quota::{Quota, Resource};
use crate::rule::Source;
use crate::{Error, Key, Origin, Rule};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Audit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OnViolation {
    #[default]
    Deny,
    Pause,
    Kill,
}

/// How much of what is allowed goes into the record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[default]
    Changes,
    /// Reads too.
    All,
}

/// `[approvals]`: how a person hears of a question, and how long they have.
#[derive(Clone, Debug, Default)]
pub struct Approvals {
    pub timeout: Option<Duration>,
    pub command: Option<String>,
    pub prompt: Option<bool>,
}

impl Approvals {
    /// These settings, and `other`'s where there are none.
    pub(crate) fn or(self, other: &Approvals) -> Approvals {
        Approvals {
            timeout: self.timeout.or(other.timeout),
            command: self.command.or(other.command.clone()),
            prompt: self.prompt.or(other.prompt),
        }
    }
}

#[derive(Clone, Debug)]
pub struct WrittenSecret {
    pub name: String,
    pub origin: Origin,
    pub from: Option<(String, Origin)>,
    pub hosts: Vec<(String, Origin)>,
    pub expose: Option<bool>,
    pub ttl: Option<Duration>,
    pub optional: Option<bool>,
}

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
    pub publish: Option<Vec<(u16, Origin)>>,
    pub secrets: Vec<WrittenSecret>,
    pub quotas: Vec<Quota>,
    pub pool: Option<String>,
    pub asks_at_cap: Option<bool>,
    pub model_hosts: Vec<(Pattern, Format)>,
    pub prices: Vec<(Word, Price)>,
    pub known_keys: Option<(bool, Origin)>,
    pub scan_responses: Option<bool>,
    pub limits: Limits,
    pub level: Option<Level>,
    pub requires_daemon: Option<(bool, Origin)>,
    pub approvals: Approvals,
    pub after: Vec<Block>,
}

impl Document {
    pub fn parse(source: &Arc<Source>) -> Result<Document, Error> {
        reader::read(source)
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
        self.after.extend(child.after);
        self.set.extend(child.set);
        self.known_keys = child.known_keys.or(self.known_keys.take());
        self.scan_responses = child.scan_responses.or(self.scan_responses);
        self.limits.merge(child.limits);
        self.level = child.level.or(self.level);
        self.requires_daemon = child.requires_daemon.or(self.requires_daemon.take());
        self.approvals = child.approvals.or(&self.approvals);
        if let Some(ports) = child.publish {
            self.publish.get_or_insert_default().extend(ports);
        }
        self.quotas.retain(|old| child.quotas.iter().all(|new| new.name() != old.name()));
        self.quotas.extend(child.quotas);
        self.pool = child.pool.or(self.pool.take());
        self.asks_at_cap = child.asks_at_cap.or(self.asks_at_cap);
        self.model_hosts.extend(child.model_hosts);
        self.prices.extend(child.prices);
        for new in child.secrets {
            let Some(old) = self.secrets.iter_mut().find(|old| old.name == new.name) else {
                self.secrets.push(new);
                continue;
            };
            (old.from, old.expose, old.ttl) =
                (new.from.or(old.from.take()), new.expose.or(old.expose), new.ttl.or(old.ttl));
            old.optional = new.optional.or(old.optional);
            old.hosts.extend(new.hosts);
        }
    }

    /// The quotas, with the settings that apply to them all.
    pub fn quotas_in_force(&self) -> impl Iterator<Item = Quota> {
        self.quotas.iter().map(|quota| {
            // Bytes and requests are counted where nothing can wait for an answer.
            let can_wait = ![Resource::Upload, Resource::Requests].contains(&quota.resource);
            let asks = self.asks_at_cap == Some(true) && quota.window.is_none() && can_wait;
            Quota { pool: self.pool.clone(), asks, ..quota.clone() }
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_has_exactly_the_keys_that_are_read() {
        let schema: serde_json::Value =
            serde_json::from_str(include_str!("../../../../policies/schema.json")).unwrap();
        let mut published = Vec::new();
        for (name, value) in schema["properties"].as_object().unwrap() {
            match value["properties"].as_object() {
                Some(keys) => published.extend(keys.keys().map(|key| format!("{name}.{key}"))),
                None => published.push(name.clone()),
            }
        }
        let mut read: Vec<_> =
            reader::SETTINGS.into_iter().chain(Key::ALL.map(Key::name)).collect();
        read.sort_unstable();
        published.sort_unstable();
        assert_eq!(published, read);
    }
}
