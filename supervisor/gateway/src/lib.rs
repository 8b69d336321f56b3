//! The only way out of a run's network namespace.
//!
//! The DNS stub gives each name a stand-in address and looks nothing up. A connection to a
//! stand-in is judged by the name, and only then is that name resolved and dialled from outside.

#![forbid(unsafe_code)]

mod dial;
mod dns;
mod relay;
mod stand_in;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use agent_run_policy::Policy;
use agent_run_policy::net::{Destination, Host};

pub use dial::{Route, dial};
pub use relay::relay;

use stand_in::StandIns;

pub struct Gateway {
    policy: Arc<Policy>,
    stand_ins: Mutex<StandIns>,
}

impl Gateway {
    pub fn new(policy: Arc<Policy>) -> Gateway {
        Gateway { policy, stand_ins: Mutex::default() }
    }

    fn stand_ins(&self) -> std::sync::MutexGuard<'_, StandIns> {
        self.stand_ins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the agent means by connecting to `address`.
    pub fn destination(&self, address: SocketAddr) -> Destination {
        match self.stand_ins().name(address.ip()) {
            Some(name) => Destination { host: Host::Name(name.clone()), port: address.port() },
            None => address.into(),
        }
    }
}
