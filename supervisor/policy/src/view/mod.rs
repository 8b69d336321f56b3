//! The run's view of the file system, as plain data for the sandbox to build.

mod authority;
mod plan;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Rule;
use crate::glob::{self, PathGlob, Token};

pub(crate) use authority::BUNDLE_VARIABLES;
pub use authority::{BUNDLE, Store};
pub(crate) use plan::Planner;

pub const HOSTNAME: &str = "agent-run";

/// Where the run is told to find its DNS server.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// Ends the name of each workspace's directory of caches, on the host.
const CACHE_MARK: &str = ".agent-run-cache";

/// Whether a path or URL names the place where the host stores a cache. No rule protects what is in
/// there, so nothing that the host follows may be made to lead to it.
pub fn leads_to_cache(text: &[u8]) -> bool {
    text.windows(CACHE_MARK.len()).any(|window| window == CACHE_MARK.as_bytes())
}

/// Where the mount of a mirrored directory goes when it is replaced. Were it only detached, the
/// paths within it would seem to start at `/`, and be judged so.
pub const RETIRED: &str = "/dev/.retired";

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
    /// A file that is put into a cache unless it is there, and is then the run's to change.
    Seed {
        content: Vec<u8>,
    },
    /// `agent-run` itself.
    OwnProgram,
    /// Its content comes from the gateway, at launch.
    Authorities(Store),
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

/// The entries of a host directory that a glob grants.
#[derive(Clone, Debug)]
struct Mirror {
    directory: PathBuf,
    name: Vec<Token>,
    writable: bool,
}

#[derive(Debug, Default)]
pub struct View {
    /// Ancestors sort before what is beneath them, which is the order to build in.
    pub nodes: BTreeMap<PathBuf, Node>,
    /// Entries that are granted one by one, while their directory is not, and whether each is
    /// writable. The sandbox mirrors them as they are made, replaced and removed on either side.
    entries: BTreeMap<PathBuf, bool>,
    mirrors: Vec<Mirror>,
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

    /// Whether the run has the host's entry at `path`, or one just like it.
    pub(crate) fn has(&self, path: &Path) -> bool {
        self.shows_host(path) || matches!(self.nodes.get(path), Some(Node::Link { .. }))
    }

    /// Whether the run gets a file of our making at `path`.
    pub(crate) fn stands_in_for(&self, path: &Path) -> bool {
        matches!(self.nodes.get(path), Some(Node::Text { .. } | Node::Authorities(_)))
    }

    /// Whether the gateway may open TLS, and so needs an authority that the run trusts.
    pub fn trusts_gateway(&self) -> bool {
        self.nodes.contains_key(Path::new(BUNDLE))
    }

    /// Whether the walls alone would let the run write to the host's file at `path`.
    pub fn writes_host(&self, path: &Path) -> bool {
        let mounted = matches!(
            self.enclosing(path),
            Some((_, Node::Host { writable: true, .. } | Node::Device { writable: true }))
        );
        mounted || path.ancestors().any(|entry| self.mirrored(entry) == Some(true))
    }

    /// The host's paths that are asked for, and whether each is writable.
    pub(crate) fn grants(&self) -> impl Iterator<Item = (&Path, bool)> {
        let mounts = self.nodes.iter().filter_map(|(path, node)| match node {
            Node::Host { writable, .. } | Node::Device { writable } => Some((path, *writable)),
            _ => None,
        });
        let entries = self.entries.iter().map(|(path, writable)| (path, *writable));
        mounts.chain(entries).map(|(path, writable)| (path.as_path(), writable))
    }

    /// The directories that have mirrored entries, and whether any of those is writable.
    pub fn mirrored_directories(&self) -> BTreeMap<&Path, bool> {
        let named =
            self.entries.iter().filter_map(|(path, writable)| Some((path.parent()?, *writable)));
        let mut directories = BTreeMap::new();
        for (directory, writable) in
            named.chain(self.mirrors.iter().map(|it| (it.directory.as_path(), it.writable)))
        {
            *directories.entry(directory).or_default() |= writable;
        }
        directories
    }

    /// Whether `path` is a mirrored entry and, if so, whether it is writable.
    pub fn mirrored(&self, path: &Path) -> Option<bool> {
        let (directory, name) = (path.parent()?, path.file_name()?.as_bytes());
        let mirrors = self
            .mirrors
            .iter()
            .filter(|it| it.directory == directory && glob::matches(&it.name, name));
        let writable =
            mirrors.map(|mirror| mirror.writable).max().max(self.entries.get(path).copied())?;
        // A glob does not displace what is the run's own, and adds nothing to a wider grant.
        match self.nodes.get(path) {
            None | Some(Node::Directory) => Some(writable),
            Some(Node::Host { writable: wider, .. }) => Some(writable || *wider),
            Some(_) => None,
        }
    }
}
