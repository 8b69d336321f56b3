//! From grants to mounts.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::authority::host_stores;
use super::{BUNDLE, CACHE_MARK, Ground, HOSTNAME, Mirror, Node, RESOLVER, Store, View};
use crate::builtin::Given;
use crate::files::grant::{Located, PathRule};
use crate::glob::{self, Part, PathGlob, Token};
use crate::resolve::{Kind, Resolved, Resolver};
use crate::{Context, Error, Key, Rule, inside};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

pub(crate) struct Planner<'a> {
    view: View,
    context: &'a Context,
    resolver: &'a Resolver,
    /// Why each scratch directory is there.
    reasons: BTreeMap<PathBuf, Rule>,
    links: Vec<&'a Resolved>,
}

impl<'a> Planner<'a> {
    pub fn new(rules: &'a [PathRule], context: &'a Context, resolver: &'a Resolver) -> Planner<'a> {
        let mut planner = Planner {
            view: View::default(),
            context,
            resolver,
            reasons: BTreeMap::new(),
            links: Vec::new(),
        };
        planner.add_kernel_files();
        let mut grants = standing(rules, &[Key::Read, Key::Write, Key::Ask]);
        grants.sort_by(|a, b| a.1.found.path.cmp(&b.1.found.path));
        for (rule, place) in standing(rules, &[Key::Private, Key::Cache]) {
            planner.add_scratch(rule, place, &grants);
        }
        // HOME may lie in another private directory, which would hide it from a grant of its parent.
        let home = resolver.resolve(&context.home);
        let around = grants
            .iter()
            .filter(|(_, it)| it.is_literal() && home.path.starts_with(&it.found.path));
        if let Some(writable) = around.map(|(rule, _)| rule.may_write()).max()
            && matches!(planner.view.enclosing(&home.path), Some((at, Node::Empty { .. })) if *at != home.path)
        {
            planner.add_host(&home.path, home.kind, writable);
        }
        for (rule, place) in grants {
            planner.add_grant(rule, place);
        }
        planner
    }

    fn add_kernel_files(&mut self) {
        let nodes = &mut self.view.nodes;
        let dev = Path::new("/dev");
        nodes.insert("/proc".into(), Node::Proc);
        nodes.insert(dev.into(), Node::Empty { writable: false });
        nodes.insert(inside::DIRECTORY.into(), Node::Directory);
        nodes.insert(inside::PROGRAM.into(), Node::OwnProgram);
        nodes.insert(dev.join("pts"), Node::Terminals);
        nodes.extend(DEVICES.map(|name| (dev.join(name), Node::Device { writable: true })));
        nodes.extend(
            DEVICE_LINKS
                .map(|(name, target)| (dev.join(name), Node::Link { target: target.into() })),
        );
    }

    fn add_scratch(&mut self, rule: &Rule, place: &'a Located, grants: &[(&Rule, &Located)]) {
        let path = &place.found.path;
        let is_home = place.written.prefix == self.context.home;
        // Whoever grants the real thing means it.
        let granted = grants.iter().any(|(grant, granted)| {
            let exact =
                granted.found.path == *path && (granted.is_literal() || rule.key == Key::Cache);
            let around = granted.is_literal() && path.starts_with(&granted.found.path);
            exact || (around && (grant.may_write() || is_home))
        });
        let reserved = path.parent().is_none()
            || path.starts_with("/proc")
            || self.view.nodes.contains_key(path);
        if reserved || (granted && rule.origin.is_builtin()) {
            return;
        }
        let node = match rule.key {
            Key::Cache => Node::Cache { source: self.cache_source(path) },
            _ => Node::Empty { writable: true },
        };
        self.view.nodes.insert(path.clone(), node);
        self.reasons.insert(path.clone(), rule.clone());
        self.links.push(&place.found);
    }

    fn cache_source(&self, path: &Path) -> PathBuf {
        let name = |path: &Path| {
            let readable: String =
                path.file_name().unwrap_or_default().to_string_lossy().chars().take(40).collect();
            format!("{readable}-{}", hex::encode(&Sha256::digest(path.as_os_str().as_bytes())[..8]))
        };
        self.context.cache_dir.join(name(&self.context.workspace) + CACHE_MARK).join(name(path))
    }

    fn add_grant(&mut self, rule: &Rule, place: &'a Located) {
        let Resolved { path, kind, .. } = &place.found;
        let writable = rule.may_write();
        self.links.push(&place.found);
        match self.view.enclosing(path) {
            Some((_, Node::Proc | Node::Terminals | Node::Link { .. })) => {}
            Some((at, Node::Empty { .. })) if at == path => {
                let name = match place.written.rest.first() {
                    Some(Part::Name(name)) => name.clone(),
                    _ => vec![Token::Star],
                };
                self.add_matching(Mirror { directory: path.clone(), name, writable });
            }
            Some((_, Node::Host { writable: wider, .. })) if *kind != Kind::Device => {
                if writable && !wider {
                    // A file, or a name to come, is changed through its directory.
                    let exists = |dir: &&Path| self.resolver.resolve(dir).kind == Kind::Directory;
                    let directory = path.ancestors().find(exists).unwrap_or(path);
                    self.add_host(directory, Kind::Directory, true);
                }
            }
            _ if matches!(kind, Kind::Directory | Kind::Device) => {
                self.add_host(path, *kind, writable)
            }
            _ if rule.origin.is_builtin() => self.add_host(path, *kind, writable),
            _ => self.add_entry(path, *kind, writable),
        }
    }

    fn add_host(&mut self, path: &Path, kind: Kind, writable: bool) {
        let writable = writable
            || matches!(
                self.view.nodes.get(path),
                Some(Node::Host { writable: true, .. } | Node::Device { writable: true })
            );
        let node = match kind {
            Kind::Missing => return,
            Kind::Device => Node::Device { writable },
            Kind::Directory | Kind::File => {
                Node::Host { writable, directory: kind == Kind::Directory }
            }
        };
        self.view.nodes.insert(path.into(), node);
    }

    /// Grants one file or socket, or a name that does not exist yet.
    fn add_entry(&mut self, path: &Path, kind: Kind, writable: bool) {
        self.add_host(path, kind, writable);
        if let Some(directory) = path.parent() {
            self.view.nodes.entry(directory.into()).or_insert(Node::Directory);
        }
        *self.view.entries.entry(path.into()).or_default() |= writable;
    }

    fn add_matching(&mut self, mirror: Mirror) {
        let entries = fs::read_dir(&mirror.directory).into_iter().flatten().flatten();
        for entry in
            entries.filter(|entry| glob::matches(&mirror.name, entry.file_name().as_bytes()))
        {
            let found = self.resolver.resolve(&entry.path());
            let ours = self
                .view
                .nodes
                .get(&found.path)
                .is_some_and(|node| !matches!(node, Node::Host { .. } | Node::Directory));
            if found.links.is_empty() && !ours {
                self.add_host(&found.path, found.kind, mirror.writable);
            }
        }
        self.view.mirrors.push(mirror);
    }

    pub fn add_socket(&mut self, socket: &'a Resolved) {
        self.links.push(socket);
        if !self.view.shows_host(&socket.path) {
            self.add_entry(&socket.path, socket.kind, false);
        }
    }

    /// Gives the run a file of our making, unless the user has granted the host's.
    pub fn add_default_text(&mut self, path: &Path, content: Vec<u8>) {
        if matches!(self.view.enclosing(path), Some((_, Node::Empty { .. })))
            && !self.view.shows_host(path)
        {
            self.view.nodes.insert(path.into(), Node::Text { content });
        }
    }

    /// The same for a file that may belong in a cache.
    pub fn add_given(&mut self, Given { path, content }: &Given) {
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else { return };
        let path = self.resolver.resolve(directory).path.join(name);
        let content = content.clone().into_bytes();
        match self.view.enclosing(&path) {
            Some((_, Node::Cache { .. })) if !self.view.shows_host(&path) => {
                self.view.nodes.insert(path, Node::Seed { content });
            }
            _ => self.add_default_text(&path, content),
        }
    }

    /// Has the run trust its gateway.
    pub fn add_authorities(&mut self) {
        self.view.nodes.insert(BUNDLE.into(), Node::Authorities(Store::Pem));
        for (path, store) in host_stores(self.context) {
            let found = self.resolver.resolve(&path);
            if found.kind == Kind::File && self.view.ground(&found.path) == Ground::Host {
                self.view.nodes.insert(found.path, Node::Authorities(store));
            }
        }
    }

    pub fn finish(mut self, home: &'a Resolved) -> Result<View, Error> {
        self.links.push(home);
        self.add_name_files();
        self.hide_sealed();
        self.drop_baseless_covers()?;
        self.add_links();
        let Context { cwd, workspace, .. } = self.context;
        self.view.cwd =
            if cwd.starts_with(workspace) || self.view.shows_host(cwd) { cwd } else { workspace }
                .clone();
        if self.view.ground(&self.view.cwd) == Ground::Scaffold {
            self.view.nodes.entry(self.view.cwd.clone()).or_insert(Node::Directory);
        }
        self.view.scratch = self.scratch_list();
        Ok(self.view)
    }

    /// Names are the gateway's to resolve, whatever the host's files say.
    fn add_name_files(&mut self) {
        let hosts = format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n");
        for (path, content) in
            [("/etc/hosts", hosts), ("/etc/resolv.conf", format!("nameserver {RESOLVER}\n"))]
        {
            if self.view.ground(Path::new(path)) == Ground::Host
                && Path::new(path).symlink_metadata().is_ok()
            {
                self.view.nodes.insert(path.into(), Node::Text { content: content.into() });
            }
        }
    }

    fn hide_sealed(&mut self) {
        for sealed in self.context.sealed() {
            let path = self.resolver.resolve(&sealed).path;
            self.view.nodes.retain(|node, _| !node.starts_with(&path));
            if self.view.ground(&path) == Ground::Host {
                self.view.nodes.insert(path, Node::Empty { writable: false });
            }
        }
    }

    /// Nothing is made on the host, so there a directory can only cover one that exists.
    fn drop_baseless_covers(&mut self) -> Result<(), Error> {
        let covers = self
            .view
            .nodes
            .iter()
            .filter(|(_, node)| matches!(node, Node::Empty { .. } | Node::Cache { .. }));
        for path in Vec::from_iter(covers.map(|(path, _)| path.clone())) {
            if self.view.ground(&path) != Ground::Host
                || self.resolver.resolve(&path).kind == Kind::Directory
            {
                continue;
            }
            self.view.nodes.remove(&path);
            let own = self.reasons.get(&path).filter(|rule| !rule.origin.is_builtin());
            if let Some(rule) = own.filter(|_| self.view.writes_host(&path)) {
                let error = Error::new(format!(
                    "{} is not a directory, so what is written there would reach the host",
                    path.display()
                ));
                return Err(error.help("make it first; it can stay empty").at(&rule.origin));
            }
        }
        Ok(())
    }

    fn add_links(&mut self) {
        for link in self.links.iter().flat_map(|found| &found.links) {
            if self.view.ground(&link.at) == Ground::Scaffold {
                self.view
                    .nodes
                    .entry(link.at.clone())
                    .or_insert(Node::Link { target: link.target.clone() });
            }
        }
    }

    /// Marks what is the run's own, and unmarks what is the host's within that.
    fn scratch_list(&self) -> Vec<(Rule, PathGlob)> {
        let own =
            Rule::guard(Key::Write, "every run has its own terminals, processes and basic devices");
        let hosts = Rule { negated: true, ..own.clone() };
        let named = |directory: &Path, name| PathGlob {
            prefix: directory.into(),
            rest: vec![Part::Name(name)],
        };
        let starting = |text: &str| text.bytes().map(Token::Byte).chain([Token::Star]).collect();

        let mut list = vec![(own.clone(), named(Path::new("/"), starting("memfd:")))];
        list.extend(
            ('1'..='9').map(|digit| {
                (own.clone(), named(Path::new("/proc"), starting(&digit.to_string())))
            }),
        );
        list.extend(self.view.entries.keys().map(|path| (hosts.clone(), PathGlob::exactly(path))));
        for mirror in &self.view.mirrors {
            list.push((hosts.clone(), named(&mirror.directory, mirror.name.clone())));
        }
        for (path, node) in &self.view.nodes {
            let basic =
                || DEVICES.iter().any(|name| path.strip_prefix("/dev") == Ok(Path::new(name)));
            let rule = match node {
                Node::Empty { writable: true } | Node::Cache { .. } => &self.reasons[path],
                Node::Terminals => &own,
                Node::Device { .. } if basic() => &own,
                Node::Host { .. } | Node::Device { .. } => &hosts,
                _ => continue,
            };
            list.push((rule.clone(), PathGlob::exactly(path)));
        }
        list.sort_by_cached_key(|(_, glob)| glob.prefix.iter().count() + glob.rest.len());
        list
    }
}

/// The places that entries of these lists name, less those that a later `!` takes out whole.
fn standing<'a>(rules: &'a [PathRule], keys: &[Key]) -> Vec<(&'a Rule, &'a Located)> {
    let mut lifted = rustc_hash::FxHashSet::default();
    let mut places = Vec::new();
    for PathRule { rule, places: own } in
        rules.iter().rev().filter(|it| keys.contains(&it.rule.key))
    {
        for place in own {
            if rule.negated && place.is_literal() {
                lifted.insert((rule.key, place.found.path.as_path()));
            } else if !rule.negated
                && (lifted.is_empty()
                    || !place.found.path.ancestors().any(|dir| lifted.contains(&(rule.key, dir))))
            {
                places.push((rule, place));
            }
        }
    }
    places
}
