//! The run's view of the file system, as plain data for the sandbox to build.

mod plan;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Rule;
use crate::glob::{self, PathGlob, Token};

pub(crate) use plan::Planner;

pub const HOSTNAME: &str = "agent-run";

/// Where the run is told to find its DNS server.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::LOCALHOST;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    /// The host's own directory or file, at the same path.
    Host {
        writable: bool,
        directory: bool,
    },
    Device {
        writable: bool,
    },
    /// A directory that starts empty and ends with the run.
    Empty {
        writable: bool,
    },
    /// A directory that outlives the run, stored at `source`.
    Cache {
        source: PathBuf,
    },
    /// A directory that only has to exist.
    Directory,
    Link {
        target: PathBuf,
    },
    Text {
        content: Vec<u8>,
    },
    Proc,
    Terminals,
}

/// What a node is placed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// The run's own memory, where anything can be made.
    Scaffold,
    /// A cache, whose contents an earlier run chose.
    Cache,
    /// The host's files, where nothing is ever made.
    Host,
}

/// Entries of a host directory that are granted one by one, while the directory is not. The
/// sandbox keeps them in step as they are made, replaced and removed on either side.
#[derive(Clone, Debug)]
pub struct Mirror {
    pub directory: PathBuf,
    name: Vec<Token>,
    pub writable: bool,
}

#[derive(Debug, Default)]
pub struct View {
    /// Ancestors sort before what is beneath them, which is the order to build in.
    pub nodes: BTreeMap<PathBuf, Node>,
    pub mirrors: Vec<Mirror>,
    pub cwd: PathBuf,
    /// The entries of the matcher's scratch list, outermost first.
    pub(crate) scratch: Vec<(Rule, PathGlob)>,
}

impl View {
    /// The nearest node at or above `path` that decides what is there.
    fn enclosing(&self, path: &Path) -> Option<(&PathBuf, &Node)> {
        let mut nodes = path.ancestors().filter_map(|dir| self.nodes.get_key_value(dir));
        nodes.find(|(_, node)| **node != Node::Directory)
    }

    pub fn ground(&self, path: &Path) -> Ground {
        match path.parent().and_then(|parent| self.enclosing(parent)) {
            Some((_, Node::Host { .. } | Node::Proc)) => Ground::Host,
            Some((_, Node::Cache { .. })) => Ground::Cache,
            _ => Ground::Scaffold,
        }
    }

    /// Whether the run sees the host's own file at `path`.
    pub fn shows_host(&self, path: &Path) -> bool {
        path.ancestors().any(|entry| self.mirrored(entry).is_some())
            || matches!(
                self.enclosing(path),
                Some((_, Node::Host { .. } | Node::Device { .. } | Node::Proc | Node::Terminals))
            )
    }

    /// Whether `path` is a mirrored entry and, if so, whether it is writable.
    pub fn mirrored(&self, path: &Path) -> Option<bool> {
        let (directory, name) = (path.parent()?, path.file_name()?.as_bytes());
        let mirrors = self
            .mirrors
            .iter()
            .filter(|it| it.directory == directory && glob::matches(&it.name, name));
        let writable = mirrors.map(|mirror| mirror.writable).max()?;
        // A glob does not displace what is the run's own, and adds nothing to a wider grant.
        match self.nodes.get(path) {
            None | Some(Node::Directory) => Some(writable),
            Some(Node::Host { writable: wider, .. }) => Some(writable || *wider),
            Some(_) => None,
        }
    }
}
