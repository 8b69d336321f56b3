//! One connection that has been allowed and dialled: how much of it has to be looked into.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use agent_run_policy::net::{Client, Destination, Host};
use agent_run_policy::quota::Resource;
use agent_run_policy::{Action, Judgement};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::http::Upstream;
use crate::meter::Exceeded;
use crate::relay::carry;
use crate::shared::Shared;
use crate::sniff::{FirstLine, Speech, sniff};
use crate::{Gateway, Route, Witness};

/// How long a request gets to leave once the run has ended.
const LAST_REQUEST: Duration = Duration::from_millis(250);

/// A client that has only shut its sending side gets three of these to have its answer.
const LOOK_EVERY: Duration = Duration::from_secs(15);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opening {
    /// Only its TLS name or `Host` is checked.
    No,
    IfHttp,
    /// A rule could not hold for anything but HTTP.
    Always,
}

pub struct Connection {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) destination: Destination,
    pub(crate) client: Client,
    pub(crate) opening: Opening,
    proxied: bool,
    witness: Witness,
}

impl Connection {
    pub fn new(
        gateway: Arc<Gateway>,
        destination: Destination,
        client: Client,
        route: &Route,
        witness: Witness,
    ) -> Arc<Connection> {
        let policy = &gateway.policy;
        let watched = gateway.meters.count(Resource::Requests)
            || policy.content.as_ref().is_some_and(|it| it.apply_to(&destination));
        let opening = if policy.net.judges_requests(&destination, &client)
            || (watched && [80, 443].contains(&destination.port))
        {
            Opening::Always
        } else if watched || gateway.secrets.any_goes_to(&destination) {
            Opening::IfHttp
        } else {
            Opening::No
        };
        Arc::new(Connection {
            gateway,
            destination,
            client,
            opening,
            proxied: route.proxied,
            witness,
        })
    }

    /// Each stage is boxed, so that a connection holds only the memory of the one that it is in.
    pub async fn serve(
        self: Arc<Self>,
        mut agent: TcpStream,
        mut upstream: TcpStream,
        run_ended: impl Future<Output = ()>,
    ) -> io::Result<()> {
        // Now, while the agent has yet to send anything.
        _ = (agent.set_nodelay(true), upstream.set_nodelay(true));
        // The host's own services have no name to be held to.
        let named = !matches!(self.destination.host, Host::Address(ip) if ip.is_loopback());
        let (speech, first) = if named || self.opening > Opening::No {
            Box::pin(sniff(&mut agent, &upstream)).await?
        } else {
            (Speech::Other, Vec::new())
        };
        let is_web = |protocols: &[Vec<u8>]| {
            protocols.is_empty()
                || protocols.iter().any(|it| it == b"h2" || it.starts_with(b"http/1"))
        };
        let objection = match &speech {
            Speech::Tls { server_name: Some(claimed), .. } if named && !self.may_claim(claimed) => {
                Some(format!("its TLS name is {claimed}"))
            }
            Speech::Http { .. } => {
                return Box::pin(self.open(speech, first, agent, upstream, run_ended)).await;
            }
            Speech::Tls { protocols, .. } if self.opening > Opening::No && is_web(protocols) => {
                return Box::pin(self.open(speech, first, agent, upstream, run_ended)).await;
            }
            Speech::Garbled => Some("its TLS hello cannot be read".into()),
            _ if self.opening == Opening::Always && !first.is_empty() => {
                Some("it is not HTTP, and rules on requests apply there".into())
            }
            _ => None,
        };
        let mut line = if named && matches!(speech, Speech::Other) {
            FirstLine::default()
        } else {
            FirstLine::Other
        };
        let mut admit = |bytes: &[u8]| {
            line.feed(bytes);
            let late = (line == FirstLine::Request || self.opening == Opening::Always)
                .then(|| "its request cannot be judged".into());
            match objection.clone().or(late).filter(|_| !bytes.is_empty()) {
                Some(why) => !self.decide(
                    Action::Connect,
                    &self.destination.to_string(),
                    Judgement::wall(&why),
                ),
                None => self.spend(bytes.len()).is_ok(),
            }
        };
        if !admit(&first) {
            return agent.set_zero_linger();
        }
        upstream.write_all(&first).await?;
        carry(agent, upstream, admit, run_ended).await;
        Ok(())
    }

    async fn open(
        self: Arc<Self>,
        speech: Speech,
        first: Vec<u8>,
        agent: TcpStream,
        upstream: TcpStream,
        run_ended: impl Future<Output = ()>,
    ) -> io::Result<()> {
        // Only a secret cares who can listen in.
        let on_loopback = self.gateway.secrets.any_goes_to(&self.destination)
            && !self.proxied
            && upstream.peer_addr()?.ip().to_canonical().is_loopback();
        let agent = Shared::new(agent);
        agent.unread(first);
        let abandoned = abandonment(agent.clone());
        let agent: Box<dyn Stream> = Box::new(agent);
        let is_silent_tls =
            matches!(&speech, Speech::Tls { protocols, .. } if protocols.is_empty());
        let forward = async {
            let (agent, upstream) = match speech {
                Speech::Tls { protocols, .. } => {
                    Box::pin(self.open_tls(agent, upstream, protocols)).await?
                }
                other => {
                    let multiplexed = matches!(other, Speech::Http { multiplexed: true });
                    (
                        agent,
                        Upstream {
                            stream: Ok(Box::new(upstream)),
                            multiplexed,
                            confidential: on_loopback,
                        },
                    )
                }
            };
            match self.opening == Opening::IfHttp && is_silent_tls {
                true => Box::pin(self.clone().forward_if_http(agent, upstream)).await,
                false => self.clone().forward(agent, upstream).await,
            }
        };
        let last_request = async {
            run_ended.await;
            tokio::time::sleep(LAST_REQUEST).await;
        };
        tokio::select! {
            forwarded = forward => forwarded,
            () = last_request => Ok(()),
            () = abandoned => Ok(()),
        }
    }

    /// Whether a TLS name or `Host` may be `claimed`. A connection to an address may ask for any site
    /// that is served there, but for one that the policy has its own rules for.
    pub(crate) fn may_claim(&self, claimed: &str) -> bool {
        let policy = &self.gateway.policy;
        let is_free = |name| {
            let site = Destination { host: Host::Name(name), port: self.destination.port };
            !policy.net.restricts(&site, &self.client)
                && !policy.content.as_ref().is_some_and(|it| it.apply_to(&site))
        };
        let by_address =
            matches!(self.destination.host, Host::Address(_)) && self.opening == Opening::No;
        self.destination.is_called(claimed) || (by_address && claimed.parse().is_ok_and(is_free))
    }

    /// Tells the witness, and returns whether the judgement blocks.
    pub(crate) fn decide(&self, action: Action, target: &str, judgement: Judgement) -> bool {
        let blocks = judgement.blocks(self.gateway.policy.audits());
        (self.witness)(action, target, judgement);
        blocks
    }

    /// Counts bytes that are about to leave.
    pub(crate) fn spend(&self, bytes: usize) -> Result<(), Exceeded> {
        let taken = self.gateway.meters.take(Resource::Upload, bytes as u64);
        taken.inspect_err(|exceeded| {
            _ = self.decide(
                Action::Connect,
                &self.destination.to_string(),
                exceeded.judgement.clone(),
            )
        })
    }
}

/// Ends some time after the agent has hung up. Nothing reads from it while an answer is awaited.
async fn abandonment(agent: Shared<TcpStream>) {
    let mut looks = 0;
    while looks < 3 {
        tokio::time::sleep(LOOK_EVERY).await;
        looks += agent
            .inspect(|it| {
                poll(&mut [PollFd::new(it, PollFlags::RDHUP)], Some(&Timespec::default()))
            })
            .unwrap_or(0);
    }
}
