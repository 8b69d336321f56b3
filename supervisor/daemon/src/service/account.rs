//! Who a client is, and how much of the daemon each user has taken.

use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agent_run_policy::lock;
use anyhow::{Result, ensure};
use nix::unistd::{Group, Uid, User, getgrouplist};

use super::Daemon;
use crate::archive::{Rank, Visitor};

const DAY: Duration = Duration::from_secs(86_400);

/// A run has two connections, and for a moment a third. The rest are for commands.
const CONNECTIONS_PER_RUN: usize = 3;
const MORE_CONNECTIONS: usize = 16;

#[derive(Default)]
pub struct Account {
    connections: AtomicUsize,
    /// Held while a long request is read.
    pub long_request: Mutex<()>,
    /// Held while waiting to read the whole record, so that one user has one place in that queue.
    pub reading_all: Mutex<()>,
    /// When the day began, and how many bytes have been recorded since.
    recorded: Mutex<Option<(Instant, u64)>>,
}

/// One of a user's connections.
pub struct Seat(pub Arc<Account>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, SeqCst);
    }
}

impl Daemon {
    pub(super) fn seat(&self, uid: u32) -> Result<Seat> {
        let seat = Seat(lock(&self.accounts).entry(uid).or_default().clone());
        let most = self.settings.runs_per_user * CONNECTIONS_PER_RUN + MORE_CONNECTIONS;
        ensure!(
            seat.0.connections.fetch_add(1, SeqCst) < most,
            "this user has too many connections to the daemon"
        );
        Ok(seat)
    }

    /// By the user database as it is now, so that to leave a group takes effect at once.
    pub(super) fn visitor(&self, uid: u32) -> Visitor {
        let groups = || {
            let user = User::from_uid(Uid::from_raw(uid)).ok()??;
            getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()
        };
        let groups = groups().unwrap_or_default();
        let is_in =
            |name| Group::from_name(name).ok().flatten().is_some_and(|it| groups.contains(&it.gid));
        let rank = match () {
            () if uid == 0 || is_in(&self.settings.admin_group) => Rank::Admin,
            () if is_in(&self.settings.audit_group) => Rank::Auditor,
            () => Rank::User,
        };
        Visitor { uid, rank }
    }
}

impl Account {
    /// Counts bytes that are about to be recorded.
    pub fn spend(&self, bytes: usize, daily: u64) -> Result<()> {
        let mut recorded = lock(&self.recorded);
        recorded.take_if(|(since, _)| since.elapsed() > DAY);
        let (_, used) = recorded.get_or_insert((Instant::now(), 0));
        ensure!(
            *used + bytes as u64 <= daily,
            "this user has used up today's share of the host's record"
        );
        *used += bytes as u64;
        Ok(())
    }
}
