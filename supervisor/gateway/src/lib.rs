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
mod meter;
mod proxy;
mod relay;
mod secrets;
mod shared;
mod sieve;
mod sniff;
mod stand_in;
mod tls;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agent_run_policy::net::{Destination, Host};
use agent_run_policy::{Action, Judgement, Policy};
use anyhow::{Context, Result};

pub use authority::Stores;
pub use connection::Connection;
pub use datagram::datagram_addresses;
pub use dial::Route;
pub use relay::relay;
pub use secrets::Secrets;

use authority::Authority;
use meter::Meters;
use proxy::Proxy;
use stand_in::StandIns;

/// Hears what is decided on a connection, with its target. A violation may not return for a while.
pub type Witness = Arc<dyn Fn(Action, &str, Judgement) + Send + Sync>;

pub struct Gateway {
    policy: Arc<Policy>,
    pub secrets: Secrets,
    stand_ins: Mutex<StandIns>,
    /// Only if the policy can need TLS opened.
    authority: Option<Authority>,
    meters: Meters,
    proxy: Proxy,
}

impl Gateway {
    /// Reads the secrets and makes the run's key, so call it after the run's first process is forked.
    pub fn new(policy: Arc<Policy>) -> Result<Gateway> {
        let authority = policy.view.trusts_gateway().then(Authority::new).transpose();
        Ok(Gateway {
            secrets: Secrets::read(&policy)?,
            stand_ins: Mutex::new(StandIns::new(&policy)),
            authority: authority.context("cannot make the run's certificate authority")?,
            meters: Meters::open(&policy).context("cannot open the count of a rate limit")?,
            proxy: Proxy::new(&policy.context)?,
            policy,
        })
    }

    /// What the run must trust, if TLS may be opened.
    pub fn stores(&self) -> Option<Stores> {
        self.authority.as_ref().map(Authority::stores)
    }

    /// What the agent means by connecting to `address`.
    pub fn destination(&self, address: SocketAddr) -> Destination {
        match lock(&self.stand_ins).name(address.ip()) {
            Some(name) => Destination { host: Host::Name(name.clone()), port: address.port() },
            None => address.into(),
        }
    }
}

/// A panic ends the process, so no lock is ever found poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
