//! The thread that turns what the deciders report into events, and hosts the gateway.

use std::ffi::OsStr;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use agent_run_daemon::Events;
use agent_run_gateway::Gateway;
use agent_run_matcher::Ruling;
use agent_run_matcher::event::{Denial, hook};
use agent_run_policy::files::PROBE;
use agent_run_policy::net::Destination;
use agent_run_policy::{Access, Action, Judgement, OnViolation, Policy, printable};
use agent_run_recorder::{Event, Verdict, text};
use agent_run_sandbox::{
    Actor, Channel, Command, Notice, Report, Sandbox, Status, internet_address,
};
use anyhow::Result;
use jiff::Timestamp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, watch};

use crate::listeners::Listeners;
use crate::readiness;
use crate::scribe::Pen;
use crate::supervise::{Alarm, RaiseAlarm};

/// How long connections get, once the run has ended, to deliver what it sent.
const DRAIN: Duration = Duration::from_secs(5);

/// Connections at once, in either direction.
const MAX_CONNECTIONS: usize = 4096;

pub struct Observer {
    pub policy: Arc<Policy>,
    pub gateway: Arc<Gateway>,
    /// Each connection holds a receiver, and hears when the run has ended.
    pub ended: watch::Sender<bool>,
    /// And each holds one of these.
    pub places: Semaphore,
    /// Only to send on.
    pub control: Channel<Command, Status>,
    listeners: Listeners,
    pen: Pen,
    alarm: Arc<RaiseAlarm>,
}

/// What the observer listens to.
pub struct Sources {
    pub reports: Channel<(), Report>,
    pub kernel: Option<Events>,
    pub dns: [OwnedFd; 2],
    pub datagrams: Vec<OwnedFd>,
    pub published: Vec<TcpListener>,
}

impl Observer {
    pub fn new(
        policy: Arc<Policy>,
        gateway: Arc<Gateway>,
        sandbox: &Sandbox,
        pen: Pen,
        alarm: Arc<RaiseAlarm>,
    ) -> Result<Observer> {
        let (control, listeners) = (sandbox.control.try_clone()?, Listeners::new(sandbox.pid));
        let (ended, places) = (watch::Sender::new(false), Semaphore::new(MAX_CONNECTIONS));
        Ok(Observer { policy, gateway, ended, places, control, listeners, pen, alarm })
    }

    /// The thread ends after the run does, with the number of events that were lost.
    pub fn start(self, sources: Sources) -> Result<JoinHandle<Result<u64>>> {
        Ok(std::thread::Builder::new().spawn(move || {
            let observer = Arc::new(self);
            let run = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let lost = runtime.block_on(observer.observe(sources));
                // A name lookup cannot be cancelled, and nothing needs its answer now.
                runtime.shutdown_background();
                lost
            };
            run().inspect_err(|_| _ = observer.alarm.send(&Alarm::Failure, &[]))
        })?)
    }

    async fn observe(self: &Arc<Self>, sources: Sources) -> Result<u64> {
        let Sources { reports, kernel, dns: [udp, tcp], datagrams, published } = sources;
        for fd in datagrams.iter().chain([&udp, &tcp]) {
            rustix::io::ioctl_fionbio(fd, true)?;
        }
        let gateway = || self.gateway.clone();
        tokio::spawn(gateway().serve_dns_datagrams(UdpSocket::from(udp).try_into()?));
        tokio::spawn(gateway().serve_dns_streams(TcpListener::from(tcp).try_into()?));
        for (socket, grant) in datagrams.into_iter().zip(self.policy.net.datagram_grants()) {
            // A datagram does not say who sent it.
            tokio::spawn(gateway().serve_datagrams(
                UdpSocket::from(socket).try_into()?,
                grant,
                self.witness(Actor::default()),
            ));
        }
        for listener in published {
            tokio::spawn(self.clone().publish(listener.try_into()?));
        }

        let mut kernel = kernel.map(readiness::events).transpose()?;
        tokio::select! {
            heard = self.hear_broker(reports) => heard?,
            Some(heard) = async { Some(self.hear_kernel(kernel.as_mut()?).await) } => heard?,
        }
        self.ended.send_replace(true);
        _ = tokio::time::timeout(DRAIN, self.ended.closed()).await;

        let Some(mut events) = kernel.map(AsyncFd::into_inner) else { return Ok(0) };
        while let Some((denial, target)) = events.pop() {
            self.kernel_denied(&denial, &target);
        }
        events.lost()
    }

    /// Returns when the broker is gone.
    async fn hear_broker(self: &Arc<Self>, reports: Channel<(), Report>) -> Result<()> {
        let reports = readiness::channel(reports)?;
        while let Some((Report { actor, notice }, mut fds)) =
            reports.async_io(Interest::READABLE, Channel::receive).await?
        {
            let waiting = fds.pop();
            match notice {
                Notice::Decided { action, target, judgement } => {
                    self.record(&actor, action, &target, judgement, waiting)
                }
                Notice::Missing { action, path } => {
                    self.missing(&actor, action, Path::new(&path), waiting)
                }
                Notice::Loopback(address, client)
                    if !self.policy.net.published.contains(&address.port())
                        && self.listeners.only_on_host(address.port()) =>
                {
                    let destination = Destination::from(address);
                    let judgement =
                        Judgement { firm: true, ..self.policy.net.judge(&destination, &client) };
                    self.record(
                        &actor,
                        Action::Connect,
                        destination.to_string().as_bytes(),
                        judgement,
                        waiting,
                    );
                }
                Notice::Loopback(..) => {}
                Notice::Connect(address, client) => {
                    _ = waiting.map(|broker| {
                        tokio::spawn(self.clone().connect(
                            actor,
                            address,
                            client,
                            broker,
                            self.ended.subscribe(),
                        ))
                    })
                }
            }
        }
        Ok(())
    }

    /// Returns only on failure.
    async fn hear_kernel(&self, events: &mut AsyncFd<Events>) -> Result<()> {
        loop {
            let mut ready = events.readable_mut().await?;
            match ready.get_inner_mut().pop() {
                Some((denial, target)) => self.kernel_denied(&denial, &target),
                None => ready.clear_ready(),
            }
            tokio::task::consume_budget().await;
        }
    }

    fn kernel_denied(&self, denial: &Denial, target: &[u8]) {
        let program = denial.program.split(|byte| *byte == 0).next().unwrap_or_default().into();
        let actor = Actor { pid: denial.pid, program };
        let path = Path::new(OsStr::from_bytes(target));
        let (action, access) = match denial.hook {
            hook::READ if path == Path::new(PROBE) => return,
            hook::READ => (Action::Read, Access::Read),
            hook::WRITE => (Action::Write, Access::Write),
            hook::EXEC => (Action::Exec, Access::Read),
            hook::MISSING => return self.missing(&actor, Action::Read, path, None),
            _ => {
                let target = internet_address(target)
                    .map_or("unix:".into(), |it| self.gateway.destination(it).to_string());
                let judgement = Judgement::wall("it tried to get past the broker");
                return self.record(&actor, Action::Connect, target.as_bytes(), judgement, None);
            }
        };
        let ruling = Ruling { allowed: false, firm: denial.firm != 0, entry: denial.entry };
        let program = self.policy.files.ruling(path, access, false) != ruling;
        self.record(
            &actor,
            action,
            target,
            self.policy.explain(path, access, program, ruling),
            None,
        );
    }

    fn missing(&self, actor: &Actor, action: Action, path: &Path, waiting: Option<OwnedFd>) {
        // The C library tries these for every name and user that it looks up, and does without.
        if action == Action::Connect && path.iter().any(|name| name == "nscd" || name == "systemd")
        {
            return;
        }
        let Some((path, judgement)) = self.policy.hidden(action, path) else { return };
        // Programs look for their settings all the time. Only what a rule names is a violation.
        let waiting = waiting.filter(|_| self.policy.files.is_denied_by_name(&path));
        let kind: &[u8] = if action == Action::Connect { b"unix:" } else { b"" };
        self.record(
            actor,
            action,
            &[kind, path.as_os_str().as_bytes()].concat(),
            judgement,
            waiting,
        );
    }

    fn redact(&self, action: Action, target: &[u8]) -> Vec<u8> {
        let secrets = &self.gateway.secrets;
        // In a command line, quoting may have cut a secret in pieces.
        let words = (action == Action::Exec && !self.policy.secrets.is_empty())
            .then(|| shlex::bytes::split(target))
            .flatten();
        let words = words.filter(|words| words.iter().any(|word| secrets.redact(word) != *word));
        let redacted =
            words.map(|words| words.iter().map(|word| secrets.redact(word)).collect::<Vec<_>>());
        let line =
            redacted.and_then(|words| shlex::bytes::try_join(words.iter().map(Vec::as_slice)).ok());
        line.unwrap_or_else(|| secrets.redact(target))
    }

    /// `waiting` holds the call until it is dropped. With a denial, it makes that a violation.
    pub fn record(
        &self,
        actor: &Actor,
        action: Action,
        target: &[u8],
        judgement: Judgement,
        waiting: Option<OwnedFd>,
    ) {
        let target = &self.redact(action, target);
        let blocked = judgement.blocks(self.policy.audits());
        let Judgement { allowed, rule, reason, fix, .. } = judgement;
        let violation =
            waiting.filter(|_| blocked && self.policy.on_violation != OnViolation::Deny);
        let violation = violation
            .map(|call| (call, format!("{action} {} ({})", printable(target), printable(&rule))));
        self.pen.write(Event {
            time: Timestamp::now(),
            pid: actor.pid,
            program: text(&self.gateway.secrets.redact(&actor.program)),
            action,
            target: text(target),
            verdict: Verdict::of(allowed),
            enforced: allowed || blocked,
            rule,
            reason: text(&self.gateway.secrets.redact(reason.as_bytes())),
            // A line with a secret in it would not work without.
            fix: fix.filter(|fix| self.gateway.secrets.redact(fix.as_bytes()) == fix.as_bytes()),
        });
        if let Some((call, what)) = violation {
            // Whoever is asked to resume the run will look at the record first.
            self.pen.flush();
            _ = self.alarm.send(&Alarm::Violation(what), &[call.as_fd()]);
        }
    }
}
