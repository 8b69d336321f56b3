//! The thread that turns what the deciders report into events, and hosts the gateway.

use std::ffi::OsStr;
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
use agent_run_sandbox::{Actor, Channel, Notice, Report, internet_address};
use anyhow::Result;
use jiff::Timestamp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::listeners::Listeners;
use crate::readiness;
use crate::scribe::Pen;
use crate::supervise::{Alarm, RaiseAlarm};

/// How long connections get, once the run has ended, to deliver what it sent.
const DRAIN: Duration = Duration::from_secs(5);

pub struct Observer {
    pub policy: Arc<Policy>,
    pub gateway: Arc<Gateway>,
    /// Each connection holds a receiver, and hears when the run has ended.
    pub ended: watch::Sender<bool>,
    listeners: Listeners,
    pen: Pen,
    alarm: Arc<RaiseAlarm>,
}

impl Observer {
    pub fn new(
        policy: Arc<Policy>,
        pen: Pen,
        alarm: Arc<RaiseAlarm>,
        listeners: Listeners,
    ) -> Observer {
        let gateway = Arc::new(Gateway::new(policy.clone()));
        Observer { policy, gateway, ended: watch::Sender::new(false), listeners, pen, alarm }
    }

    /// The thread ends after the run does, with the number of events that were lost.
    pub fn start(
        self,
        reports: Channel<(), Report>,
        dns: [OwnedFd; 2],
        kernel: Option<Events>,
    ) -> Result<JoinHandle<Result<u64>>> {
        Ok(std::thread::Builder::new().spawn(move || {
            let observer = Arc::new(self);
            let run = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let lost = runtime.block_on(observer.observe(reports, dns, kernel));
                // A name lookup cannot be cancelled, and nothing needs its answer now.
                runtime.shutdown_background();
                lost
            };
            run().inspect_err(|_| _ = observer.alarm.send(&Alarm::Failure, &[]))
        })?)
    }

    async fn observe(
        self: &Arc<Self>,
        reports: Channel<(), Report>,
        [udp, tcp]: [OwnedFd; 2],
        kernel: Option<Events>,
    ) -> Result<u64> {
        for fd in [udp.as_fd(), tcp.as_fd()] {
            rustix::io::ioctl_fionbio(fd, true)?;
        }
        tokio::spawn(
            self.gateway.clone().serve_dns_datagrams(std::net::UdpSocket::from(udp).try_into()?),
        );
        tokio::spawn(
            self.gateway.clone().serve_dns_streams(std::net::TcpListener::from(tcp).try_into()?),
        );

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
                Notice::Loopback(address) if self.listeners.only_on_host(address.port()) => {
                    let destination = Destination::from(address);
                    let judgement = Judgement { firm: true, ..self.policy.net.judge(&destination) };
                    self.record(
                        &actor,
                        Action::Connect,
                        destination.to_string().as_bytes(),
                        judgement,
                        waiting,
                    );
                }
                Notice::Loopback(_) => {}
                Notice::Connect(address) => {
                    _ = waiting.map(|broker| {
                        tokio::spawn(self.clone().connect(
                            actor,
                            address,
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

    /// `waiting` holds the call until it is dropped. With a denial, it makes that a violation.
    pub fn record(
        &self,
        actor: &Actor,
        action: Action,
        target: &[u8],
        judgement: Judgement,
        waiting: Option<OwnedFd>,
    ) {
        let blocked = judgement.blocks(self.policy.audits());
        let Judgement { allowed, rule, reason, fix, .. } = judgement;
        let violation =
            waiting.filter(|_| blocked && self.policy.on_violation != OnViolation::Deny);
        let violation = violation
            .map(|call| (call, format!("{action} {} ({})", printable(target), printable(&rule))));
        self.pen.write(Event {
            time: Timestamp::now(),
            pid: actor.pid,
            program: text(&actor.program),
            action,
            target: text(target),
            verdict: Verdict::of(allowed),
            enforced: allowed || blocked,
            rule,
            reason,
            fix,
        });
        if let Some((call, what)) = violation {
            // Whoever is asked to resume the run will look at the record first.
            self.pen.flush();
            _ = self.alarm.send(&Alarm::Violation(what), &[call.as_fd()]);
        }
    }
}
