//! From a destination to a connection, by way of addresses that have been checked.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use agent_run_policy::Judgement;
use agent_run_policy::net::{Destination, Host};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Gateway;

/// How long one address gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const GIVE_UP: Duration = Duration::from_secs(30);

pub struct Route {
    pub judgement: Judgement,
    /// What may be dialled: nothing if the judgement blocks, or if the name does not resolve.
    pub addresses: Vec<SocketAddr>,
}

impl Gateway {
    /// Whether `destination` is known, with no lookup, to be on this machine.
    pub fn is_local(&self, destination: &Destination) -> bool {
        match &destination.host {
            Host::Address(ip) => ip.is_loopback(),
            Host::Name(name) => self.policy.net.pinned(name).is_some_and(|ip| ip.is_loopback()),
        }
    }

    pub async fn route(&self, destination: &Destination) -> Route {
        let (net, port) = (&self.policy.net, destination.port);
        let judgement = net.judge(destination);
        if judgement.blocks(self.policy.audits()) {
            return Route { judgement, addresses: Vec::new() };
        }
        let name = match &destination.host {
            // A server on the host's `localhost` may listen on either, and a client may ask for either.
            Host::Address(ip) if *ip == Ipv4Addr::LOCALHOST || *ip == Ipv6Addr::LOCALHOST => {
                let both = [
                    SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
                    (Ipv6Addr::LOCALHOST, port).into(),
                ];
                return Route {
                    judgement,
                    addresses: both
                        .into_iter()
                        .filter(|it| net.judge(&(*it).into()).allowed)
                        .collect(),
                };
            }
            Host::Address(ip) if !judgement.allowed && !agent_run_policy::net::is_public(*ip) => {
                // Audit mode opens the internet, and not the networks that trust this machine.
                return Route {
                    judgement: Judgement { firm: true, ..judgement },
                    addresses: Vec::new(),
                };
            }
            Host::Address(ip) => return Route { judgement, addresses: vec![(*ip, port).into()] },
            Host::Name(name) => name,
        };
        let found = match net.pinned(name) {
            Some(ip) => vec![(ip, port).into()],
            None => {
                tokio::net::lookup_host((name.as_str(), port)).await.into_iter().flatten().collect()
            }
        };
        let denial = found.first().and_then(|first| net.address_denial(name, *first));
        let addresses: Vec<_> =
            found.into_iter().filter(|it| net.address_denial(name, *it).is_none()).collect();
        let denial =
            denial.filter(|_| addresses.is_empty()).map(|it| Judgement { firm: true, ..it });
        Route { judgement: denial.unwrap_or(judgement), addresses }
    }
}

/// Connects to the first of `addresses` that answers.
pub async fn dial(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (mut addresses, mut attempts) = (addresses.into_iter(), JoinSet::new());
    let mut first_error = None;
    loop {
        let next = addresses.next().map(|address| attempts.spawn(TcpStream::connect(address)));
        match timeout(if next.is_some() { HEAD_START } else { GIVE_UP }, attempts.join_next()).await
        {
            Ok(Some(Ok(Ok(stream)))) => return Ok(stream),
            Ok(Some(failed)) => first_error = first_error.or(failed?.err()),
            Ok(None) => return Err(first_error.unwrap_or(ErrorKind::HostUnreachable.into())),
            Err(_) if next.is_none() => return Err(ErrorKind::TimedOut.into()),
            Err(_) => {}
        }
    }
}
