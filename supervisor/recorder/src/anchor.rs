//! Where the record ends, kept outside the database: the number of the latest run, and the tip of
//! each run that has not ended. Each is written after what it speaks of, so a crash leaves it behind
//! the database and never ahead.
//!
//! A run's writer keeps its anchor locked, which is how a live run is told from a crashed one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::chain::{Purpose, Tip};
use crate::key::{Key, PublicKey, Signature};
use crate::model::{Mark, json};
use crate::{Record, Result, at, open_private};

const DIRECTORY: &str = "anchors";
const HEAD: &str = "head";

/// Every version of an anchor has this length, so that it is rewritten in place, even on a full disk.
const LEN: usize = 320;

fn store(file: &File, value: &impl Serialize) -> io::Result<()> {
    file.write_all_at(format!("{:1$}\n", json(value), LEN - 1).as_bytes(), 0)
}

fn load<T: DeserializeOwned>(file: &File) -> Option<T> {
    let mut bytes = [0; LEN];
    file.read_exact_at(&mut bytes, 0).ok().and_then(|()| serde_json::from_slice(&bytes).ok())
}

fn store_head(file: &File, number: i64, key: &Key) -> io::Result<()> {
    store(file, &(number, key.sign(&(Purpose::Head, number))))
}

/// One that exists is left, so that losing the key does not hide what else was lost.
pub fn create_head(directory: &Path, key: &Key) -> io::Result<()> {
    fs::create_dir_all(directory.join(DIRECTORY))?;
    let file = open_private(&directory.join(DIRECTORY).join(HEAD))?;
    if file.metadata()?.len() == 0 { store_head(&file, 0, key) } else { Ok(()) }
}

/// The anchor of the whole record. While it is held, no other run can begin.
pub struct Head {
    file: File,
    path: PathBuf,
    /// `None` if the anchor is missing or damaged.
    claimed: Option<(i64, Signature)>,
}

impl Head {
    /// The latest run's number, unchecked: a false one only leaves a gap that verification finds.
    pub fn claimed(&self) -> i64 {
        self.claimed.map_or(0, |(number, _)| number)
    }

    pub fn verified(&self, key: &PublicKey) -> Option<i64> {
        self.claimed.filter(|(number, by)| key.signed(&(Purpose::Head, number), by)).map(|it| it.0)
    }

    pub fn advance(self, number: i64, key: &Key) -> Result<()> {
        store_head(&self.file, number, key).map_err(at(&self.path))
    }
}

/// The anchor of a run that is being written.
pub struct Anchor {
    file: File,
    path: PathBuf,
}

impl Anchor {
    pub fn advance(&self, run: &str, tip: Tip, key: &Key) -> Result<()> {
        store(&self.file, &tip.mark(Purpose::Anchor, run, key)).map_err(at(&self.path))
    }

    pub fn remove(self) -> Result<()> {
        fs::remove_file(&self.path).map_err(at(&self.path))
    }
}

impl Record {
    /// An id comes from the database or a client, and must not lead to another file.
    fn anchor_path(&self, run: &str) -> PathBuf {
        let name: String = run.chars().filter(char::is_ascii_hexdigit).take(64).collect();
        self.directory.join(DIRECTORY).join(format!("run-{name}"))
    }

    pub(crate) fn hold_head(&self) -> Result<Head> {
        let path = self.directory.join(DIRECTORY).join(HEAD);
        let file = open_private(&path).and_then(|file| file.lock().map(|()| file));
        let file = file.map_err(at(&path))?;
        Ok(Head { claimed: load(&file), file, path })
    }

    /// Waits until the run has no other writer.
    pub(crate) fn hold_anchor(&self, run: &str) -> Result<Anchor> {
        let path = self.anchor_path(run);
        let file = open_private(&path).and_then(|file| file.lock().map(|()| file));
        Ok(Anchor { file: file.map_err(at(&path))?, path })
    }

    pub(crate) fn read_anchor(&self, run: &str) -> Option<Mark> {
        let file = File::open(self.anchor_path(run)).ok()?;
        // Its writer may be in the middle of it.
        let mut last = load(&file);
        loop {
            let next = load(&file);
            if std::mem::replace(&mut last, next) == last {
                return last;
            }
        }
    }

    pub(crate) fn drop_anchor(&self, run: &str) {
        _ = fs::remove_file(self.anchor_path(run));
    }

    pub(crate) fn is_being_written(&self, run: &str) -> bool {
        File::open(self.anchor_path(run)).is_ok_and(|file| file.try_lock_shared().is_err())
    }
}
