//! One entry of `net.allow`, `net.ask` or `net.deny`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::request::RequestPattern;
use super::{Destination, Pattern};
use crate::exec::ExecRule;
use crate::files::grant::{WritableTrees, planted_error};
use crate::glob::PathGlob;
use crate::resolve::{Resolved, Resolver};
use crate::{Context, Error, Key, Rule};

#[derive(Debug, Serialize, Deserialize)]
pub enum Target {
    Tcp(Pattern),
    Request(RequestPattern),
    Udp(Destination),
    Unix(Vec<Resolved>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub rule: Rule,
    pub target: Target,
    /// The only program that the entry is about, and its number among all such.
    pub program: Option<(usize, ExecRule)>,
}

impl Entry {
    /// Where `*` narrows in `[[after]]`, loopback and private networks are meant too.
    pub fn is_everything(&self) -> bool {
        self.rule.role.is_some() && self.rule.text == "*" && self.rule.key != Key::NetAllow
    }

    pub fn names_socket(&self, path: &Path) -> bool {
        matches!(&self.target, Target::Unix(it) if it.iter().any(|it| it.path == path))
    }

    pub fn parse(
        rule: &Rule,
        number: usize,
        context: &Context,
        resolver: &Resolver,
        trees: &WritableTrees,
    ) -> Result<Entry, Error> {
        let text = rule.text.as_str();
        let target = match (text.split_once(':'), text.split_once(' ')) {
            (Some((kind @ ("unix" | "unsafe-unix"), path)), _) => {
                Target::Unix(sockets(rule, kind == "unix", path, context, resolver, trees)?)
            }
            (Some(("udp", rest)), _) => {
                let one = Some(Pattern::parse(rest)?)
                    .filter(|it| it.ports.is_some())
                    .and_then(|it| it.destination());
                Target::Udp(one.ok_or_else(|| {
                    Error::new("UDP is granted for one host and port at a time")
                        .help("for example: \"udp:time.example.com:123\"")
                })?)
            }
            (_, Some((methods, rest))) if !methods.contains(['.', ':']) => {
                Target::Request(RequestPattern::parse(methods, rest)?)
            }
            _ => Target::Tcp(Pattern::parse(text)?),
        };
        if rule.key.asks() && matches!(target, Target::Udp(_) | Target::Unix(_)) {
            return Err(Error::new("`net.ask` takes hosts and requests, not UDP or Unix sockets")
                .help("move the entry to `net.allow`"));
        }
        let program = rule
            .program
            .as_ref()
            .map(|text| {
                ExecRule::parse(
                    &Rule { text: text.clone(), ..rule.clone() },
                    context,
                    resolver,
                    trees,
                )
            })
            .transpose()?;
        if program.as_ref().is_some_and(|it| {
            !it.words.is_empty() || matches!(target, Target::Udp(_) | Target::Unix(_))
        }) {
            return Err(Error::new("`program` takes a name or path with no words, and limits only TCP and HTTP entries")
                .help("for example: { to = \"git.example.com:22\", program = \"git\" }"));
        }
        Ok(Entry { rule: rule.clone(), target, program: program.map(|program| (number, program)) })
    }
}

fn sockets(
    rule: &Rule,
    safe: bool,
    path: &str,
    context: &Context,
    resolver: &Resolver,
    trees: &WritableTrees,
) -> Result<Vec<Resolved>, Error> {
    let socket = |glob: PathGlob| {
        let found = resolver.resolve(&glob.prefix);
        if !glob.rest.is_empty() {
            return Err(
                Error::new("a socket's path cannot have wildcards").help("name each socket")
            );
        }
        if let Some(link) = trees.planted(&found).filter(|_| rule.loosens()) {
            return Err(planted_error(link, &found.path));
        }
        let is_ours = |sealed: &PathBuf| found.path.starts_with(resolver.resolve(sealed).path);
        if rule.loosens() && context.sealed().iter().any(is_ours) {
            return Err(Error::new("no run may reach a control socket").help("remove the entry"));
        }
        if safe && rule.loosens() && (gives_host_away(&found.path) || gives_host_away(&glob.prefix))
        {
            return Err(Error::new("whoever can use this socket can run anything on the host")
                .help("remove the entry: the run would not be confined"));
        }
        Ok(found)
    };
    PathGlob::parse(path, context)?.into_iter().map(socket).collect()
}

/// The sockets of container engines, systemd and D-Bus.
pub fn gives_host_away(path: &Path) -> bool {
    const SERVICES: [&str; 9] =
        ["docker", "podman", "containerd", "crio", "lxd", "incus", "libvirt", "systemd", "dbus"];
    let is_service =
        |name: &str| SERVICES.contains(&name.split(['.', '-', '_']).next().unwrap_or_default());
    path.iter().rev().take(2).filter_map(|name| name.to_str()).any(is_service)
        || path.ends_with("bus")
}
