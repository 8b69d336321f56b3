//! What `[[after]]` needs of the rules on the network, besides their verdicts.

use std::net::SocketAddr;

use super::entry::{Entry, Target};
use super::pattern::Hosts;
use super::{Client, Destination, Lists, NetRules, Subject};
use crate::after::{Blocks, Role};
use crate::{Error, Rule};

impl NetRules {
    /// The blocks that must be in force before the run hears from `destination`, at `address`.
    pub fn triggered_by(
        &self,
        destination: &Destination,
        address: Option<SocketAddr>,
        client: &Client,
    ) -> Blocks {
        let is_hit = |lists: &Lists, to: &Destination, by_star: bool| {
            let matches = |entry: &Entry, _| match &entry.target {
                Target::Tcp(_) if entry.is_everything() => by_star,
                Target::Tcp(pattern) => {
                    (by_star || pattern.hosts != Hosts::Public) && pattern.matches(to, true)
                }
                Target::Udp(named) => named == to,
                Target::Request(_) | Target::Unix(_) => false,
            };
            lists
                .denial(&Subject {
                    client,
                    spelled: String::new(),
                    connecting: None,
                    matches: &matches,
                })
                .is_some()
        };
        // `*` has had its say about the name.
        let at_address = |lists: &Lists| address.is_some_and(|it| is_hit(lists, &it.into(), false));
        self.after.triggered(|lists| is_hit(lists, destination, true) || at_address(lists))
    }

    /// Whether some block has a rule on requests to `destination`.
    pub fn may_narrow_requests(&self, destination: &Destination) -> bool {
        let is_about = |it: &Entry| matches!(&it.target, Target::Request(it) if it.destination.matches(destination, true));
        self.after.effects().flat_map(Lists::entries).any(is_about)
    }

    /// A run holds its connections to Unix sockets itself, so they could not be cut.
    pub(super) fn check_sockets(&self) -> Result<(), Error> {
        let is_trigger = |it: &&Entry| matches!(it.rule.role, Some(Role::Trigger));
        let mut triggers = self.after.all().flat_map(Lists::entries).filter(is_trigger);
        if let Some(entry) =
            triggers.find(|it| matches!(it.target, Target::Request(_) | Target::Unix(_)))
        {
            let error = Error::new(
                "`after.connect` takes hosts and addresses, not requests or Unix sockets",
            );
            return Err(error
                .help("for example: connect = [\"wiki.example.com\"]")
                .at(&entry.rule.origin));
        }
        for Entry { rule, target, .. } in self.own.allow.iter().flatten() {
            let Target::Unix(sockets) = target else { continue };
            for socket in sockets.iter().filter(|it| self.judge_unix(&it.path).allowed) {
                let matches = |entry: &Entry, _| entry.names_socket(&socket.path);
                let subject = Subject {
                    client: &Client::default(),
                    spelled: String::new(),
                    connecting: None,
                    matches: &matches,
                };
                if self.after.effects().any(|it| it.judge(&subject).is_some_and(|it| !it.allowed)) {
                    return Err(uncuttable(rule));
                }
            }
        }
        Ok(())
    }
}

fn uncuttable(rule: &Rule) -> Error {
    Error::new(
        "an [[after]] block would take this socket away, and a connection to it cannot be cut",
    )
    .help("add it to that block's `net.only`, or do not grant it")
    .at(&rule.origin)
}
