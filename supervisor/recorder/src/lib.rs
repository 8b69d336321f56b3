//! The record of runs and their events, in SQLite.
//!
//! Each run's events form a hash chain, and the last of every batch is signed. Runs are numbered,
//! so that one cannot go missing. What the database cannot say of itself, namely where it ends, is
//! kept in signed anchors beside it.

#![forbid(unsafe_code)]

mod anchor;
mod chain;
mod check;
mod consumption;
mod export;
mod fold;
mod index;
mod key;
mod migrate;
mod model;
mod prune;
mod query;
mod read;
pub mod redact;
mod schema;
mod target;
mod verify;
mod write;

use std::cell::OnceCell;
use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::{Connection, Transaction, TransactionBehavior};

pub use agent_run_policy::Verdict;
pub use check::{Fault, Findings, Unfinished};
pub use consumption::Consumption;
pub use export::{Line, verify_export};
pub use fold::Folder;
pub use key::{Digest, PublicKey};
pub use model::{
    Action, Change, Detail, End, Event, Outcome, PolicyText, Recorded, Run, Start, State, Via,
};
pub use prune::{Pruned, Retention};
pub use query::Filter;
pub use target::{MAX_TOOL_CALL, path_of, text};
pub use write::Chain;

use key::Key;

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot create {}: {cause}; set XDG_STATE_HOME to a directory that you can write to", path.display())]
    Create { path: PathBuf, cause: io::Error },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot use the record {}: {cause}", path.display())]
    Database { path: PathBuf, cause: rusqlite::Error },
    #[error("the record {} has format {found}, which needs a newer agent-run", path.display())]
    Newer { path: PathBuf, found: u32 },
    #[error("the record in {} has been tampered with: {what}; to begin a new one, move that directory aside", directory.display())]
    Tampered { directory: PathBuf, what: String },
    #[error("this is not an exported run: {0}")]
    NotAnExport(String),
    #[error("no run has been recorded yet")]
    Empty,
    #[error("no run has the id or name `{0}`; `agent-run log --runs` lists them")]
    NoSuchRun(String),
    #[error("several runs have an id that begins with `{0}`; give more of it")]
    Ambiguous(String),
    #[error("run {0} has ended")]
    Ended(String),
}

pub struct Record {
    directory: PathBuf,
    connection: Connection,
    /// Only what writes or verifies needs it.
    key: OnceCell<Key>,
}

impl Record {
    /// Opens the record in `directory`, which must exist. It is made if it is not there.
    pub fn open(directory: &Path) -> Result<Record> {
        let path = directory.join(schema::FILE);
        // SQLite would make it readable by all, and gives its other files the same mode.
        if !path.exists() {
            open_private(&path).map_err(|cause| Error::Create { path: path.clone(), cause })?;
        }
        let opened = schema::open(&path);
        let (connection, found) =
            opened.map_err(|cause| Error::Database { path: path.clone(), cause })?;
        let record = Record { directory: directory.into(), connection, key: OnceCell::new() };
        match found {
            ..schema::VERSION => record.migrate()?,
            schema::VERSION => {}
            found => return Err(Error::Newer { path, found }),
        }
        Ok(record)
    }

    /// Makes the state directory, for its owner alone.
    pub fn prepare(directory: &Path) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        created.map_err(|cause| Error::Create { path: directory.into(), cause })
    }

    pub fn public_key(&self) -> Result<PublicKey> {
        Ok(self.key()?.public())
    }

    fn key(&self) -> Result<&Key> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let key = Key::obtain(&self.directory)?;
        Ok(self.key.get_or_init(|| key))
    }

    fn using<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let path = || self.directory.join(schema::FILE);
        work(&self.connection).map_err(|cause| Error::Database { path: path(), cause })
    }

    /// All of `work` happens, or none. No other writer gets a turn meanwhile.
    fn writing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let begun = Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate);
        let transaction = self.using(|_| begun)?;
        let result = work()?;
        self.using(|_| transaction.commit()).map(|()| result)
    }

    fn tampered(&self, what: impl ToString) -> Error {
        Error::Tampered { directory: self.directory.clone(), what: what.to_string() }
    }
}

/// Opens a file of the owner's alone, and makes it if it is not there.
fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Names the file in an error.
fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::File { path: path.into(), cause }
}
