//! From the upper layer to a list of changes. The cost follows what the agent touched.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::change::is_directory;
use crate::notes::Notes;
use crate::tree::Tree;
use crate::{Change, Entry, Head, Kind, Review, git_index};

/// On a directory of the upper layer that hides all of the workspace's.
const OPAQUE: &str = "user.overlay.opaque";

struct Scan<'a> {
    head: &'a Head,
    host: Tree,
    upper: Tree,
    notes: Notes,
    changes: Vec<Change>,
    unchanged: Vec<PathBuf>,
    waiting: Vec<(PathBuf, Within)>,
}

/// What is true of a directory above a path.
#[derive(Clone, Copy, Default)]
struct Within {
    /// The upper layer alone says what is in it.
    hides: bool,
    /// The user has moved it here, which leaves no stamp on what is in it.
    moved: bool,
}

impl Review {
    /// A directory comes before what is in it.
    pub fn changes(&self) -> Result<Vec<Change>> {
        self.scan().map(|scan| scan.changes)
    }

    /// The same, once the run has ended. A file that it has only copied up is settled, or else the
    /// copy would come to undo the user's next edit.
    pub fn conclude(&self) -> Result<Vec<Change>> {
        let Scan { changes, unchanged, .. } = self.scan()?;
        self.settle(unchanged.iter().map(PathBuf::as_path)).map(|()| changes)
    }

    fn scan(&self) -> Result<Scan<'_>> {
        let ([host, upper], notes) = (self.trees()?, self.notes()?);
        let (changes, unchanged, waiting) = (Vec::new(), Vec::new(), vec![Default::default()]);
        let mut scan = Scan { head: &self.head, host, upper, notes, changes, unchanged, waiting };
        while let Some((path, within)) = scan.waiting.pop() {
            scan.visit(&path, within)
                .with_context(|| format!("cannot compare {}", path.display()))?;
        }
        scan.pair_renames();
        Ok(scan)
    }
}

impl Scan<'_> {
    fn visit(&mut self, path: &Path, within: Within) -> Result<()> {
        let before = self.host.entry(path)?;
        // A socket means nothing once its run has ended.
        let after = self.upper.entry(path)?.filter(|it| it.kind != Kind::Other);
        let (mut names, mut hides) = (BTreeSet::new(), within.hides);
        if is_directory(after) {
            let directory = self.upper.subtree(path)?;
            let mut value = [0];
            hides |=
                rustix::fs::fgetxattr(&directory.0, OPAQUE, &mut value).is_ok() && value == *b"y";
            names.extend(directory.names()?);
        }
        hides |= !is_directory(after);
        if hides && is_directory(before) {
            names.extend(self.host.subtree(path)?.names()?);
        }
        let is_settled = self.notes.settled.contains(path);
        // A change to its entries would have set both times.
        let is_moved = |it: Entry| self.is_recent(path, it) && it.changed != it.modified;
        let moved = within.moved
            || (path.parent().is_some() && !is_settled && before.is_some_and(is_moved));
        self.waiting
            .extend(names.into_iter().rev().map(|name| (path.join(name), Within { hides, moved })));

        if is_settled {
            return Ok(());
        }
        if !self.differs(path, before, after)? {
            self.unchanged
                .extend(after.filter(|it| it.kind != Kind::Directory).map(|_| path.into()));
            return Ok(());
        }
        let conflicts =
            (within.moved && before.is_some()) || self.is_changed_by_user(path, before, after);
        self.changes.push(Change { path: path.into(), before, after, renamed: None, conflicts });
        Ok(())
    }

    fn differs(&self, path: &Path, before: Option<Entry>, after: Option<Entry>) -> Result<bool> {
        let (Some(before), Some(after)) = (before, after) else {
            return Ok(before.is_some() || after.is_some());
        };
        Ok(match (before.kind, after.kind) {
            // It may be in the upper layer only for the sake of what is in it.
            (Kind::Directory, Kind::Directory) => {
                let by_agent = self.notes.found.contains_key(path) || !self.is_recent(path, before);
                before.mode != after.mode && by_agent
            }
            _ if self.stages_as_at_start(path, &self.upper) => false,
            (kind, _) => {
                (kind, before.mode, before.size) != (after.kind, after.mode, after.size)
                    || !self.host.agrees_with(&self.upper, path, kind)?
            }
        })
    }

    fn stages_as_at_start(&self, path: &Path, tree: &Tree) -> bool {
        path == Path::new(git_index::PATH)
            && self.head.staged.is_some()
            && self.head.staged == git_index::staged(tree)
    }

    fn is_recent(&self, path: &Path, entry: Entry) -> bool {
        // Some file systems keep whole seconds, or even pairs of them.
        let rounding = if entry.changed % 1_000_000_000 == 0 { 2_000_000_000 } else { 0 };
        entry.changed + rounding > self.head.started.as_nanosecond()
            && self.notes.restored.get(path) != Some(&entry.changed)
    }

    fn is_changed_by_user(&self, path: &Path, now: Option<Entry>, after: Option<Entry>) -> bool {
        match (self.notes.found.get(path), now) {
            _ if self.stages_as_at_start(path, &self.host) => false,
            (None, None) => self.notes.above.contains(path),
            (Some(None), None) => false,
            (None, Some(now)) => self.is_recent(path, now),
            (Some(Some(_)), None) => true,
            (Some(None), Some(now)) => !(now.kind == Kind::Directory && is_directory(after)),
            // A directory's time moves with its entries, and those are judged themselves.
            (Some(Some(then)), Some(now)) if now.kind == Kind::Directory => {
                (then.kind, then.inode, then.mode) != (now.kind, now.inode, now.mode)
            }
            (Some(Some(then)), Some(now)) => then.inode != now.inode || self.is_recent(path, now),
        }
    }

    /// A rename keeps a file's size, time and content.
    fn pair_renames(&mut self) {
        let size = |side: Option<Entry>, other: Option<Entry>| {
            side.filter(|it| it.kind == Kind::File && it.size > 0 && other.is_none())
                .map(|it| (it.size, it.modified))
        };
        let (deleted, added) =
            (|it: &Change| size(it.before, it.after), |it: &Change| size(it.after, it.before));
        let lost: HashSet<_> = self.changes.iter().filter_map(deleted).collect();
        let sizes: HashSet<_> =
            self.changes.iter().filter_map(added).filter(|it| lost.contains(it)).collect();
        let digest = |tree: &Tree, change: &Change, size: Option<_>| {
            let size = size.filter(|it| sizes.contains(it))?;
            let mut hasher = digest_io::IoWrapper(Sha256::new());
            std::io::copy(&mut tree.file(&change.path).ok()?, &mut hasher).ok()?;
            Some((size, hasher.0.finalize()))
        };
        let mut sources = HashMap::<_, Vec<_>>::new();
        for (at, change) in self.changes.iter().enumerate().rev() {
            if let Some(digest) = digest(&self.host, change, deleted(change)) {
                sources.entry(digest).or_default().push(at);
            }
        }
        for to in 0..self.changes.len() {
            let content = digest(&self.upper, &self.changes[to], added(&self.changes[to]));
            if let Some(from) = content.and_then(|it| sources.get_mut(&it)?.pop()) {
                self.changes[to].renamed = Some(self.changes[from].path.clone());
                self.changes[from].renamed = Some(self.changes[to].path.clone());
            }
        }
    }
}
