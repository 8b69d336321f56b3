//! The addresses that stand for names inside a run.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use agent_run_policy::net::HostName;

/// From 198.18.0.0/15, which is reserved for testing and so is no real destination.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
const COUNT: usize = 65_536;

#[derive(Default)]
pub struct StandIns {
    names: Vec<HostName>,
    addresses: HashMap<HostName, Ipv4Addr>,
}

impl StandIns {
    /// `None` once they are used up. None is ever reused, since a client may have kept it.
    pub fn address(&mut self, name: HostName) -> Option<Ipv4Addr> {
        if self.names.len() < COUNT && !self.addresses.contains_key(&name) {
            self.addresses.insert(
                name.clone(),
                Ipv4Addr::from_bits(FIRST.to_bits() + self.names.len() as u32),
            );
            self.names.push(name.clone());
        }
        self.addresses.get(&name).copied()
    }

    pub fn name(&self, address: IpAddr) -> Option<&HostName> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        self.names.get(address.to_bits().checked_sub(FIRST.to_bits())? as usize)
    }
}
