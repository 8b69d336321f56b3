//! Following the host's symlinks, and keeping the ones that were followed.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The kernel's limit.
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Missing,
    Directory,
    Device,
    /// A regular file, socket or FIFO.
    File,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub at: PathBuf,
    pub target: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolved {
    /// Free of symlinks. What does not exist is taken as written.
    pub path: PathBuf,
    pub kind: Kind,
    pub links: Vec<Link>,
}

/// Remembers what it has seen, so that a policy is compiled against one picture of the host.
#[derive(Default)]
pub struct Resolver {
    seen: RefCell<FxHashMap<OsString, Result<Kind, PathBuf>>>,
}

impl Resolver {
    pub fn resolve(&self, path: &Path) -> Resolved {
        let mut out = Resolved { path: "/".into(), kind: Kind::Directory, links: Vec::new() };
        self.follow(path, &mut out);
        out
    }

    fn follow(&self, path: &Path, out: &mut Resolved) {
        for name in path {
            if name == "/" {
                out.path = "/".into();
            } else if name == ".." {
                out.path.pop();
                out.kind = self.look(&out.path).unwrap_or(Kind::Missing);
            } else if name != "." {
                out.path.push(name);
                let found = if out.kind == Kind::Directory {
                    self.look(&out.path)
                } else {
                    Ok(Kind::Missing)
                };
                match found {
                    Ok(kind) => out.kind = kind,
                    Err(_) if out.links.len() == MAX_LINKS => out.kind = Kind::Missing,
                    Err(target) => {
                        out.links.push(Link { at: out.path.clone(), target: target.clone() });
                        out.path.pop();
                        self.follow(&target, out);
                    }
                }
            }
        }
    }

    /// What is at `path`, or the target of the symlink that is.
    fn look(&self, path: &Path) -> Result<Kind, PathBuf> {
        if let Some(known) = self.seen.borrow().get(path.as_os_str()) {
            return known.clone();
        }
        let found = match path.symlink_metadata().map(|it| it.file_type()) {
            Ok(it) if it.is_symlink() => fs::read_link(path).map_or(Ok(Kind::Missing), Err),
            Ok(it) if it.is_dir() => Ok(Kind::Directory),
            Ok(it) if it.is_char_device() || it.is_block_device() => Ok(Kind::Device),
            Ok(_) => Ok(Kind::File),
            Err(_) => Ok(Kind::Missing),
        };
        self.seen.borrow_mut().insert(path.into(), found.clone());
        found
    }
}
