//! Hosts and ports, as rules name them.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Destination, Host, HostName, is_public};
use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hosts {
    /// `*`
    Public,
    Loopback,
    Name(HostName),
    /// `*.name`
    Under(HostName),
    Network(IpNet),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pattern {
    pub hosts: Hosts,
    /// `None` for a bare host, whose ports depend on the list.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Pattern, Error> {
        if let Some((_, rest)) = text.split_once("://") {
            let host = rest.split('/').next().unwrap_or_default();
            return Err(Error::new("expected a host, not a URL").help(format!("write \"{host}\"")));
        }
        let (hosts, ports) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((address, "")) => (address, None),
            Some((address, rest)) => (address, Some(rest.strip_prefix(':').unwrap_or("]"))),
            None => text
                .split_once(':')
                .filter(|(_, ports)| !ports.contains(':'))
                .map_or((text, None), |(hosts, ports)| (hosts, Some(ports))),
        };
        Ok(Pattern {
            hosts: Hosts::parse(hosts.trim())?,
            ports: ports.map(parse_ports).transpose()?,
        })
    }

    /// The one destination that this names. A bare host is taken to mean HTTPS.
    pub fn destination(&self) -> Option<Destination> {
        let host = match &self.hosts {
            Hosts::Loopback => Host::Name("localhost".parse().ok()?),
            Hosts::Name(name) => Host::Name(name.clone()),
            Hosts::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                Host::Address(network.addr())
            }
            _ => return None,
        };
        let ports = self.ports.clone().unwrap_or(443..=443);
        (ports.start() == ports.end()).then_some(Destination { host, port: *ports.start() })
    }

    /// `every_port`: whether a bare host means every port, or only 80 and 443.
    pub fn matches(&self, destination: &Destination, every_port: bool) -> bool {
        let port = destination.port;
        self.ports
            .as_ref()
            .map_or(every_port || port == 80 || port == 443, |ports| ports.contains(&port))
            && self.hosts.matches(&destination.host)
    }
}

impl Hosts {
    fn parse(text: &str) -> Result<Hosts, Error> {
        if text == "*" {
            return Ok(Hosts::Public);
        }
        if let Ok(address) = text.parse::<IpAddr>() {
            let address = address.to_canonical();
            let localhost = Host::Address(address).is_localhost_address();
            return Ok(if localhost { Hosts::Loopback } else { Hosts::Network(address.into()) });
        }
        if let Ok(network) = text.parse::<IpNet>() {
            return Ok(Hosts::Network(network.trunc()));
        }
        Ok(match text.strip_prefix("*.") {
            Some(parent) => Hosts::Under(parent.parse()?),
            None => Some(text.parse::<HostName>()?)
                .filter(|name| !name.is_localhost())
                .map_or(Hosts::Loopback, Hosts::Name),
        })
    }

    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Hosts::Public, Host::Name(name)) => !name.is_localhost(),
            (Hosts::Public, Host::Address(address)) => is_public(*address),
            (Hosts::Loopback, Host::Name(name)) => name.is_localhost(),
            (Hosts::Loopback, Host::Address(_)) => host.is_localhost_address(),
            (Hosts::Name(wanted), Host::Name(name)) => wanted == name,
            (Hosts::Under(parent), Host::Name(name)) => name.is_under(parent),
            (Hosts::Network(network), Host::Address(address)) => network.contains(address),
            (Hosts::Network(network), Host::Name(name)) => {
                name.is_localhost() && network.contains(&IpAddr::from([127, 0, 0, 1]))
            }
            _ => false,
        }
    }
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, Error> {
    let range = if text.trim() == "*" { "1-65535" } else { text };
    let (low, high) = range.split_once('-').unwrap_or((range, range));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if 0 < low && low <= high => Ok(low..=high),
        _ => Err(Error::new(format!("`{text}` is not a port"))
            .help("write 1 to 65535, a range such as 8000-8100, or *")),
    }
}
