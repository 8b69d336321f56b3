//! What the two trees cannot say of themselves, as lines of JSON that are only ever added to.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::tree::Tree;
use crate::{Entry, Review};

const FILE: &str = "notes.jsonl";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Note {
    /// What the workspace had there when the agent first changed the path.
    Found(OsString, Option<Entry>),
    /// The workspace had this directory when the agent first changed something beneath it.
    Above(OsString),
    /// An apply that failed put it back, and so stamped it at this time.
    Restored(OsString, i128),
    /// Applied, or dropped.
    Settled(OsString),
    Superseded,
}

#[derive(Default)]
pub struct Notes {
    pub found: HashMap<PathBuf, Option<Entry>>,
    pub above: HashSet<PathBuf>,
    pub restored: HashMap<PathBuf, i128>,
    pub settled: HashSet<PathBuf>,
    pub superseded: bool,
}

/// Each note starts a line, so one that a crash has cut spoils no other.
fn append(mut file: &File, notes: impl IntoIterator<Item = Note>) -> Result<()> {
    let mut text = Vec::new();
    for note in notes {
        text.push(b'\n');
        serde_json::to_writer(&mut text, &note)?;
    }
    Ok(file.write_all(&text)?)
}

impl Review {
    fn notes_file(&self) -> Result<File> {
        Ok(File::options().append(true).create(true).open(self.directory.join(FILE))?)
    }

    pub(crate) fn note(&self, notes: impl IntoIterator<Item = Note>) -> Result<()> {
        let file = self.notes_file()?;
        append(&file, notes)?;
        Ok(file.sync_data()?)
    }

    pub(crate) fn notes(&self) -> Result<Notes> {
        let text = match fs::read(self.directory.join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            text => text?,
        };
        let mut notes = Notes::default();
        for note in text.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice) {
            match note {
                Note::Found(path, entry) => _ = notes.found.insert(path.into(), entry),
                Note::Above(path) => _ = notes.above.insert(path.into()),
                Note::Restored(path, time) => _ = notes.restored.insert(path.into(), time),
                Note::Settled(path) => _ = notes.settled.insert(path.into()),
                Note::Superseded => notes.superseded = true,
            }
        }
        Ok(notes)
    }

    pub fn watcher(&self) -> Result<Watcher> {
        let ([host, _], workspace) = (self.trees()?, self.head.workspace.clone());
        Ok(Watcher {
            host,
            workspace,
            file: self.notes_file()?,
            seen: HashSet::new(),
            above: HashSet::new(),
        })
    }
}

/// Takes notes while the run lives.
pub struct Watcher {
    host: Tree,
    workspace: PathBuf,
    file: File,
    seen: HashSet<PathBuf>,
    above: HashSet<PathBuf>,
}

impl Watcher {
    /// Where a note is lost, the times of files alone decide.
    pub fn changed(&mut self, path: &Path) {
        if let Ok(path) = path.strip_prefix(&self.workspace)
            && self.seen.insert(path.into())
            && let Ok(entry) = self.host.entry(path)
        {
            let above = path.ancestors().skip(1).take_while(|it| self.above.insert(it.into()));
            let above = above.filter(|it| matches!(self.host.entry(it), Ok(Some(_))));
            let above = above.map(|it| Note::Above(it.into()));
            _ = append(&self.file, above.chain([Note::Found(path.into(), entry)]));
        }
    }
}
