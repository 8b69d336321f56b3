//! Taking secrets out of a stream and looking for denied content, wherever its pieces are cut.

use std::sync::Arc;

use agent_run_policy::Judgement;
use agent_run_policy::content::Scan;
use agent_run_recorder::Action;
use memchr::memmem;

use crate::Connection;

/// The most that is held back as the possible start of a match.
const MAX_UNSETTLED: usize = 64 << 10;

#[derive(Clone)]
pub struct Swap {
    pub real: Vec<u8>,
    pub shown: Vec<u8>,
}

pub fn swap(swaps: &[Swap], text: &[u8]) -> Vec<u8> {
    swap_until(swaps, text, text.len()).0
}

/// Swaps what begins before `limit`. Returns the result, and how much of `text` it stands for.
fn swap_until(swaps: &[Swap], text: &[u8], limit: usize) -> (Vec<u8>, usize) {
    let mut found: Vec<_> = swaps
        .iter()
        .flat_map(|swap| memmem::find_iter(text, &swap.real).map(move |at| (at, swap)))
        .collect();
    found.sort_by_key(|(at, swap)| (*at, std::cmp::Reverse(swap.real.len())));
    let (mut out, mut done) = (Vec::with_capacity(text.len()), 0);
    for (at, swap) in found {
        if (done..limit).contains(&at) {
            out.extend([&text[done..at], &swap.shown].concat());
            done = at + swap.real.len();
        }
    }
    out.extend(&text[done..limit.max(done)]);
    (out, limit.max(done))
}

/// One body, or one direction of a WebSocket.
pub struct Sieve {
    connection: Arc<Connection>,
    /// The request, as the record names it.
    target: String,
    outbound: bool,
    pub swaps: Vec<Swap>,
    /// Of the secrets under this policy and the latest, just before `swaps` was copied from them.
    revision: u64,
    unswapped: Vec<u8>,
    scan: Option<Scan>,
    unsettled: Vec<u8>,
}

impl Sieve {
    pub fn new(connection: &Arc<Connection>, target: &str, outbound: bool) -> Sieve {
        let Connection { gateway, destination, .. } = &**connection;
        let content = gateway
            .policy
            .content
            .as_ref()
            .filter(|it| it.apply_to(destination) && (outbound || it.responses));
        Sieve {
            connection: connection.clone(),
            target: target.into(),
            outbound,
            revision: 2 * gateway.secrets.revision(destination),
            swaps: if outbound { Vec::new() } else { gateway.secrets.swaps(destination) },
            unswapped: Vec::new(),
            scan: content.map(|it| it.scan()),
            unsettled: Vec::new(),
        }
    }

    /// Whether it has to see the content itself, and not an encoding of it.
    pub fn looks(&self) -> bool {
        self.scan.is_some() || !self.swaps.is_empty()
    }

    /// Takes a piece, and returns what may go on. After the `last` piece it starts afresh.
    pub fn pass(&mut self, piece: &[u8], last: bool) -> Result<Vec<u8>, Judgement> {
        if !self.swaps.is_empty() {
            // A long stream can outlast the value that it began with.
            let Connection { gateway, destination, .. } = &*self.connection;
            let both = [gateway, &gateway.latest()].map(Arc::clone);
            let revision = both.iter().map(|it| it.secrets.revision(destination)).sum();
            if revision != self.revision {
                self.revision = revision;
                self.swaps = both.iter().flat_map(|it| it.secrets.swaps(destination)).collect();
            }
        }
        self.unswapped.extend(piece);
        // How much is held back must not depend on the secret, or the agent could guess it by that. No
        // secret has a control character, so an event that ends its line is never delayed.
        let longest =
            self.swaps.iter().map(|it| it.real.len() - 1).max().filter(|_| !last).unwrap_or(0);
        let held = self
            .unswapped
            .iter()
            .rev()
            .take(longest)
            .take_while(|byte| !byte.is_ascii_control())
            .count();
        let (swapped, done) = swap_until(&self.swaps, &self.unswapped, self.unswapped.len() - held);
        self.unswapped.drain(..done);

        let (Some(scan), Some(rules)) = (&mut self.scan, &self.connection.gateway.policy.content)
        else {
            return Ok(swapped);
        };
        self.unsettled.extend(&swapped);
        if let Err(mut denial) = rules.feed(scan, &swapped, last) {
            denial.reason.insert_str(0, if self.outbound { "" } else { "the answer: " });
            if self.connection.decide(Action::Request, &self.target, denial.clone()) {
                return Err(denial);
            }
            // Audit mode has its record.
            self.scan = None;
            return Ok(std::mem::take(&mut self.unsettled));
        }
        if last {
            rules.restart(scan);
        }
        Ok(self
            .unsettled
            .drain(..self.unsettled.len().saturating_sub(scan.unsettled.min(MAX_UNSETTLED)))
            .collect())
    }
}
