//! What the threads of a supervisor share, and the thread that hears the broker and hosts the gateway.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex, RwLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use agent_run_gateway::Gateway;
use agent_run_policy::net::Destination;
use agent_run_policy::{Action, Policy, lock};
use agent_run_recorder::{Detail, text};
use agent_run_sandbox::{Actor, Channel, Notice, Remote, Report};
use anyhow::Result;
use tokio::io::Interest;
use tokio::sync::{Semaphore, watch};

use crate::approvals::Approvals;
use crate::decider::Backing;
use crate::listeners::Listeners;
use crate::scribe::Pen;
use crate::supervise::{Alarm, Ending, RaiseAlarm};
use crate::{Recipe, readiness};

/// How long connections get, once the run has ended, to deliver what it sent.
const DRAIN: Duration = Duration::from_secs(5);

/// How long reports of changes may gather, while the run has no connection.
const NAP: Duration = Duration::from_micros(500);

/// Connections at once, in either direction.
pub const MAX_CONNECTIONS: usize = 4096;

/// The policy in force, and what goes with it.
#[derive(Clone)]
pub struct Rules {
    pub gateway: Arc<Gateway>,
    /// How many reloads there have been.
    pub generation: u32,
    /// The policies of the even and of the odd generations, as the eBPF programs hold them.
    pub policies: [Arc<Policy>; 2],
}

pub struct Observer {
    pub recipe: Recipe,
    pub rules: Mutex<Rules>,
    pub backing: Backing,
    pub remote: Remote,
    /// The run's PID 1.
    pub init: u32,
    pub started: Instant,
    pub approvals: Approvals,
    pub recent: Mutex<crate::inquiries::Recent>,
    /// Held while an order other than a kill is carried out.
    pub obeying: Mutex<()>,
    /// The process exits only once nobody shares this.
    pub parting: RwLock<()>,
    pub paused: Mutex<bool>,
    /// Set once the run is to be ended.
    pub ending: Mutex<Option<Ending>>,
    /// Each connection holds a receiver, and hears when the run has ended.
    pub ended: watch::Sender<bool>,
    /// And each holds one of these.
    pub places: Semaphore,
    pub listeners: Listeners,
    pub review: Option<Mutex<agent_run_review::Watcher>>,
    pub pen: Pen,
    pub alarm: Arc<RaiseAlarm>,
}

/// What the observer listens to.
pub struct Sources {
    pub reports: Channel<(), Report>,
    pub dns: [OwnedFd; 2],
    pub inquiries: OwnedFd,
    pub datagrams: Vec<OwnedFd>,
    pub published: Vec<TcpListener>,
}

impl Observer {
    pub fn gateway(&self) -> Arc<Gateway> {
        lock(&self.rules).gateway.clone()
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.gateway().policy.clone()
    }

    /// The thread ends after the run does.
    pub fn start(self: &Arc<Self>, sources: Sources) -> Result<JoinHandle<Result<()>>> {
        let observer = self.clone();
        Ok(std::thread::Builder::new().spawn(move || {
            let run = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let observed = runtime.block_on(observer.observe(sources));
                // A name lookup cannot be cancelled, and nothing needs its answer now.
                runtime.shutdown_background();
                observed
            };
            run().inspect_err(|_| _ = observer.alarm.send(&Alarm::Failure, &[]))
        })?)
    }

    async fn observe(self: &Arc<Self>, sources: Sources) -> Result<()> {
        let Sources { reports, dns: [udp, tcp], inquiries, datagrams, published } = sources;
        for fd in datagrams.iter().chain([&udp, &tcp, &inquiries]) {
            rustix::io::ioctl_fionbio(fd, true)?;
        }
        tokio::spawn(self.gateway().serve_dns_datagrams(UdpSocket::from(udp).try_into()?));
        tokio::spawn(self.gateway().serve_dns_streams(TcpListener::from(tcp).try_into()?));
        tokio::spawn(self.clone().answer_inquiries(UnixListener::from(inquiries).try_into()?));
        for (socket, (destination, _)) in
            datagrams.into_iter().zip(self.policy().net.datagram_grants())
        {
            // A datagram does not say who sent it.
            let (socket, witness) =
                (UdpSocket::from(socket).try_into()?, self.witness(Actor::default()));
            tokio::spawn(self.gateway().serve_datagrams(socket, destination, witness));
        }
        for listener in published {
            tokio::spawn(self.clone().publish(listener.try_into()?));
        }

        let reports = readiness::channel(reports)?;
        let mut was_use = false;
        loop {
            let next = match reports.try_io(Interest::READABLE, Channel::receive) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    // Nothing waits for these, and to wake us for each would cost the broker more than the call.
                    if was_use && self.places.available_permits() == MAX_CONNECTIONS {
                        std::thread::sleep(NAP);
                    }
                    reports.async_io(Interest::READABLE, Channel::receive).await
                }
                next => next,
            };
            let Some((report, mut fds)) = next? else { break };
            was_use = matches!(report.notice, Notice::Used { .. });
            self.hear(report, fds.pop());
            tokio::task::coop::consume_budget().await;
        }
        self.ended.send_replace(true);
        _ = tokio::time::timeout(DRAIN, self.ended.closed()).await;
        Ok(())
    }

    /// `waiting` holds the call until it is dropped.
    fn hear(self: &Arc<Self>, Report { actor, notice }: Report, waiting: Option<OwnedFd>) {
        match notice {
            Notice::Decided { action, target, judgement } => {
                let detail = Detail { parent: actor.parent, ..Detail::default() };
                self.record(&actor, action.into(), &target, judgement, detail, waiting)
            }
            Notice::Used { change, path, from, judgement } => {
                if let Some((review, change)) = self.review.as_ref().zip(change) {
                    let moved = from.as_ref().filter(|_| change.takes_two_names());
                    moved
                        .into_iter()
                        .chain([&path])
                        .for_each(|it| lock(review).changed(it.as_ref()));
                }
                let from = from.map(|from| text(&self.redact_name(from.as_encoded_bytes())));
                let detail = Detail { change, from, ..Detail::default() };
                let action = if change.is_some() { Action::Write } else { Action::Read };
                self.record(&actor, action.into(), path.as_encoded_bytes(), judgement, detail, None)
            }
            Notice::Question { action, change, target, judgement } => {
                let observer = self.clone();
                let ask = |broker| {
                    tokio::spawn(observer.ask_for_broker(
                        actor,
                        (action.into(), change, target),
                        judgement,
                        broker,
                    ))
                };
                _ = waiting.map(ask)
            }
            Notice::Trigger { blocks, action, target } => {
                self.trigger(&actor, blocks, action.into(), &target);
                _ = waiting.map(|broker| Channel::<i32, ()>::from(broker).send(&0, &[]))
            }
            Notice::Missing { action, path } => {
                self.missing(&actor, action, Path::new(&path), waiting)
            }
            Notice::Loopback(address, executables) => {
                let (policy, destination) = (self.policy(), Destination::from(address));
                if !policy.net.published.contains(&address.port())
                    && self.listeners.only_on_host(address.port())
                {
                    let judgement = policy.net.judge(&destination, &policy.client(&executables));
                    let (target, judgement) = (destination.to_string(), judgement.walled());
                    let (action, target) = (Action::Connect.into(), target.as_bytes());
                    self.submit(
                        self.event(&actor, action, target, judgement, Detail::default()),
                        waiting,
                    );
                }
            }
            Notice::Connect(address, executables) => {
                let (observer, ended) = (self.clone(), self.ended.subscribe());
                _ = waiting.map(|broker| {
                    tokio::spawn(observer.connect(actor, address, executables, broker, ended))
                })
            }
        }
    }
}
