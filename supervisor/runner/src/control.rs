//! Orders from `ps`, `pause`, `resume`, `kill`, `reload`, `approve` and `reject`.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, RwLockReadGuard};
use std::time::Duration;

use agent_run_daemon::protocol::{Condition, Message, Obeyed, Order, Request};
use agent_run_daemon::{Wire, process};
use agent_run_policy::{Judgement, lock};
use agent_run_recorder::Action;
use agent_run_sandbox::Command;
use anyhow::{Result, anyhow, ensure};
use nix::unistd::{Uid, User};

use crate::observer::Observer;
use crate::supervise::{Alarm, Ending};

const WEAK_PAUSE: &str = "the run has no cgroup, so its processes were only stopped. One that has set a \
    timer can go on computing, and use the files and connections that it has open; it can change, start \
    or connect to nothing new. With the daemon, or in a systemd user session, a pause is complete";

pub fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

impl Observer {
    /// For a run that no daemon keeps. The threads last as long as the process.
    pub fn take_orders(self: &Arc<Self>, listener: UnixListener) -> Result<()> {
        let observer = self.clone();
        std::thread::Builder::new().spawn(move || {
            for visitor in listener.incoming() {
                let observer = observer.clone();
                let served = visitor
                    .and_then(|it| std::thread::Builder::new().spawn(move || observer.serve(it)));
                // Out of descriptors, most likely.
                _ = served.inspect_err(|_| std::thread::sleep(Duration::from_millis(100)));
            }
        })?;
        Ok(())
    }

    fn serve(self: &Arc<Self>, visitor: UnixStream) -> std::io::Result<()> {
        let mut wire = Wire::new(visitor)?;
        let uid = wire.peer()?.uid;
        while let Some((request, _)) = wire.request(&Mutex::default())? {
            let _parting = match &request {
                Ok(Request::Control { order, .. }) => self.delay_exit(order),
                _ => None,
            };
            let obey = || {
                ensure!(uid == 0 || uid == Uid::current().as_raw(), "the run is another user's");
                match request.map_err(|why| anyhow!(why))? {
                    Request::Control { run, order } if run == self.backing.id => {
                        self.obey(&order, uid)
                    }
                    _ => Err(anyhow!("a supervisor takes only orders for its own run")),
                }
            };
            let outcome = obey().and_then(|obeyed| Ok(wire.tell(&Message::Obeyed(obeyed))?));
            wire.conclude(outcome)?;
            self.end_if_killed();
        }
        Ok(())
    }

    /// To be held until `order` has been answered, if the run may end by it.
    pub fn delay_exit(&self, order: &Order) -> Option<RwLockReadGuard<'_, ()>> {
        matches!(order, Order::Kill | Order::Answer { .. }).then(|| self.parting.read().ok())?
    }

    /// Once a kill has been answered. The answer would otherwise race our own exit.
    pub fn end_if_killed(&self) {
        if lock(&self.ending).is_some() {
            _ = self.alarm.send(&Alarm::End, &[]);
        }
    }

    pub fn obey(self: &Arc<Self>, order: &Order, uid: u32) -> Result<Obeyed> {
        let by = || user_name(uid);
        let (mut obeyed, asked) = (Obeyed::default(), Judgement::unruled("by order"));
        match order {
            Order::Status => obeyed.usage = process::usage(self.init),
            Order::Pause | Order::Resume => {
                let _turn = lock(&self.obeying);
                self.set_paused(*order == Order::Pause, asked, Some(&by()))?;
                let is_weak = *order == Order::Pause && self.backing.cage.cgroup.is_none();
                obeyed.note = is_weak.then(|| WEAK_PAUSE.into());
            }
            Order::Kill => {
                lock(&self.ending).get_or_insert(Ending::Killed { by: by() });
                _ = self.remote.send(&Command::Kill, &[]);
            }
            Order::Reload => self.reload(&by()).map_err(|error| match error.downcast() {
                Ok(error @ agent_run_policy::Error { help: Some(_), .. }) => {
                    anyhow!("{error}; {}", error.help.as_deref().unwrap_or_default())
                }
                Ok(error) => error.into(),
                Err(error) => error,
            })?,
            Order::Answer { question, answer } => {
                obeyed.note = self.answer(question, *answer, &by())?
            }
        }
        obeyed.consumption = self.gateway().consumption();
        obeyed.questions = self.approvals.questions();
        obeyed.condition = if *lock(&self.paused) { Condition::Paused } else { Condition::Running };
        Ok(obeyed)
    }

    pub fn set_paused(&self, pause: bool, why: Judgement, by: Option<&str>) -> Result<()> {
        let mut paused = lock(&self.paused);
        if *paused == pause {
            return Ok(());
        }
        // The broker is held too, so that a reload during the pause comes before its next call.
        let cgroup = self.backing.cage.cgroup.as_ref();
        let command = Command::Pause { paused: pause, signal: cgroup.is_none() };
        self.remote.command(&command, None, self.backing.cage.is_frozen())?;
        cgroup.into_iter().try_for_each(|cgroup| cgroup.freeze(pause))?;
        *paused = pause;
        drop(paused);
        self.note(if pause { Action::Pause } else { Action::Resume }, "", why, by);
        // Whoever is to resume the run will look at the record first.
        self.pen.flush();
        Ok(())
    }
}
