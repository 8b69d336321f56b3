//! Host names and addresses, each in one spelling.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A DNS name in lower case, with no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostName(String);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_localhost(&self) -> bool {
        self.0 == "localhost"
    }

    pub(super) fn is_under(&self, parent: &HostName) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl FromStr for HostName {
    type Err = Error;

    fn from_str(text: &str) -> Result<HostName, Error> {
        let name = text.trim_suffix('.').to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers read `0x7f.1` and `2130706433` as addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let numeric = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        if name.len() <= 253 && name.split('.').all(is_label) && !numeric {
            return Ok(HostName(name));
        }
        let help = match text {
            _ if text.contains('*') => {
                "a wildcard stands for whole labels at the start: \"*.example.com\""
            }
            _ if text.contains('/') => {
                "a rule on a path begins with a method: \"GET api.example.com/v1/**\""
            }
            _ if !text.is_ascii() => "write an international name in its xn-- form",
            _ => "for example: \"api.example.com\", \"*.example.org\" or \"10.0.0.5:5432\"",
        };
        Err(Error::new(format!("`{text}` is not a host name or address")).help(help))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Host {
    Name(HostName),
    /// Never an IPv4-mapped address.
    Address(IpAddr),
}

impl Host {
    /// Whether it is one of the two addresses that `localhost` stands for.
    pub fn is_localhost_address(&self) -> bool {
        matches!(self, Host::Address(ip) if *ip == Ipv4Addr::LOCALHOST || *ip == Ipv6Addr::LOCALHOST)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Destination {
        let ip = address.ip().to_canonical();
        // To connect to the unspecified address is to connect to loopback.
        let ip = if ip.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { ip };
        Destination { host: Host::Address(ip), port: address.port() }
    }
}

impl Destination {
    /// Whether a TLS server name or `Host` header, less its port, names this destination.
    pub fn is_called(&self, claimed: &str) -> bool {
        let address =
            claimed.trim_matches(['[', ']']).parse::<IpAddr>().map(|it| it.to_canonical());
        match (&self.host, claimed.parse::<HostName>()) {
            (Host::Name(name), claimed) => claimed.is_ok_and(|it| it == *name),
            (Host::Address(ours), Ok(name)) => ours.is_loopback() && name.is_localhost(),
            (Host::Address(ours), Err(_)) => {
                address.is_ok_and(|it| it == *ours || (ours.is_loopback() && it.is_unspecified()))
            }
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Host::Name(name) => f.write_str(&name.0),
            Host::Address(address) => address.fmt(f),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(f, "{}:{}", name.0, self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(f),
        }
    }
}

/// Whether `address` is on the public internet, going by IANA's special-purpose registries.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => !matches!(
            v4.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                // Azure's guest services, which hand out a machine's credentials.
                | [168, 63, 129, 16]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0 | 2, _]
                | [192, 168, ..]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
        ),
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they embed.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2001, 0..=0x1ff | 0xdb8, ..] => false,
            [first, ..] => (0x2000..0x3fff).contains(&first),
        },
    }
}
