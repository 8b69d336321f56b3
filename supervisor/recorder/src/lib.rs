//! The record of runs and their events, in SQLite.

#![forbid(unsafe_code)]

mod model;
mod read;
mod schema;
mod write;

use std::fs::{DirBuilder, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub use model::{Event, Recorded, Run, Verdict, text};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot create {}: {cause}; set XDG_STATE_HOME to a directory that you can write to", path.display())]
    Create { path: PathBuf, cause: std::io::Error },
    #[error("cannot use the record {}: {cause}", path.display())]
    Database { path: PathBuf, cause: rusqlite::Error },
    #[error("the record {} has format {found}, which needs a newer agent-run", path.display())]
    Newer { path: PathBuf, found: u32 },
    #[error("no run has been recorded yet")]
    Empty,
    #[error("no run has the id or name `{0}`; `agent-run log --runs` lists them")]
    NoSuchRun(String),
    #[error("several runs have an id that begins with `{0}`; give more of it")]
    Ambiguous(String),
}

pub struct Record {
    path: PathBuf,
    connection: rusqlite::Connection,
}

impl Record {
    /// Opens the record in `directory`, which must exist. It is made if it is not there.
    pub fn open(directory: &Path) -> Result<Record, Error> {
        let path = directory.join("record.db");
        // SQLite would make it readable by all, and gives its other files the same mode.
        if !path.exists() {
            let created = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
            created.map_err(|cause| Error::Create { path: path.clone(), cause })?;
        }
        match schema::open(&path) {
            Ok((connection, schema::VERSION)) => Ok(Record { path, connection }),
            Ok((_, found)) => Err(Error::Newer { path, found }),
            Err(cause) => Err(Error::Database { path, cause }),
        }
    }

    /// Makes the state directory, for its owner alone.
    pub fn prepare(directory: &Path) -> Result<(), Error> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        created.map_err(|cause| Error::Create { path: directory.into(), cause })
    }

    fn using<T>(
        &self,
        work: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        work(&self.connection).map_err(|cause| Error::Database { path: self.path.clone(), cause })
    }
}
