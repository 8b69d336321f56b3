//! Changes to a workspace that wait for a person.
//!
//! A reviewed run sees its workspace through overlayfs, whose upper layer is kept here. Nothing is
//! copied at the start, so what the user has changed since is told by the time of each file's last
//! change, and by notes of what was there when the agent first touched it.

#![forbid(unsafe_code)]

mod apply;
mod change;
mod git_index;
mod notes;
mod scan;
mod steps;
mod tree;

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub use change::{Change, Entry, Kind, choose};
pub use notes::Watcher;
pub use steps::Recovery;

use notes::Note;
use tree::Tree;

const FORMAT: u32 = 1;
const DIRECTORY: &str = "reviews";
const HEAD: &str = "review.json";
const UPPER: &str = "upper";
const WORK: &str = "work";

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    format: u32,
    pub run: String,
    pub name: Option<String>,
    pub workspace: PathBuf,
    pub started: Timestamp,
    /// What git had staged then.
    staged: Option<String>,
}

pub struct Review {
    pub head: Head,
    directory: PathBuf,
    /// Locked by the run while it lives, and by whoever applies or discards.
    handle: File,
}

impl Review {
    /// Makes an empty review, and holds it.
    pub fn begin(state: &Path, run: &str, name: Option<&str>, workspace: &Path) -> Result<Review> {
        let started = Timestamp::now();
        ensure!(
            !state.canonicalize()?.starts_with(workspace),
            "--review keeps its changes in {}, which is inside the workspace; set XDG_STATE_HOME to a directory outside it",
            state.display()
        );
        let mut earlier = Review::pending(state)?;
        earlier.retain(|it| it.head.workspace == workspace);
        ensure!(
            !earlier.iter().any(Review::is_half_applied),
            "an apply in this workspace is not finished; `agent-run diff` sees to one that was cut short"
        );
        let directory = state.join(DIRECTORY).join(run);
        let handle = lay_out(&directory, workspace)
            .inspect_err(|_| _ = fs::remove_dir_all(&directory))
            .with_context(|| format!("cannot keep a review in {}", directory.display()))?;
        let head = Head {
            format: FORMAT,
            run: run.into(),
            name: name.map(Into::into),
            workspace: workspace.into(),
            started,
            staged: git_index::staged(&Tree::open(workspace)?),
        };
        store(&directory.join(HEAD), &head)?;
        for review in earlier {
            review.note([Note::Superseded])?;
        }
        // Files are stamped by a clock that lags. From here on, none gets a stamp before the start.
        while nanoseconds(clock_gettime(ClockId::RealtimeCoarse)) <= started.as_nanosecond()
            && Timestamp::now() >= started
        {
            std::thread::sleep(Duration::from_micros(250));
        }
        Ok(Review { head, directory, handle })
    }

    /// Oldest first.
    pub fn pending(state: &Path) -> Result<Vec<Review>> {
        let mut reviews = Vec::new();
        for entry in fs::read_dir(state.join(DIRECTORY)).into_iter().flatten() {
            let (directory, newer) = (entry?.path(), "it takes a newer agent-run");
            let read = || -> Result<_> {
                let Some(head) = load::<Head>(&directory.join(HEAD))? else { return Ok(None) };
                ensure!(head.format == FORMAT, newer);
                Ok(Some((head, File::open(&directory)?)))
            };
            let read = read().with_context(|| format!("cannot read {}", directory.display()))?;
            reviews.extend(read.map(|(head, handle)| Review { head, directory, handle }));
        }
        reviews.sort_by_key(|it| it.head.started);
        Ok(reviews)
    }

    /// The upper layer, and overlayfs's own directory.
    pub fn layers(&self) -> [PathBuf; 2] {
        [UPPER, WORK].map(|name| self.directory.join(name))
    }

    /// False while its run lives, or someone else works on it.
    pub fn hold(&self) -> bool {
        self.handle.try_lock().is_ok() && self.directory.join(HEAD).exists()
    }

    /// Whether a later run in the same workspace has been reviewed.
    pub fn is_superseded(&self) -> Result<bool> {
        Ok(self.notes()?.superseded)
    }

    /// Leaves these changes out from now on.
    pub fn settle<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        self.note(paths.into_iter().map(|path| Note::Settled(path.into())))
    }

    pub fn remove(self) -> Result<()> {
        // First, since half an upper layer would read as other changes.
        fs::remove_file(self.directory.join(HEAD))?;
        self.handle.sync_all()?;
        // Overlayfs leaves this one with no permissions.
        _ = fs::remove_dir(self.directory.join(WORK).join(WORK));
        fs::remove_dir_all(&self.directory)
            .with_context(|| format!("cannot remove {}", self.directory.display()))
    }

    /// The workspace as it is, and the upper layer.
    fn trees(&self) -> Result<[Tree; 2]> {
        let workspace = &self.head.workspace;
        let host = Tree::open(workspace)
            .with_context(|| format!("cannot open the workspace {}", workspace.display()))?;
        Ok([host, Tree::open(&self.directory.join(UPPER).canonicalize()?)?])
    }

    /// The content of a change's two sides: a file's bytes, up to `most`, or a symlink's target.
    pub fn contents(&self, change: &Change, most: u64) -> Result<[Vec<u8>; 2]> {
        let [host, upper] = self.trees()?;
        let read = |tree: Tree, entry: Option<Entry>| {
            entry.map_or(Ok(Vec::new()), |entry| tree.read(&change.path, entry.kind, most))
        };
        Ok([read(host, change.before)?, read(upper, change.after)?])
    }
}

fn lay_out(directory: &Path, workspace: &Path) -> Result<File> {
    let upper = directory.join(UPPER);
    for layer in [&upper, &directory.join(WORK)] {
        DirBuilder::new().recursive(true).mode(0o700).create(layer)?;
    }
    let handle = File::open(directory)?;
    handle.lock()?;
    // Without them overlayfs still mounts, and then loses track of replaced directories.
    rustix::fs::fsetxattr(&handle, "user.agent-run", b"", rustix::fs::XattrFlags::empty())
        .context(
            "its file system has no extended attributes; set XDG_STATE_HOME to one that has",
        )?;
    // The top of the overlay shows as its upper layer does.
    let top = workspace.metadata()?;
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(&upper, Some(top.uid()), Some(top.gid()))?;
    }
    fs::set_permissions(&upper, top.permissions())?;
    Ok(handle)
}

fn nanoseconds(time: rustix::time::Timespec) -> i128 {
    i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec)
}

/// Whole or not at all, even after a power cut.
fn store(path: &Path, value: &impl Serialize) -> Result<()> {
    let unfinished = path.with_extension("new");
    let mut file = File::create(&unfinished)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.sync_data()?;
    fs::rename(unfinished, path)?;
    Ok(File::open(path.with_file_name(""))?.sync_all()?)
}

fn load<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
    }
}
