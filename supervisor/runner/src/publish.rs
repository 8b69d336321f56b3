//! `net.publish`: the run's servers, on the host's loopback and nowhere else.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use agent_run_gateway::relay;
use agent_run_sandbox::{Channel, Command};
use anyhow::{Context, Result};
use tokio::io::Interest;
use tokio::net::{TcpSocket, TcpStream};

use crate::observer::Observer;
use crate::readiness;

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Before the run starts, so that a port which is taken stops the launch.
pub fn listen(ports: &[u16]) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for (port, ip) in ports.iter().flat_map(|port| LOOPBACKS.map(|ip| (*port, ip))) {
        match TcpListener::bind((ip, port)) {
            // The host has no IPv6.
            Err(error) if ip.is_ipv6() && error.kind() != io::ErrorKind::AddrInUse => {}
            bound => listeners.push(bound.with_context(|| format!("cannot publish port {port}"))?),
        }
    }
    listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
    Ok(listeners)
}

impl Observer {
    pub async fn publish(self: Arc<Self>, listener: tokio::net::TcpListener) {
        loop {
            match listener.accept().await {
                Ok((visitor, _)) => _ = tokio::spawn(self.clone().admit(visitor)),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn admit(self: Arc<Self>, visitor: TcpStream) -> io::Result<()> {
        let (Ok(_place), mut ended) = (self.places.try_acquire(), self.ended.subscribe()) else {
            return visitor.set_zero_linger();
        };
        // A socket stays in the network where it was made, so PID 1 makes one for each loopback.
        let (ours, theirs) = Channel::<(), ()>::pair()?;
        self.remote.send(&Command::LendSockets, &[theirs.as_fd()])?;
        drop(theirs);
        let sockets =
            readiness::channel(ours)?.async_io(Interest::READABLE, Channel::receive).await?;
        for (socket, ip) in sockets.into_iter().flat_map(|((), sockets)| sockets).zip(LOOPBACKS) {
            if let Ok(server) = TcpSocket::from_std_stream(socket.into())
                .connect(SocketAddr::new(ip, visitor.local_addr()?.port()))
                .await
            {
                relay(server, visitor, |_| true, async {
                    _ = ended.wait_for(|ended| *ended).await
                })
                .await;
                return Ok(());
            }
        }
        visitor.set_zero_linger()
    }
}
