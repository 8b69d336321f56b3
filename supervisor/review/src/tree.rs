//! A directory tree, in which no path follows a symlink or leads outside.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Dir, Mode, OFlags, ResolveFlags, fstat, openat2, readlinkat};
use rustix::io::{Errno, Result};

use crate::{Entry, Kind};

pub struct Tree(pub OwnedFd);

fn open(base: impl AsFd, path: &Path, flags: OFlags, within: ResolveFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(base, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS | within)
}

impl Tree {
    pub fn open(path: &Path) -> Result<Tree> {
        open(CWD, path, OFlags::DIRECTORY, ResolveFlags::empty()).map(Tree)
    }

    /// The empty path is the top.
    fn beneath(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let path = if path.is_empty() { Path::new(".") } else { path };
        open(&self.0, path, flags, ResolveFlags::BENEATH)
    }

    pub fn subtree(&self, path: &Path) -> Result<Tree> {
        self.beneath(path, OFlags::DIRECTORY).map(Tree)
    }

    /// It does not wait, should a FIFO have taken the file's place.
    pub fn file(&self, path: &Path) -> Result<File> {
        self.beneath(path, OFlags::NONBLOCK).map(File::from)
    }

    /// The directory that holds `path`, and its name there.
    pub fn place<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::BUSY)?;
        Ok((self.beneath(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        match self.beneath(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            found => Ok(Some(Entry::from(fstat(found?)?))),
        }
    }

    pub fn names(&self) -> Result<Vec<OsString>> {
        let name = |it: rustix::fs::DirEntry| OsStr::from_bytes(it.file_name().to_bytes()).into();
        let names = Dir::read_from(&self.0)?.map(|entry| entry.map(name));
        names.filter(|it| !it.as_ref().is_ok_and(|it| it == "." || it == "..")).collect()
    }

    pub fn read(&self, path: &Path, kind: Kind, most: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        match kind {
            Kind::File => _ = self.file(path)?.take(most).read_to_end(&mut content)?,
            Kind::Symlink => {
                content = readlinkat(self.beneath(path, OFlags::PATH)?, "", content)?.into_bytes()
            }
            _ => {}
        }
        Ok(content)
    }

    /// Whether both trees have the same content at `path`, where each has this kind and one size.
    pub fn agrees_with(&self, other: &Tree, path: &Path, kind: Kind) -> io::Result<bool> {
        if kind != Kind::File {
            return Ok(self.read(path, kind, 0)? == other.read(path, kind, 0)?);
        }
        let reader = |tree: &Tree| tree.file(path).map(|it| BufReader::with_capacity(1 << 16, it));
        let (mut ours, mut theirs) = (reader(self)?, reader(other)?);
        loop {
            let (left, right) = (ours.fill_buf()?, theirs.fill_buf()?);
            let len = left.len().min(right.len());
            if len == 0 || left[..len] != right[..len] {
                return Ok(left.is_empty() && right.is_empty());
            }
            ours.consume(len);
            theirs.consume(len);
        }
    }
}
