//! The `[net]` rules.

mod host;
mod pattern;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use host::{Destination, Host, HostName, is_public};
pub use pattern::Pattern;

use crate::document::Document;
use crate::files::grant::{WritableTrees, planted_error};
use crate::glob::{PathGlob, escape};
use crate::resolve::{Resolved, Resolver};
use crate::{Context, Error, Judgement, Key, Rule};
use pattern::Hosts;

#[derive(Debug)]
enum Target {
    Tcp(Pattern),
    Unix(Vec<Resolved>),
}

#[derive(Debug)]
struct Lists {
    /// `None` where the host's policy has no such list.
    allow: Option<Vec<(Rule, Target)>>,
    deny: Vec<(Rule, Target)>,
    pins: HashMap<HostName, IpAddr>,
    cited: String,
    firm: bool,
}

#[derive(Debug)]
pub struct NetRules {
    own: Lists,
    ceiling: Lists,
}

impl NetRules {
    pub(crate) fn compile(
        [own, ceiling]: [&Document; 2],
        context: &Context,
        resolver: &Resolver,
        trees: &WritableTrees,
    ) -> Result<NetRules, Error> {
        let lists = |document: &Document, firm: bool| {
            let list = |key| {
                let parse = |rule: &Rule| match Target::parse(rule, context, resolver, trees) {
                    Ok(target) => Ok((rule.clone(), target)),
                    Err(error) => Err(error.at(&rule.origin)),
                };
                document.list(key).map(parse).collect::<Result<Vec<_>, _>>()
            };
            let binds = !firm || document.declared(Key::NetAllow).is_some();
            let allow = binds.then(|| list(Key::NetAllow)).transpose()?;
            let pins = document.hosts.iter().map(|(name, address, origin)| {
                pin(name, address).map_err(|error| error.at(origin))
            });
            let pins = pins.collect::<Result<_, _>>()?;
            Ok::<_, Error>(Lists {
                allow,
                deny: list(Key::NetDeny)?,
                pins,
                cited: document.cite(Key::NetAllow),
                firm,
            })
        };
        Ok(NetRules { own: lists(own, false)?, ceiling: lists(ceiling, true)? })
    }

    /// The verdict on a destination as the agent names it.
    pub fn judge(&self, destination: &Destination) -> Judgement {
        let matches = |target: &Target, denying| matches!(target, Target::Tcp(it) if it.matches(destination, denying));
        let entry = match (&destination.host, destination.port) {
            (Host::Name(name), 80 | 443) => name.as_str().to_owned(),
            (Host::Address(address), port) if Hosts::Loopback.matches(&Host::Address(*address)) => {
                format!("localhost:{port}")
            }
            _ => destination.to_string(),
        };
        self.judge_both(&entry, matches)
    }

    /// The address that the policy fixes for `name`.
    pub fn pinned(&self, name: &HostName) -> Option<IpAddr> {
        self.ceiling.pins.get(name).or(self.own.pins.get(name)).copied()
    }

    /// Why an allowed `name` may not be reached at the `address` that it resolves or is pinned to.
    pub fn address_denial(&self, name: &HostName, address: SocketAddr) -> Option<Judgement> {
        let destination = Destination::from(address);
        let pinned_in = |lists: &Lists| lists.pins.get(name) == Some(&address.ip());
        [&self.ceiling, &self.own].into_iter().find_map(|lists| {
            // The user's pin must not lend a name that the host allows to some other address.
            let repinned = lists.firm && pinned_in(&self.own);
            let vouched = pinned_in(lists)
                || pinned_in(&self.ceiling)
                || (is_public(address.ip()) && !repinned);
            let matches = |target: &Target, denying| match target {
                // `*` has had its say about the name.
                Target::Tcp(it) => {
                    !(denying && it.hosts == Hosts::Public) && it.matches(&destination, denying)
                }
                Target::Unix(_) => false,
            };
            let entry = destination.to_string();
            let denial = if vouched {
                lists.denial(&entry, &matches)
            } else {
                lists.judge(&entry, &matches)
            };
            let denial = denial.filter(|it| !it.allowed)?;
            Some(Judgement {
                reason: format!("it resolves to {}: {}", address.ip(), denial.reason),
                ..denial
            })
        })
    }

    /// The verdict on a Unix socket of the host's, by its resolved path.
    pub fn judge_unix(&self, path: &Path) -> Judgement {
        let entry = format!("unix:{}", escape(path.as_os_str().as_bytes()));
        let matches = |target: &Target, _| matches!(target, Target::Unix(it) if it.iter().any(|it| it.path == path));
        let judgement = self.judge_both(&entry, matches);
        Judgement { fix: judgement.fix.filter(|_| !gives_host_away(path)), ..judgement }
    }

    fn judge_both(&self, entry: &str, matches: impl Fn(&Target, bool) -> bool) -> Judgement {
        let ceiling = self.ceiling.judge(entry, &matches).filter(|it| !it.allowed);
        ceiling
            .or_else(|| self.own.judge(entry, &matches))
            .unwrap_or_else(|| Judgement::ungranted(&self.own.cited, false))
    }

    pub(crate) fn granted_sockets(&self) -> impl Iterator<Item = &Resolved> {
        let targets = self.own.allow.iter().flatten().map(|(_, target)| target);
        let sockets = targets.filter_map(|target| {
            if let Target::Unix(sockets) = target { Some(sockets) } else { None }
        });
        sockets.flatten().filter(|socket| self.judge_unix(&socket.path).allowed)
    }

    /// Grants of one host and port that something else denies, each with that denial.
    pub(crate) fn overruled(&self) -> impl Iterator<Item = (&Rule, Judgement)> {
        let contested = !self.own.deny.is_empty()
            || self.ceiling.allow.is_some()
            || !self.ceiling.deny.is_empty();
        self.own
            .allow
            .iter()
            .flatten()
            .filter(move |(rule, _)| contested && !rule.negated)
            .filter_map(|(rule, target)| {
                let Target::Tcp(pattern) = target else { return None };
                let https = pattern.destination()?;
                let http = Destination {
                    port: pattern.ports.as_ref().map_or(80, |_| https.port),
                    ..https.clone()
                };
                Some((rule, self.judge(&https)))
                    .filter(|(_, it)| !it.allowed && !self.judge(&http).allowed)
            })
    }
}

impl Lists {
    fn denial(&self, entry: &str, matches: &impl Fn(&Target, bool) -> bool) -> Option<Judgement> {
        let (rule, _) = self.deny.iter().rfind(|(_, target)| matches(target, true))?;
        (!rule.negated).then(|| {
            Judgement::by(rule, false, self.firm).fixed_by(Key::NetDeny.line(&format!("!{entry}")))
        })
    }

    fn judge(&self, entry: &str, matches: &impl Fn(&Target, bool) -> bool) -> Option<Judgement> {
        // A bare `!host` takes every port out, as a denial would.
        let last = |list: &Vec<(Rule, Target)>| match list
            .iter()
            .rfind(|(rule, target)| matches(target, rule.negated))
        {
            Some((rule, _)) => Judgement::by(rule, !rule.negated, self.firm && rule.negated),
            None => Judgement::ungranted(&self.cited, self.firm),
        };
        let grant = self.allow.as_ref().map(|list| last(list).fixed_by(Key::NetAllow.line(entry)));
        Judgement::overrule(self.denial(entry, matches), grant)
    }
}

impl Target {
    fn parse(
        rule: &Rule,
        context: &Context,
        resolver: &Resolver,
        trees: &WritableTrees,
    ) -> Result<Target, Error> {
        let Some((kind @ ("unix" | "unsafe-unix"), path)) = rule.text.split_once(':') else {
            return Pattern::parse(&rule.text).map(Target::Tcp);
        };
        let mut sockets = Vec::new();
        for glob in PathGlob::parse(path, context)? {
            let found = resolver.resolve(&glob.prefix);
            if !glob.rest.is_empty() {
                return Err(
                    Error::new("a socket's path cannot have wildcards").help("name each socket")
                );
            }
            if let Some(link) = trees.planted(&found).filter(|_| rule.loosens()) {
                return Err(planted_error(link, &found.path));
            }
            if kind == "unix"
                && rule.loosens()
                && (gives_host_away(&found.path) || gives_host_away(&glob.prefix))
            {
                return Err(Error::new("whoever can use this socket can run anything on the host")
                    .help("remove the entry: the run would not be confined"));
            }
            sockets.push(found);
        }
        Ok(Target::Unix(sockets))
    }
}

/// The sockets of container engines, systemd and D-Bus.
fn gives_host_away(path: &Path) -> bool {
    const SERVICES: [&str; 9] =
        ["docker", "podman", "containerd", "crio", "lxd", "incus", "libvirt", "systemd", "dbus"];
    let is_service =
        |name: &str| SERVICES.contains(&name.split(['.', '-', '_']).next().unwrap_or_default());
    path.iter().rev().take(2).filter_map(|name| name.to_str()).any(is_service)
        || path.ends_with("bus")
}

fn pin(name: &str, address: &str) -> Result<(HostName, IpAddr), Error> {
    let address: IpAddr = address.trim().parse().map_err(|_| {
        Error::new(format!("`{address}` is not an IP address"))
            .help("for example: hosts = { \"db.example.com\" = \"10.0.0.5\" }")
    })?;
    Ok((name.trim().parse()?, address.to_canonical()))
}
