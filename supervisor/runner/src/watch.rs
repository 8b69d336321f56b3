//! The thread that hears the eBPF programs, and the daemon's orders where there is a daemon.

use std::io::{PipeWriter, pipe};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agent_run_daemon::Wire;
use agent_run_daemon::kernel::Reports;
use agent_run_daemon::protocol::{Bytes, Message, Request};
use agent_run_policy::{Judgement, lock};
use agent_run_recorder::{Action, Event};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};

use crate::decider::Kind;
use crate::link::PATIENCE;
use crate::observer::Observer;

pub struct Watch {
    stop: Stop,
    /// How many denials were not heard of, if that is known.
    missed: Receiver<Option<u64>>,
}

enum Stop {
    Own(PipeWriter),
    Daemons(Arc<Line>),
}

#[derive(Default)]
struct Line {
    wire: Mutex<Option<Wire>>,
    draining: AtomicBool,
}

impl Line {
    /// What is lost with a connection is sent again on the next, or given up on by the daemon.
    fn send(&self, request: &Request) {
        _ = lock(&self.wire).as_mut().map(|wire| wire.send(request));
    }
}

impl Observer {
    pub fn watch_kernel(self: &Arc<Self>, mut reports: Reports) -> Result<Watch> {
        let ((stopped, stop), (tell, missed), observer) = (pipe()?, sync_channel(1), self.clone());
        std::thread::Builder::new().spawn(move || {
            let (mut heard, mut is_last) = (0, false);
            while !is_last {
                let mut ready =
                    [PollFd::new(&reports, PollFlags::IN), PollFd::new(&stopped, PollFlags::IN)];
                _ = poll(&mut ready, None);
                is_last = !ready[1].revents().is_empty();
                while let Some((denial, target)) = reports.pop() {
                    observer.kernel_denied(&denial, &target);
                    heard += 1;
                }
            }
            _ = tell.send(observer.backing.reports().map(|all| all.saturating_sub(heard)));
        })?;
        Ok(Watch { stop: Stop::Own(stop), missed })
    }

    /// The thread lasts as long as the process.
    pub fn watch_daemon(self: &Arc<Self>) -> Result<Watch> {
        let (line, (tell, missed)) = (Arc::<Line>::default(), sync_channel(1));
        let (observer, stop) = (self.clone(), Stop::Daemons(line.clone()));
        std::thread::Builder::new().spawn(move || {
            let mut heard = 0;
            while observer.attend(&line, &mut heard, &tell).is_err() {
                std::thread::sleep(Duration::from_millis(100));
            }
        })?;
        Ok(Watch { stop, missed })
    }

    fn attend(
        self: &Arc<Self>,
        line: &Arc<Line>,
        heard: &mut u64,
        tell: &SyncSender<Option<u64>>,
    ) -> Result<()> {
        let mut wire = Wire::to_daemon()?.context("the daemon is not listening")?;
        wire.ask(&Request::Attach { run: self.backing.id.clone() })?;
        *lock(&line.wire) = Some(wire.try_clone()?);
        if line.draining.load(SeqCst) {
            line.send(&Request::Drain);
        }
        loop {
            match wire.hear()? {
                Message::Denial(denial, Bytes(target)) => {
                    self.kernel_denied(&denial, &target);
                    *heard += 1;
                }
                Message::Order { id, by, order } => {
                    let (observer, line) = (self.clone(), line.clone());
                    std::thread::Builder::new().spawn(move || {
                        let _parting = observer.delay_exit(&order);
                        let outcome =
                            observer.obey(&order, by).map_err(|error| format!("{error:#}"));
                        line.send(&Request::Obeyed { id, outcome });
                        observer.end_if_killed();
                    })?;
                }
                Message::Drained(all) => {
                    return Ok(_ = tell.send(all.map(|all| all.saturating_sub(*heard))));
                }
                _ => {}
            }
        }
    }

    /// Once no process of the run is left: hears the last denials, and counts those that never came.
    pub fn finish_watch(&self, Watch { stop, missed }: Watch) {
        match stop {
            _ if self.backing.kind == Kind::Broker => return,
            Stop::Own(pipe) => drop(pipe),
            Stop::Daemons(line) => {
                line.draining.store(true, SeqCst);
                line.send(&Request::Drain);
            }
        }
        let (count, why) = match missed.recv_timeout(PATIENCE).ok().flatten() {
            Some(0) => return,
            Some(count) => (
                count,
                "denials came faster than they could be reported, or while the daemon was down",
            ),
            None => (
                1,
                "the daemon was replaced or has gone, so it is not known how many denials went unreported",
            ),
        };
        let count = count.try_into().unwrap_or(u32::MAX);
        self.pen.write(Event {
            count,
            ..Event::new(Action::Gap, String::new(), Judgement::unruled(why))
        });
    }
}
