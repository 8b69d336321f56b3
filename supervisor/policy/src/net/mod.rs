//! The `[net]` rules.

mod after;
mod entry;
mod host;
mod lists;
mod pattern;
mod request;

use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use host::{Destination, Host, HostName, is_public};
pub use lists::Client;
pub use pattern::Pattern;
pub use request::UrlPath;

use crate::after::Staged;
use crate::document::Document;
use crate::exec::Invocation;
use crate::files::FileRules;
use crate::files::grant::WritableTrees;
use crate::glob::escape;
use crate::resolve::{Resolved, Resolver};
use crate::{Context, Error, Judgement, Key, Verdict};
use entry::{Entry, Target, gives_host_away};
use lists::{Lists, Subject};
use pattern::Hosts;

/// Each takes a socket, and they are handed over in one message.
pub const MAX_UDP_GRANTS: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub struct NetRules {
    own: Lists,
    ceiling: Lists,
    pub(crate) after: Staged<Lists>,
    /// The run's ports that are reachable on the host's loopback.
    pub published: Vec<u16>,
}

impl NetRules {
    pub(crate) fn compile(
        [own, ceiling]: [&Document; 2],
        context: &Context,
        resolver: &Resolver,
        trees: &WritableTrees,
    ) -> Result<NetRules, Error> {
        let mut numbers = 0..;
        let mut lists = |document: &Document, firm: bool, must_allow: bool| {
            let parse = |rule: &_| {
                Entry::parse(rule, numbers.next().unwrap_or_default(), context, resolver, trees)
            };
            Lists::compile(document, firm, must_allow, parse)
        };
        let mut published: Vec<_> = own.publish.iter().flatten().map(|(port, _)| *port).collect();
        published.sort_unstable();
        published.dedup();
        let permitted = |port| {
            ceiling.publish.as_ref().is_none_or(|ports| ports.iter().any(|(it, _)| *it == port))
        };
        if let Some((_, origin)) = own.publish.iter().flatten().find(|(port, _)| !permitted(*port))
        {
            return Err(Error::new("the host's policy does not let this port be published")
                .help("remove it")
                .at(origin));
        }
        let after = Staged::compile([own, ceiling], |document, firm| lists(document, firm, false))?;
        let rules = NetRules {
            own: lists(own, false, true)?,
            ceiling: lists(ceiling, true, false)?,
            after,
            published,
        };
        rules.check_sockets()?;
        if let Some(entry) = rules
            .own
            .allow
            .iter()
            .flatten()
            .filter(|it| matches!(it.target, Target::Udp(_)))
            .nth(MAX_UDP_GRANTS)
        {
            return Err(Error::new(format!("there are more than {MAX_UDP_GRANTS} UDP entries"))
                .at(&entry.rule.origin));
        }
        Ok(rules)
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        [&self.own, &self.ceiling].into_iter().chain(self.after.effects()).flat_map(Lists::entries)
    }

    /// Whether a connection to the run's loopback is meant for the host's.
    pub fn leads_to_host(&self, destination: &Destination, client: &Client) -> bool {
        self.judge(destination, client).verdict() != Verdict::Deny
    }

    /// The client that runs any of the executables at `paths`.
    pub fn client(&self, paths: Vec<PathBuf>, files: &FileRules) -> Client {
        let call = Invocation { paths, args: Vec::new() };
        let programs = [&self.own, &self.ceiling]
            .into_iter()
            .chain(self.after.all())
            .flat_map(Lists::entries)
            .filter_map(|entry| entry.program.as_ref());
        Client(
            programs
                .filter(|(_, program)| program.matches(&call, files))
                .map(|(number, _)| *number)
                .collect(),
        )
    }

    /// The verdict on a connection, which is allowed if some request on it could be.
    pub fn judge(&self, destination: &Destination, client: &Client) -> Judgement {
        let covers = |_: &_, entry: &Entry| entry.rule.loosens();
        self.judge_tcp(destination, client, spell(destination), true, &covers)
    }

    pub fn judge_request(
        &self,
        destination: &Destination,
        client: &Client,
        method: &str,
        path: &UrlPath,
    ) -> Judgement {
        let judge = |segments: &Vec<Vec<u8>>| {
            let spelled = format!(
                "{method} {}/{}",
                spell(destination),
                segments
                    .iter()
                    .map(|it| escape(it).replace('/', "%2F"))
                    .collect::<Vec<_>>()
                    .join("/")
            );
            self.judge_tcp(destination, client, spelled, false, &|request, entry| {
                request.matches(method, segments, !entry.rule.loosens())
            })
        };
        // The first of the strictest.
        let strictest = path.readings.iter().rev().map(judge).max_by_key(Judgement::verdict);
        strictest.unwrap_or_else(|| Judgement::wall("the path cannot be judged"))
    }

    /// Whether a verdict on `destination` can depend on the request.
    pub fn judges_requests(&self, destination: &Destination, client: &Client) -> bool {
        let about = |entry: &&Entry| matches!(&entry.target, Target::Request(it) if it.destination.matches(destination, true));
        let in_force = [&self.own, &self.ceiling].into_iter().chain(self.after.in_force());
        let mut requests = in_force
            .flat_map(Lists::entries)
            .filter(about)
            .filter(|entry| client.is_subject_to(entry))
            .peekable();
        requests.peek().is_some()
            && (requests.any(|entry| !entry.rule.loosens())
                || !self
                    .judge_tcp(destination, client, String::new(), false, &|_, _| false)
                    .allowed)
    }

    /// Whether some entry takes something away from `destination`, as opposed to none granting it.
    pub fn restricts(&self, destination: &Destination, client: &Client) -> bool {
        self.entries().filter(|it| !it.rule.loosens() && client.is_subject_to(it)).any(|entry| {
            match &entry.target {
                Target::Tcp(pattern) => {
                    pattern.hosts != Hosts::Public
                        && pattern.matches(destination, true)
                        && !self.judge(destination, client).allowed
                }
                Target::Request(request) => request.destination.matches(destination, true),
                Target::Udp(_) | Target::Unix(_) => false,
            }
        })
    }

    pub fn has_request_rules(&self) -> bool {
        self.entries().any(|entry| matches!(entry.target, Target::Request(_)))
    }

    fn judge_tcp(
        &self,
        destination: &Destination,
        client: &Client,
        spelled: String,
        connecting: bool,
        covers: &dyn Fn(&request::RequestPattern, &Entry) -> bool,
    ) -> Judgement {
        let matches = |entry: &Entry, every_port| match &entry.target {
            Target::Tcp(pattern) => {
                entry.is_everything() || pattern.matches(destination, every_port)
            }
            Target::Request(request) => {
                request.destination.matches(destination, every_port) && covers(request, entry)
            }
            Target::Udp(_) | Target::Unix(_) => false,
        };
        let connecting = connecting.then_some(destination);
        self.judge_both(&Subject { client, spelled, connecting, matches: &matches })
    }

    /// The destinations that datagrams may be sent to, each with its grant.
    pub fn datagram_grants(&self) -> Vec<(Destination, Judgement)> {
        let mut grants: Vec<(Destination, Judgement)> = Vec::new();
        for entry in self.own.allow.iter().flatten() {
            if let Target::Udp(destination) = &entry.target
                && grants.iter().all(|(known, _)| known != destination)
            {
                grants.push((destination.clone(), self.judge_udp(destination)));
            }
        }
        grants.retain(|(_, judgement)| judgement.allowed);
        grants
    }

    pub fn judge_udp(&self, destination: &Destination) -> Judgement {
        let matches = |entry: &Entry, tightens: bool| match &entry.target {
            Target::Udp(named) => named == destination,
            Target::Tcp(pattern) => {
                tightens
                    && entry.rule.key != Key::NetAsk
                    && (entry.is_everything() || pattern.matches(destination, true))
            }
            _ => false,
        };
        self.judge_both(&Subject {
            client: &Client::default(),
            spelled: format!("udp:{destination}"),
            connecting: None,
            matches: &matches,
        })
    }

    /// The address that the policy fixes for `name`.
    pub fn pinned(&self, name: &HostName) -> Option<IpAddr> {
        self.ceiling.pins.get(name).or(self.own.pins.get(name)).copied()
    }

    /// Why an allowed `name` may not be reached at the `address` that it resolves or is pinned to.
    pub fn address_denial(
        &self,
        name: &HostName,
        address: SocketAddr,
        client: &Client,
    ) -> Option<Judgement> {
        let destination = Destination::from(address);
        let pinned_in = |lists: &Lists| lists.pins.get(name) == Some(&address.ip());
        // `*` has had its say about the name.
        let matches = |entry: &Entry, denying| matches!(&entry.target, Target::Tcp(it) if !(denying && it.hosts == Hosts::Public) && it.matches(&destination, denying));
        let subject = Subject {
            client,
            spelled: destination.to_string(),
            connecting: None,
            matches: &matches,
        };
        let narrowed = self.after.narrow(Judgement::unruled(""), "", |it| it.denial(&subject));
        let base = [&self.ceiling, &self.own].into_iter().find_map(|lists| {
            // The user's pin must not lend a name that the host allows to some other address.
            let repinned = lists.firm && pinned_in(&self.own);
            let vouched = pinned_in(lists)
                || pinned_in(&self.ceiling)
                || (is_public(address.ip()) && !repinned);
            if vouched { lists.denial(&subject) } else { lists.judge(&subject) }
                .filter(|it| !it.allowed)
        });
        let denial = base.or(Some(narrowed).filter(|it| !it.allowed))?;
        Some(Judgement {
            reason: format!("it resolves to {}: {}", address.ip(), denial.reason),
            ..denial
        })
    }

    /// The verdict on a Unix socket of the host's, by its resolved path.
    pub fn judge_unix(&self, path: &Path) -> Judgement {
        let matches = |entry: &Entry, _| entry.names_socket(path);
        let spelled = format!("unix:{}", escape(path.as_os_str().as_bytes()));
        let judgement = self.judge_both(&Subject {
            client: &Client::default(),
            spelled,
            connecting: None,
            matches: &matches,
        });
        Judgement { fix: judgement.fix.filter(|_| !gives_host_away(path)), ..judgement }
    }

    fn judge_both(&self, subject: &Subject) -> Judgement {
        let own =
            self.own.judge(subject).unwrap_or_else(|| Judgement::ungranted(&self.own.cited, false));
        self.after.narrow(Judgement::stricter(self.ceiling.judge(subject), own), "net.only", |it| {
            it.judge(subject)
        })
    }

    pub(crate) fn granted_sockets(&self) -> impl Iterator<Item = &Resolved> {
        let targets = self.own.allow.iter().flatten().map(|entry| &entry.target);
        let sockets = targets.filter_map(|target| {
            if let Target::Unix(sockets) = target { Some(sockets) } else { None }
        });
        sockets.flatten().filter(|socket| self.judge_unix(&socket.path).allowed)
    }

    /// Grants of one host and port that something else denies, each with that denial.
    pub(crate) fn overruled(&self) -> impl Iterator<Item = (&crate::Rule, Judgement)> {
        let contested = !self.own.deny.is_empty()
            || self.ceiling.allow.is_some()
            || !self.ceiling.deny.is_empty();
        let grants = self
            .own
            .allow
            .iter()
            .flatten()
            .filter(move |it| contested && !it.rule.negated && it.program.is_none());
        grants.filter_map(|Entry { rule, target, .. }| {
            let Target::Tcp(pattern) = target else { return None };
            let https = pattern.destination()?;
            let http = Destination {
                port: pattern.ports.as_ref().map_or(80, |_| https.port),
                ..https.clone()
            };
            let judge = |destination| self.judge(destination, &Client::default());
            Some((rule, judge(&https))).filter(|(_, it)| !it.allowed && !judge(&http).allowed)
        })
    }
}

/// A destination as a person would write it in a policy.
fn spell(destination: &Destination) -> String {
    match (&destination.host, destination.port) {
        (Host::Name(name), 80 | 443) => name.as_str().to_owned(),
        (host, port) if Hosts::Loopback.matches(host) => format!("localhost:{port}"),
        _ => destination.to_string(),
    }
}
