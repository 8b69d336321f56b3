//! What has become of each path, after all the changes to it.

use std::collections::{BTreeMap, BTreeSet};

use agent_run_recorder::{Change, Event};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Added,
    Modified,
    Moved,
    Deleted,
    /// It came and went.
    Temporary,
}

impl Fate {
    fn after(before: Option<Fate>, change: Change) -> Fate {
        let is_new = matches!(before, Some(Fate::Added | Fate::Temporary));
        match change {
            Change::Delete if is_new => Fate::Temporary,
            Change::Delete => Fate::Deleted,
            _ if is_new => Fate::Added,
            Change::Modify | Change::Metadata => Fate::Modified,
            // The record does not say whether a rename replaced something.
            Change::Rename => Fate::Moved,
            _ if before == Some(Fate::Deleted) => Fate::Modified,
            _ => Fate::Added,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Fate::Added => "added",
            Fate::Modified => "modified",
            Fate::Moved => "moved",
            Fate::Deleted => "deleted",
            Fate::Temporary => "temporary",
        }
    }
}

impl Serialize for Fate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Serialize)]
pub struct Changed {
    pub fate: Fate,
    pub from: Option<String>,
    pub programs: BTreeSet<String>,
}

#[derive(Default, Serialize)]
pub struct Changes(pub BTreeMap<String, Changed>);

impl Changes {
    pub fn add(&mut self, event: &Event, change: Change) {
        let Event { target, program, detail, .. } = event;
        if let Some(from) = detail.from.as_ref().filter(|_| change == Change::Rename) {
            // `0` comes just after `/`.
            let beneath = self.0.extract_if(format!("{from}/")..format!("{from}0"), |_, it| {
                !matches!(it.fate, Fate::Deleted | Fate::Temporary)
            });
            let moved: Vec<_> =
                beneath.map(|(path, it)| (path.replacen(from, target, 1), it)).collect();
            self.0.extend(moved);
            self.note(from, Change::Delete, program);
        }
        let changed = self.note(target, change, program);
        changed.from = detail.from.clone().or(changed.from.take());
    }

    fn note(&mut self, path: &str, change: Change, program: &str) -> &mut Changed {
        let fate = Fate::after(self.0.get(path).map(|it| it.fate), change);
        let first = Changed { fate, from: None, programs: BTreeSet::new() };
        let changed = self.0.entry(path.into()).or_insert(first);
        changed.fate = fate;
        changed.programs.insert(program.into());
        changed
    }
}
