//! The only way out of a run's network namespace.
//!
//! The DNS stub gives each name a stand-in address and looks nothing up. A connection to a
//! stand-in is judged by the name, and only then is that name resolved and dialled from outside.
//! Its first bytes say what it speaks. It is then relayed as it is or, if a rule needs that, opened
//! and forwarded one request at a time.

#![forbid(unsafe_code)]

mod authority;
mod connection;
mod datagram;
mod dial;
mod dns;
mod http;
mod ledger;
mod mcp;
mod meter;
mod model;
mod passage;
mod proxy;
mod referee;
mod relay;
mod secrets;
mod serve;
mod shared;
mod sieve;
mod sniff;
mod splice;
mod sse;
mod stand_in;
mod tls;
mod visitors;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use agent_run_policy::after::Blocks;
use agent_run_policy::net::{Destination, Host};
use agent_run_policy::{Judgement, Policy, lock};
use agent_run_recorder::{Action, Consumption, Detail};
use anyhow::{Context, Result};
use tokio::sync::watch;

pub use authority::Stores;
pub use connection::Connection;
pub use datagram::datagram_addresses;
pub use mcp::{McpCall, McpMessage, McpServer};
pub use referee::Referee;
pub use relay::relay;
pub use secrets::Secrets;
pub use visitors::serve_each;

use authority::Authority;
use meter::Meters;
use proxy::Proxy;
use stand_in::StandIns;

/// The most that is held of one message to or from a model or an MCP server.
pub const MAX_MESSAGE: usize = 32 << 20;
pub const TOO_LONG: &str = "it is longer than 32 MiB";

/// Hears what is decided on one connection.
pub trait Witness: Send + Sync {
    /// For a violation, this may not return for a while.
    fn saw(&self, action: Action, target: &str, judgement: Judgement, detail: Detail);

    /// Whether a person approves. The question and its answer need no `saw`.
    fn ask<'a>(
        &'a self,
        action: Action,
        target: &'a str,
        judgement: Judgement,
    ) -> Pin<Box<dyn Future<Output = bool> + Send + 'a>>;

    /// Returns once `blocks`, which are not none, are in force.
    fn trigger(&self, blocks: Blocks, action: Action, target: &str);
}

/// The gateway under one policy. A reload makes another.
pub struct Gateway {
    pub policy: Arc<Policy>,
    pub secrets: Secrets,
    meters: Meters,
    run: Arc<Lasting>,
}

/// What stays the same for the whole run.
struct Lasting {
    stand_ins: Mutex<StandIns>,
    /// Only if the policy can need TLS opened.
    authority: Option<Authority>,
    proxy: Proxy,
    /// `None` until the first reload.
    latest: watch::Sender<Option<Arc<Gateway>>>,
    consumption: Mutex<Consumption>,
    /// How many calls of models hold a reservation.
    unsettled: watch::Sender<usize>,
    /// Held while a person is asked to raise a cap.
    raising: tokio::sync::Mutex<()>,
    /// The tools whose changed description is not approved, each after its server.
    withheld: Mutex<HashSet<(String, String)>>,
}

const UNCOUNTED: &str = "cannot open the count of a rate limit";

impl Gateway {
    /// Reads the secrets and makes the run's key, so call it after the run's first process is forked.
    pub fn new(policy: Arc<Policy>) -> Result<Gateway> {
        let authority = policy.view.trusts_gateway().then(Authority::new).transpose();
        let run = Lasting {
            stand_ins: Mutex::new(StandIns::new(&policy)),
            authority: authority.context("cannot make the run's certificate authority")?,
            proxy: Proxy::new(&policy.context)?,
            latest: watch::Sender::new(None),
            consumption: Mutex::default(),
            unsettled: watch::Sender::new(0),
            raising: Default::default(),
            withheld: Mutex::default(),
        };
        Ok(Gateway {
            secrets: Secrets::read(&policy, None)?,
            meters: Meters::open(&policy, None, Consumption::default()).context(UNCOUNTED)?,
            run: run.into(),
            policy,
        })
    }

    /// The gateway for another policy, with the secrets read again. It changes nothing yet.
    pub fn successor(&self, policy: Arc<Policy>) -> Result<Gateway> {
        Ok(Gateway {
            secrets: Secrets::read(&policy, Some(&self.secrets))?,
            meters: Meters::open(&policy, Some(&self.meters), self.consumption())
                .context(UNCOUNTED)?,
            run: self.run.clone(),
            policy,
        })
    }

    /// Has this judge from now on, also on the connections that are open.
    pub fn take_over(self) -> Arc<Gateway> {
        let gateway = Arc::new(self);
        gateway.run.latest.send_replace(Some(gateway.clone()));
        gateway
    }

    /// Has every open connection judged again, by the same policy.
    pub fn narrowed(&self) {
        self.run.latest.send_modify(|_| {});
    }

    fn blocks_in_force(&self) -> Blocks {
        self.policy.progress().map_or(0, |it| it.in_force())
    }

    fn latest(self: &Arc<Self>) -> Arc<Gateway> {
        self.run.latest.borrow().as_ref().unwrap_or(self).clone()
    }

    /// What the run's calls of models and tools have used so far.
    pub fn consumption(&self) -> Consumption {
        *lock(&self.run.consumption)
    }

    /// What the run must trust, if TLS may be opened.
    pub fn stores(&self) -> Option<Stores> {
        self.run.authority.as_ref().map(Authority::stores)
    }

    /// What the agent means by connecting to `address`.
    pub fn destination(&self, address: SocketAddr) -> Destination {
        match lock(&self.run.stand_ins).name(address.ip()) {
            Some(name) => Destination { host: Host::Name(name.clone()), port: address.port() },
            None => address.into(),
        }
    }
}
