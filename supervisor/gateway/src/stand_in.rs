//! The addresses that stand for names inside a run.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use agent_run_policy::Policy;
use agent_run_policy::net::{Host, HostName};

/// From 198.18.0.0/15, which is reserved for testing and so is no real destination.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
/// From the block that is reserved for the same in IPv6.
const FIRST_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 1, 0);
const COUNT: usize = 65_536;

pub struct StandIns {
    names: Vec<HostName>,
    numbers: HashMap<HostName, u32>,
}

impl StandIns {
    /// The names that UDP is granted to come first, since their sockets are bound before the run starts.
    pub fn new(policy: &Policy) -> StandIns {
        let mut stand_ins = StandIns { names: Vec::new(), numbers: HashMap::new() };
        for (destination, _) in policy.net.datagram_grants() {
            if let Host::Name(name) = destination.host {
                stand_ins.addresses(name);
            }
        }
        stand_ins
    }

    /// `None` once they are used up. None is ever reused, since a client may have kept it.
    pub fn addresses(&mut self, name: HostName) -> Option<(Ipv4Addr, Ipv6Addr)> {
        if self.names.len() < COUNT && !self.numbers.contains_key(&name) {
            self.numbers.insert(name.clone(), self.names.len() as u32);
            self.names.push(name.clone());
        }
        let number = *self.numbers.get(&name)?;
        Some(((FIRST.to_bits() + number).into(), (FIRST_V6.to_bits() + u128::from(number)).into()))
    }

    pub fn name(&self, address: IpAddr) -> Option<&HostName> {
        let number = match address.to_canonical() {
            IpAddr::V4(address) => address.to_bits().checked_sub(FIRST.to_bits())?.into(),
            IpAddr::V6(address) => address.to_bits().checked_sub(FIRST_V6.to_bits())?,
        };
        self.names.get(usize::try_from(number).ok()?)
    }
}
