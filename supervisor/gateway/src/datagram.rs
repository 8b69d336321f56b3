//! UDP, to the destinations that are granted one by one.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use agent_run_policy::Policy;
use agent_run_policy::net::{Client, Destination, Host};
use agent_run_policy::quota::Resource;
use agent_run_recorder::{Action, Detail};
use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

use crate::stand_in::StandIns;
use crate::{Gateway, Witness};

const MAX_DATAGRAM: usize = 64 << 10;
const MAX_FLOWS: usize = 128;
/// How long an answer is waited for.
const IDLE: Duration = Duration::from_secs(120);

/// Where in the run's network the gateway must listen, for each of the policy's UDP grants.
pub fn datagram_addresses(policy: &Policy) -> Vec<SocketAddr> {
    let mut stand_ins = StandIns::new(policy);
    let mut inside = |host| match host {
        Host::Address(address) => Some(address),
        Host::Name(name) if name.is_localhost() => Some(Ipv4Addr::LOCALHOST.into()),
        Host::Name(name) => stand_ins.addresses(name).map(|(address, _)| IpAddr::from(address)),
    };
    policy
        .net
        .datagram_grants()
        .into_iter()
        .filter_map(|(it, _)| Some((inside(it.host)?, it.port).into()))
        .collect()
}

/// One of the agent's sockets, and ours that stands for it outside.
struct Flow {
    upstream: Arc<UdpSocket>,
    answers: JoinHandle<()>,
}

impl Gateway {
    pub async fn serve_datagrams(
        self: Arc<Self>,
        inside: UdpSocket,
        destination: Destination,
        witness: Arc<dyn Witness>,
    ) {
        let (inside, target) = (Arc::new(inside), format!("udp:{destination}"));
        let (mut flows, mut datagram) = (HashMap::<SocketAddr, Flow>::new(), vec![0; MAX_DATAGRAM]);
        let (mut judge, mut blocks) = (self.clone(), 0);
        let saw = |judgement| witness.saw(Action::Connect, &target, judgement, Detail::default());
        loop {
            let Ok((len, sender)) = inside.recv_from(&mut datagram).await else { continue };
            let gateway = self.latest();
            if !Arc::ptr_eq(&judge, &gateway) || blocks != gateway.blocks_in_force() {
                (judge, blocks) = (gateway.clone(), gateway.blocks_in_force());
                flows.drain().for_each(|(_, flow)| flow.answers.abort());
            }
            if flows.get(&sender).is_none_or(|flow| flow.answers.is_finished()) {
                let (judgement, addresses) = gateway
                    .check(
                        &destination,
                        &Client::default(),
                        gateway.policy.net.judge_udp(&destination),
                        false,
                    )
                    .await;
                saw(judgement);
                let Some(Ok(flow)) =
                    addresses.first().map(|address| Flow::open(inside.clone(), sender, *address))
                else {
                    continue;
                };
                match gateway.policy.net.triggered_by(
                    &destination,
                    addresses.first().copied(),
                    &Client::default(),
                ) {
                    0 => {}
                    blocks => witness.trigger(blocks, Action::Connect, &target),
                }
                flows.retain(|_, flow| !flow.answers.is_finished());
                if flows.len() == MAX_FLOWS {
                    flows.drain().for_each(|(_, flow)| flow.answers.abort());
                }
                flows.insert(sender, flow);
            }
            match gateway.meters.take(Resource::Upload, len as u64) {
                // As ever with UDP, one that cannot be sent is lost.
                Ok(()) => _ = flows[&sender].upstream.send(&datagram[..len]).await,
                Err(exceeded) => saw(exceeded.judgement),
            }
        }
    }
}

impl Flow {
    fn open(inside: Arc<UdpSocket>, sender: SocketAddr, address: SocketAddr) -> io::Result<Flow> {
        let any = if address.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = std::net::UdpSocket::bind((any, 0))?;
        socket.connect(address)?;
        socket.set_nonblocking(true)?;
        let upstream = Arc::new(UdpSocket::from_std(socket)?);
        let socket = upstream.clone();
        let answers = tokio::spawn(async move {
            let mut answer = Vec::with_capacity(MAX_DATAGRAM);
            while let Ok(Ok(_)) = tokio::time::timeout(IDLE, socket.recv_buf(&mut answer)).await {
                _ = inside.send_to(&answer, sender).await;
                answer.clear();
            }
        });
        Ok(Flow { upstream, answers })
    }
}
