//! The policy as it is put together, and what is noted on the way.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use agent_run_policy::{Key, printable};
use anyhow::Result;
use serde_json::Value;

use crate::Imported;
use crate::node::Node;
use crate::path::Tree;

#[derive(Default)]
pub struct Draft {
    lists: BTreeMap<Key, Vec<String>>,
    /// By table and key. The top of the file is the table "".
    settings: BTreeMap<(String, String), Value>,
    lost: Vec<String>,
    narrowed: Vec<String>,
    /// What srt would mount writable.
    pub writable: Vec<Tree>,
}

impl Draft {
    /// Once a list has been asked for it is printed, even if empty.
    pub fn list(&mut self, list: Key) -> &mut Vec<String> {
        self.lists.entry(list).or_default()
    }

    pub fn has(&self, list: Key) -> bool {
        self.lists.get(&list).is_some_and(|it| !it.is_empty())
    }

    pub fn add(&mut self, list: Key, entries: impl IntoIterator<Item = impl Into<String>>) {
        entries.into_iter().for_each(|entry| self.list(list).push(entry.into()));
    }

    pub fn set(&mut self, table: &str, key: &str, value: impl Into<Value>) {
        self.settings.insert((table.into(), key.into()), value.into());
    }

    /// Takes back all that `default` lets a run leave behind.
    pub fn withdraw_writes(&mut self) {
        self.add(Key::Write, ["!/"]);
        self.add(Key::Cache, ["!/"]);
    }

    /// Takes back all that `default` shows of the host.
    pub fn withdraw_reads(&mut self) {
        self.add(Key::Read, ["!/"]);
        self.set("git", "identity", false);
    }

    /// For an original that lets everything be read.
    pub fn keep_usual_reads(&mut self) {
        self.add(Key::Read, ["."]);
        let why = "only the workspace, the system and toolchains; add other paths to files.read";
        self.narrow("reading", why);
    }

    pub fn lose(&mut self, what: impl Display, why: &str) {
        self.lost.push(printable(format!("{what}: {why}")));
    }

    pub fn narrow(&mut self, what: impl Display, why: &str) {
        self.narrowed.push(printable(format!("{what}: {why}")));
    }

    /// A setting that is not known may be a restriction. Its value may be a key, and is not shown.
    pub fn lose_others(&mut self, table: &Node, known: &str) -> Result<()> {
        for other in table.others(known)? {
            self.lose(other.place(), "agent-run has nothing like this setting");
        }
        Ok(())
    }

    /// Notes those of `keys` that are set, and that grant what the policy does not.
    pub fn leave_out(&mut self, table: &Node, keys: &str) {
        let settings = keys.split_whitespace().map(|key| table.get(key));
        for setting in settings.filter(|it| it.is_set() && *it.value != false) {
            self.narrow(setting.place(), "not granted");
        }
    }

    pub fn finish(self, format: String) -> Imported {
        let (lost, narrowed) = (distinct(self.lost), distinct(self.narrowed));
        let mut policy = format!("# Imported from {}.\n", printable(&format));
        for (heading, notes) in [("NOT ENFORCED", &lost), ("Narrower than the original", &narrowed)]
        {
            policy.extend((!notes.is_empty()).then(|| format!("#\n# {heading}:\n")));
            policy.extend(notes.iter().map(|note| format!("#   {note}\n")));
        }
        policy += "version = 1\n";

        let lists = self.lists.into_iter().map(|(list, entries)| {
            let (table, key) = list.name().split_once('.').unwrap_or_default();
            (table.to_owned(), key.to_owned(), Value::from(distinct(entries)))
        });
        let settings = self.settings.into_iter().map(|((table, key), value)| (table, key, value));
        let (top, rest): (Vec<_>, Vec<_>) = settings.partition(|(table, ..)| table.is_empty());
        let mut current = String::new();
        for (table, key, value) in top.into_iter().chain(lists).chain(rest) {
            if table != current {
                policy += &format!("\n[{table}]\n");
                current = table;
            }
            policy += &format!("{key} = {}\n", spell(&value));
        }
        Imported { format, policy, lost, narrowed }
    }
}

/// Keeps the last of equal entries, which is the one that counts in a list.
fn distinct(mut entries: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    entries.reverse();
    entries.retain(|entry| seen.insert(entry.clone()));
    entries.reverse();
    entries
}

/// JSON's scalars are TOML's too, where text has no control character.
fn spell(value: &Value) -> String {
    let Value::Array(items) = value else { return value.to_string() };
    let items: Vec<_> = items.iter().map(Value::to_string).collect();
    match items.join(", ") {
        line if line.len() <= 80 => format!("[{line}]"),
        _ => format!("[\n  {},\n]", items.join(",\n  ")),
    }
}
