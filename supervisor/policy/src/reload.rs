//! A policy for a run that has started, and so has its walls.

use std::path::Path;

use agent_run_matcher::List;

use crate::view::{Node, View};
use crate::{Access, Error, Layers, Policy};

impl Policy {
    /// Compiles `layers` to take this policy's place.
    pub fn successor(&self, layers: &Layers) -> Result<Policy, Error> {
        let mut next = Policy::compile_for(layers, self.context.clone(), |planned| {
            self.room_for(&planned).map(|()| self.view.clone())
        })?;
        let datagrams = |it: &Policy| it.net.datagram_grants().into_iter().map(|(to, _)| to);
        // A block that is in force is known by its place.
        let triggers = |it: &Policy| -> Vec<Vec<_>> {
            it.after
                .iter()
                .map(|block| block.triggers.rules.iter().map(ToString::to_string).collect())
                .collect()
        };
        let fixed = [
            // The record says of the whole run what it left out and let through.
            (next.level < self.level, "`record.level = \"all\"`"),
            (next.audits() && !self.audits(), "`mode = \"enforce\"`"),
            (triggers(&next) != triggers(self), "the triggers of [[after]]"),
            (next.env != self.env, "the command's environment, or its secrets' names"),
            (next.net.published != self.net.published, "the published ports"),
            (!datagrams(&next).eq(datagrams(self)), "the UDP grants"),
        ];
        if let Some((_, what)) = fixed.into_iter().find(|(changed, _)| *changed) {
            return Err(needs_restart(format!("{what} cannot change during a run")));
        }
        self.progress().into_iter().for_each(|progress| next.follow(progress));
        // What is mounted and no longer granted is an exception like any other.
        let withdrawn =
            |(path, _): (&Path, _)| !next.files.ruling(path, Access::Read, false).allowed;
        next.files.has_read_exceptions |= self.view.grants().any(withdrawn);
        Ok(next)
    }

    fn room_for(&self, planned: &View) -> Result<(), Error> {
        let wider = |what: String| Err(needs_restart(format!("this needs wider walls: {what}")));
        for (path, writable) in planned.grants() {
            let found = self.files.automaton.walk(path).matches;
            // A granted path that has appeared since the launch is no change of policy.
            let (reads, writes) = (
                self.view.shows_host(path)
                    || found[List::Read].holds()
                    || found[List::Write].holds(),
                self.view.writes_host(path) || found[List::Write].holds(),
            );
            if !reads || (writable && !writes) {
                let state = if reads { "read-only" } else { "not mounted" };
                return wider(format!("{} is {state} in the run", path.display()));
            }
        }
        let watched = self.view.mirrored_directories();
        for directory in planned.mirrored_directories().into_keys() {
            if !watched.contains_key(directory) && !self.view.shows_host(directory) {
                return wider(format!("the run sees nothing of {}", directory.display()));
            }
        }
        for (path, node) in &planned.nodes {
            let own = matches!(node, Node::Empty { writable: true } | Node::Cache { .. });
            if own && self.view.nodes.get(path) != Some(node) {
                return wider(format!("the run has no directory of its own at {}", path.display()));
            }
        }
        if planned.trusts_gateway() && !self.view.trusts_gateway() {
            return wider("the run was given no authority with which TLS could be opened".into());
        }
        Ok(())
    }
}

fn needs_restart(message: String) -> Error {
    Error::new(message).help("the run keeps its policy; start it again to apply this")
}
