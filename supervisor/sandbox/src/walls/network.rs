//! The run's network: loopback, and nothing behind it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;

use agent_run_policy::view::RESOLVER;
use anyhow::Result;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::Channel;

const LOOPBACK: u32 = 1;

/// Resolvers leave out IPv4 answers on a host that has no IPv4 address but 127.0.0.1.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// Brings loopback up, and returns the DNS stub's UDP and TCP sockets, the one for the run's
/// inquiries, then one for each of `datagrams`.
///
/// Every address is made local. So a connection can keep the destination that the agent gave it
/// while its other end goes to the gateway, and a stray packet goes nowhere.
pub fn build(datagrams: &[SocketAddr]) -> Result<Vec<OwnedFd>> {
    let netlink = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    request(&netlink, libc::RTM_NEWLINK, &[&[0; 4], &LOOPBACK.to_ne_bytes(), &up, &up])?;
    let address = [libc::AF_INET as u8, 32, 0, libc::RT_SCOPE_UNIVERSE];
    request(
        &netlink,
        libc::RTM_NEWADDR,
        &[&address, &LOOPBACK.to_ne_bytes(), &attribute(libc::IFA_LOCAL, OWN_ADDRESS.octets())],
    )?;
    for family in [libc::AF_INET, libc::AF_INET6] {
        let route = [
            family as u8,
            0,
            0,
            0,
            libc::RT_TABLE_LOCAL,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
        ];
        match request(
            &netlink,
            libc::RTM_NEWROUTE,
            &[&route, &[0; 4], &attribute(libc::RTA_OIF, LOOPBACK.to_ne_bytes())],
        ) {
            // The kernel may have no IPv6, and then no client can ask for it.
            Err(_) if family == libc::AF_INET6 => {}
            other => other?,
        }
    }
    let mut sockets = vec![
        bind_udp(&(Ipv4Addr::UNSPECIFIED, 53).into())?,
        TcpListener::bind((RESOLVER, 53))?.into(),
        UnixListener::bind_addr(&agent_run_policy::inside::address()?)?.into(),
    ];
    for address in datagrams {
        sockets.push(bind_udp(address)?);
    }
    Ok(sockets)
}

/// A grant of port 53 shares it with the stub, and wins for its own address.
fn bind_udp(address: &SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_ip_freebind(&socket, true)?;
    rustix::net::bind(&socket, address).map(|()| socket)
}

/// Sends unconnected sockets of the run's network, with which the supervisor can reach its servers.
pub fn lend_sockets(asker: OwnedFd) -> std::io::Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let sockets = [AddressFamily::INET, AddressFamily::INET6]
        .map(|family| rustix::net::socket_with(family, SocketType::STREAM, flags, None));
    Channel::<(), ()>::from(asker)
        .send(&(), &sockets.iter().flatten().map(AsFd::as_fd).collect::<Vec<_>>())
}

fn attribute(kind: u16, value: [u8; 4]) -> Vec<u8> {
    [&8_u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat()
}

fn request(netlink: &OwnedFd, kind: u16, body: &[&[u8]]) -> rustix::io::Result<()> {
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    let body = body.concat();
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let length = (HEADER + body.len()) as u32;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body]
            .concat();
    rustix::net::send(netlink, &message, SendFlags::empty())?;

    let mut reply = [0; HEADER + 4];
    rustix::net::recv(netlink, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}
