//! One path's change, and which changes go together.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Fifo,
    /// A socket or a device. In the upper layer, a device marks a deletion.
    Other,
}

/// Times are in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub mode: u32,
    pub size: u64,
    pub(crate) inode: u64,
    pub(crate) owner: (u32, u32),
    pub(crate) modified: i128,
    /// No program can set this one.
    pub(crate) changed: i128,
}

impl From<Stat> for Entry {
    fn from(stat: Stat) -> Entry {
        let time = |seconds, nanos| i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
        Entry {
            kind: match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile => Kind::File,
                FileType::Directory => Kind::Directory,
                FileType::Symlink => Kind::Symlink,
                FileType::Fifo => Kind::Fifo,
                _ => Kind::Other,
            },
            mode: stat.st_mode & 0o7777,
            size: stat.st_size as u64,
            inode: stat.st_ino,
            owner: (stat.st_uid, stat.st_gid),
            modified: time(stat.st_mtime, stat.st_mtime_nsec),
            changed: time(stat.st_ctime, stat.st_ctime_nsec),
        }
    }
}

pub fn is_directory(entry: Option<Entry>) -> bool {
    entry.is_some_and(|it| it.kind == Kind::Directory)
}

#[derive(Clone, Debug)]
pub struct Change {
    /// From the workspace, which is itself the empty path.
    pub path: PathBuf,
    /// What the workspace has now.
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    /// The other name, if a deletion and an addition have the same content.
    pub renamed: Option<PathBuf>,
    /// Whether the user has changed the path since the run began.
    pub conflicts: bool,
}

impl Change {
    pub(crate) fn makes_directory(&self) -> bool {
        is_directory(self.after) && !is_directory(self.before)
    }

    pub(crate) fn removes_directory(&self) -> bool {
        is_directory(self.before) && !is_directory(self.after)
    }
}

/// Splits `changes` into those at or beneath `paths`, with all that must go with them, and the rest.
/// A rename goes whole. A file that is applied needs its new directories, and one whose deletion is
/// dropped needs its old ones.
pub fn choose(
    changes: Vec<Change>,
    paths: &[PathBuf],
    to_apply: bool,
) -> (Vec<Change>, Vec<Change>) {
    let paths: HashSet<_> = paths.iter().map(PathBuf::as_path).collect();
    let named = changes.iter().filter(|it| it.path.ancestors().any(|it| paths.contains(it)));
    let by_path: HashMap<&Path, _> = changes.iter().map(|it| (it.path.as_path(), it)).collect();
    let is_needed =
        |it: &&&Change| if to_apply { it.makes_directory() } else { it.removes_directory() };
    let mut chosen = HashSet::<PathBuf>::new();
    for path in named.flat_map(|it| it.renamed.iter().chain([&it.path])) {
        let above = path.ancestors().filter_map(|it| by_path.get(it)).filter(is_needed);
        chosen.extend(above.map(|it| it.path.clone()).chain([path.clone()]));
    }
    changes.into_iter().partition(|it| chosen.contains(&it.path))
}
