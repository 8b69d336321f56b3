//! From a destination to a connection, by way of addresses that have been checked.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use agent_run_policy::Judgement;
use agent_run_policy::net::{Client, Destination, Host, is_public};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Gateway;

/// How long one address gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
pub const GIVE_UP: Duration = Duration::from_secs(30);
/// A network that has a proxy often resolves no outside name, and may be slow to say so.
const LOOKUP_BEHIND_PROXY: Duration = Duration::from_secs(1);
/// A connection may be silent for ever, so long as its other end is still there.
const PROBE_AFTER: Duration = Duration::from_secs(60);

pub struct Route {
    pub judgement: Judgement,
    /// What may be dialled: nothing if the judgement blocks, or if the name does not resolve.
    addresses: Vec<SocketAddr>,
    pub proxied: bool,
}

impl Gateway {
    /// Whether `destination` is known, with no lookup, to be on this machine.
    pub fn is_local(&self, destination: &Destination) -> bool {
        match &destination.host {
            Host::Address(ip) => ip.is_loopback(),
            Host::Name(name) => {
                name.is_localhost()
                    || self.policy.net.pinned(name).is_some_and(|ip| ip.is_loopback())
            }
        }
    }

    pub(crate) async fn route(
        &self,
        destination: &Destination,
        client: &Client,
        judgement: Judgement,
    ) -> Route {
        let pinned =
            matches!(&destination.host, Host::Name(name) if self.policy.net.pinned(name).is_some());
        let proxied = !pinned && !self.is_local(destination) && self.run.proxy.serves(destination);
        let (judgement, addresses) = self.check(destination, client, judgement, proxied).await;
        Route { judgement, addresses, proxied }
    }

    /// Finds the addresses of a destination that has been judged, and judges those.
    pub(crate) async fn check(
        &self,
        destination: &Destination,
        client: &Client,
        judgement: Judgement,
        proxied: bool,
    ) -> (Judgement, Vec<SocketAddr>) {
        let (net, port) = (&self.policy.net, destination.port);
        let firmly = |judgement| (Judgement::walled(judgement), Vec::new());
        let name = match &destination.host {
            _ if judgement.blocks(self.policy.audits()) => return (judgement, Vec::new()),
            // Audit mode opens the internet, and not the networks that trust this machine.
            Host::Address(ip) if !judgement.allowed && !is_public(*ip) => return firmly(judgement),
            // A server on the host's `localhost` may listen on either, and a client may ask for either.
            host if host.is_localhost_address() => {
                let both = [
                    SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
                    (Ipv6Addr::LOCALHOST, port).into(),
                ];
                return (
                    judgement,
                    both.into_iter()
                        .filter(|it| net.judge(&(*it).into(), client).allowed)
                        .collect(),
                );
            }
            Host::Address(ip) => return (judgement, vec![(*ip, port).into()]),
            Host::Name(name) if name.is_localhost() => {
                return (judgement, vec![(Ipv4Addr::LOCALHOST, port).into()]);
            }
            Host::Name(name) => name,
        };
        let found = match net.pinned(name) {
            Some(ip) => vec![(ip, port).into()],
            None => {
                let lookup = timeout(
                    if proxied { LOOKUP_BEHIND_PROXY } else { GIVE_UP },
                    tokio::net::lookup_host((name.as_str(), port)),
                );
                lookup.await.into_iter().flatten().flatten().collect()
            }
        };
        let denial = |address: &SocketAddr| net.address_denial(name, *address, client);
        let addresses: Vec<_> = found.iter().copied().filter(|it| denial(it).is_none()).collect();
        // A proxy chooses among the addresses itself, so there each one must pass.
        match found.iter().find_map(denial).filter(|_| proxied || addresses.is_empty()) {
            Some(denial) => firmly(denial),
            None => (judgement, addresses),
        }
    }

    /// `route` is to `destination`, and does not block.
    pub(crate) async fn dial(
        &self,
        destination: &Destination,
        route: &Route,
    ) -> io::Result<TcpStream> {
        let stream = match route.proxied {
            true => Box::pin(timeout(GIVE_UP, self.run.proxy.tunnel(destination))).await?,
            false => first_to_answer(&route.addresses).await,
        }?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PROBE_AFTER)?;
        Ok(stream)
    }
}

async fn first_to_answer(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let (mut addresses, mut attempts) = (addresses.iter(), JoinSet::new());
    let mut first_error = None;
    loop {
        let next = addresses.next();
        match next.map(begin) {
            // This machine answers within the call, and then no task or timer is needed.
            Some(Ok(stream)) if stream.peer_addr().is_ok() => return Ok(stream),
            Some(begun) => _ = attempts.spawn(async { established(begun?).await }),
            None => {}
        }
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

fn begin(address: &SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, address) {
        Ok(()) | Err(Errno::INPROGRESS) => TcpStream::from_std(socket.into()),
        Err(errno) => Err(errno.into()),
    }
}

async fn established(stream: TcpStream) -> io::Result<TcpStream> {
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(stream), Err)
}
