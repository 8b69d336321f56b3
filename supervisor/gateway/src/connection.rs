//! One connection: whether it may be made and stay open, and how much of it has to be looked into.

use std::ffi::OsString;
use std::io;
use std::sync::Arc;

use agent_run_policy::Judgement;
use agent_run_policy::net::{Client, Destination, Host};
use agent_run_policy::quota::Resource;
use agent_run_policy::tools::Mcp;
use agent_run_recorder::{Action, Detail};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::meter::Exceeded;
use crate::passage::Passage;
use crate::{Gateway, Witness};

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

/// What has come between a connection's last verdict and the next.
#[derive(Clone, Copy)]
enum Since {
    Dial,
    Trigger,
    Reload,
}

/// A connection, as one policy sees it.
pub struct Connection {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) destination: Destination,
    pub(crate) client: Client,
    pub(crate) opening: Opening,
    pub(crate) passage: Arc<Passage>,
}

impl Connection {
    /// Judges, asks if need be, and only then resolves and dials.
    pub async fn dial(
        mut gateway: Arc<Gateway>,
        destination: Destination,
        executables: Vec<OsString>,
        witness: Arc<dyn Witness>,
    ) -> io::Result<(Arc<Connection>, TcpStream)> {
        let (target, denied) = (destination.to_string(), || io::Error::from(Errno::ACCESS));
        let judge = |gateway: &Gateway| {
            let client = gateway.policy.client(&executables);
            (gateway.policy.net.judge(&destination, &client), client)
        };
        let ((mut judgement, mut client), mut approved) = (judge(&gateway), None);
        if judgement.needs_answer(gateway.policy.audits()) {
            if !Box::pin(witness.ask(Action::Connect, &target, judgement)).await {
                return Err(denied());
            }
            gateway = gateway.latest();
            (judgement, client) = judge(&gateway);
            if judgement.asks {
                (approved, judgement) = (Some(judgement.rule.clone()), judgement.approved());
            }
        }
        let route = gateway.route(&destination, &client, judgement).await;
        witness.saw(Action::Connect, &target, route.judgement.clone(), Detail::default());
        if route.judgement.blocks(gateway.policy.audits()) {
            return Err(denied());
        }
        let upstream = gateway.dial(&destination, &route).await.inspect_err(|error| {
            // The agent cannot be told of a proxy's refusal, so the user is.
            if error.kind() == io::ErrorKind::Other {
                witness.saw(
                    Action::Connect,
                    &target,
                    Judgement::wall(&error.to_string()),
                    Detail::default(),
                );
            }
        })?;
        let address = (!route.proxied).then(|| upstream.peer_addr()).transpose()?;
        match gateway.policy.net.triggered_by(&destination, address, &client) {
            0 => {}
            blocks => witness.trigger(blocks, Action::Connect, &target),
        }
        let passage =
            Passage::new(witness, executables, target, route.judgement, address, approved);
        Ok((Connection::new(gateway, destination, passage), upstream))
    }

    fn new(
        gateway: Arc<Gateway>,
        destination: Destination,
        passage: Arc<Passage>,
    ) -> Arc<Connection> {
        let client = gateway.policy.client(&passage.executables);
        let policy = &gateway.policy;
        let mcp = policy.tools.mcp_at(&destination);
        let watched = gateway.meters.count(Resource::Requests)
            || mcp.is_some()
            || policy.content.as_ref().is_some_and(|it| it.apply_to(&destination));
        let opening = if policy.net.judges_requests(&destination, &client)
            || policy.meters(&destination)
            || mcp == Some(Mcp::Named)
            || (watched && [80, 443].contains(&destination.port))
        {
            Opening::Always
        } else if watched
            || policy.net.may_narrow_requests(&destination)
            || gateway.secrets.any_goes_to(&destination)
        {
            Opening::IfHttp
        } else {
            Opening::No
        };
        Arc::new(Connection { gateway, destination, client, opening, passage })
    }

    /// The same connection, as the policy that is now in force sees it.
    pub(crate) fn latest(self: &Arc<Self>) -> Arc<Connection> {
        match self.gateway.latest() {
            same if Arc::ptr_eq(&same, &self.gateway) => self.clone(),
            gateway => Connection::new(gateway, self.destination.clone(), self.passage.clone()),
        }
    }

    /// A question that was approved for the whole connection is not put again.
    pub(crate) fn settled(&self, judgement: Judgement) -> Judgement {
        let is_answered = judgement.asks && self.passage.approved.as_ref() == Some(&judgement.rule);
        if is_answered { judgement.approved() } else { judgement }
    }

    /// Why a connection that earlier rules let through cannot stay open under these.
    fn objection(&self, since: Since) -> Option<Judgement> {
        let (policy, Destination { host, .. }) = (&self.gateway.policy, &self.destination);
        let mut judgement = self.settled(policy.net.judge(&self.destination, &self.client));
        // The rule that asked may be on another line now.
        if judgement.asks && self.passage.approved.is_some() && self.gateway.blocks_in_force() == 0
        {
            judgement = judgement.approved();
        }
        let of_address = match (host, self.passage.address) {
            (Host::Name(name), Some(address)) if !name.is_localhost() => {
                policy.net.address_denial(name, address, &self.client)
            }
            _ => None,
        };
        let is_watched = match since {
            Since::Dial => {
                self.opening < Opening::Always
                    && policy.net.judges_requests(&self.destination, &self.client)
            }
            Since::Trigger => policy.net.may_narrow_requests(&self.destination),
            Since::Reload => {
                self.opening > Opening::No || self.gateway.meters.count(Resource::Upload)
            }
        };
        let unjudged = (is_watched && !self.passage.is_between_requests()).then(|| {
            Judgement::wall(
                "the new rules cannot judge what was begun on it; it has to be made again",
            )
        });
        Some(judgement)
            .filter(|it| it.blocks(policy.audits()))
            .or(of_address.map(Judgement::walled))
            .or(unjudged)
    }

    /// Ends when a reload or a trigger has put an end to the connection.
    pub(crate) async fn revocation(self: &Arc<Self>) {
        let (mut changes, mut judged) = (self.gateway.run.latest.subscribe(), self.clone());
        let mut otherwise = (self.gateway.blocks_in_force() != 0).then_some(Since::Dial);
        loop {
            let latest = judged.latest();
            let since = if Arc::ptr_eq(&latest, &judged) { otherwise } else { Some(Since::Reload) };
            (judged, otherwise) = (latest, Some(Since::Trigger));
            if let Some(objection) = since.and_then(|since| judged.objection(since)) {
                return self.passage.witness.saw(
                    Action::Close,
                    &self.destination.to_string(),
                    objection.walled(),
                    Detail::default(),
                );
            }
            _ = changes.changed().await;
        }
    }

    /// Whether a TLS name or `Host` may be `claimed`. A connection to an address may ask for any site
    /// that is served there, but for one that the policy has its own rules for.
    pub(crate) fn may_claim(&self, claimed: &str) -> bool {
        let policy = &self.gateway.policy;
        let is_free = |name| {
            let site = Destination { host: Host::Name(name), port: self.destination.port };
            !policy.net.restricts(&site, &self.client)
                && !policy.meters(&site)
                && policy.tools.mcp_at(&site).is_none()
                && !policy.content.as_ref().is_some_and(|it| it.apply_to(&site))
        };
        let by_address =
            matches!(self.destination.host, Host::Address(_)) && self.opening == Opening::No;
        self.destination.is_called(claimed) || (by_address && claimed.parse().is_ok_and(is_free))
    }

    /// Tells the witness, and returns whether the judgement blocks.
    pub(crate) fn decide(&self, action: Action, target: &str, judgement: Judgement) -> bool {
        let blocks = judgement.blocks(self.gateway.policy.audits());
        self.passage.witness.saw(action, target, judgement, Detail::default());
        blocks
    }

    /// Counts bytes that are about to leave.
    pub(crate) fn spend(&self, bytes: usize) -> Result<(), Exceeded> {
        let taken = self.gateway.latest().meters.take(Resource::Upload, bytes as u64);
        taken.inspect_err(|exceeded| {
            _ = self.decide(
                Action::Connect,
                &self.destination.to_string(),
                exceeded.judgement.clone(),
            )
        })
    }
}
