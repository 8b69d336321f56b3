//! Serving a connection that has been allowed: relayed as it is, or opened.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use agent_run_policy::Judgement;
use agent_run_policy::net::Host;
use agent_run_recorder::Action;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::connection::{Connection, Opening, Stream};
use crate::http::Upstream;
use crate::relay::carry;
use crate::shared::Shared;
use crate::sniff::{FirstLine, Speech, sniff};
use crate::tls::narrow_offer;

/// How long a request gets to leave once the run has ended.
const LAST_REQUEST: Duration = Duration::from_millis(250);

/// A client that has only shut its sending side gets three of these to have its answer.
const LOOK_EVERY: Duration = Duration::from_secs(15);

impl Connection {
    pub async fn serve(
        self: Arc<Self>,
        agent: TcpStream,
        upstream: TcpStream,
        run_ended: impl Future<Output = ()>,
    ) -> io::Result<()> {
        tokio::select! {
            // Before another byte is passed on.
            biased;
            () = self.revocation() => Ok(()),
            served = self.clone().look_into(agent, upstream, run_ended) => served,
        }
    }

    /// Each stage is boxed, so that a connection holds only the memory of the one that it is in.
    async fn look_into(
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
        self.passage.count_sent(&first);
        let admit = |bytes: &[u8]| admit(bytes).then(|| self.passage.count_sent(bytes)).is_some();
        carry(agent, upstream, admit, |bytes| self.passage.count_received(bytes), run_ended).await;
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
        let on_loopback =
            self.passage.address.is_some_and(|it| it.ip().to_canonical().is_loopback());
        let upstream = self.passage.counted(upstream);
        let agent = Shared::new(agent);
        agent.unread(first);
        let abandoned = abandonment(agent.clone());
        let agent: Box<dyn Stream> = Box::new(agent);
        let is_silent_tls =
            matches!(&speech, Speech::Tls { protocols, .. } if protocols.is_empty());
        let forward = async {
            let mut permit = None;
            let (agent, upstream) = match speech {
                Speech::Tls { mut protocols, .. } => {
                    permit = narrow_offer(&mut protocols);
                    Box::pin(self.open_tls(agent, upstream, protocols)).await?
                }
                other => {
                    let multiplexed = matches!(other, Speech::Http { multiplexed: true });
                    (
                        agent,
                        Upstream { stream: Ok(upstream), multiplexed, confidential: on_loopback },
                    )
                }
            };
            let _permit = permit.filter(|_| upstream.multiplexed);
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
