//! Counting what a run uses against its quotas.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use agent_run_policy::quota::{Quota, Resource};
use agent_run_policy::{Judgement, Policy};
use sha2::{Digest, Sha256};

use crate::lock;

/// A window slides in this many steps. One more is kept, so that none is forgotten early.
const STEPS: u64 = 60;

pub struct Exceeded {
    pub judgement: Judgement,
    /// When a rate will allow more.
    pub retry_after: Option<Duration>,
}

pub struct Meters(Vec<Meter>);

struct Meter {
    resource: Resource,
    window: Option<Duration>,
    /// The user's and the host's may count the same thing.
    quotas: Vec<Quota>,
    total: Arc<Mutex<u64>>,
    /// A rate is counted in a file, which the workspace's runs share and which outlives them.
    ledger: Option<File>,
}

impl Meters {
    /// What was counted `before` a reload still counts.
    pub fn open(policy: &Policy, before: Option<&Meters>) -> io::Result<Meters> {
        let mut meters: Vec<Meter> = Vec::new();
        for quota @ Quota { resource, window, .. } in &policy.quotas {
            if let Some(meter) =
                meters.iter_mut().find(|it| (it.resource, it.window) == (*resource, *window))
            {
                meter.quotas.push(quota.clone());
                continue;
            }
            let ledger = window.map(|window| {
                let directory = policy.context.state_dir.join("rates");
                let workspace =
                    Sha256::digest(policy.context.workspace.as_os_str().as_encoded_bytes());
                fs::create_dir_all(&directory)?;
                let path = directory.join(format!(
                    "{workspace:.32x}-{}-{}",
                    resource.key(),
                    window.as_secs()
                ));
                File::options().read(true).write(true).create(true).truncate(false).open(path)
            });
            let earlier = before.and_then(|it| it.of(*resource).find(|it| it.window == *window));
            meters.push(Meter {
                resource: *resource,
                window: *window,
                quotas: vec![quota.clone()],
                total: earlier.map(|it| it.total.clone()).unwrap_or_default(),
                ledger: ledger.transpose()?,
            });
        }
        Ok(Meters(meters))
    }

    pub fn count(&self, resource: Resource) -> bool {
        self.of(resource).next().is_some()
    }

    fn of(&self, resource: Resource) -> impl Iterator<Item = &Meter> {
        self.0.iter().filter(move |meter| meter.resource == resource)
    }

    /// Uses `amount`, unless that would pass a quota.
    pub fn take(&self, resource: Resource, amount: u64) -> Result<(), Exceeded> {
        // What one refuses must not be charged to another.
        if self.of(resource).count() > 1 {
            self.admit(resource, amount)?;
        }
        self.check(resource, amount, true)
    }

    /// Whether there is room for `amount` now.
    pub fn admit(&self, resource: Resource, amount: u64) -> Result<(), Exceeded> {
        self.check(resource, amount, false)
    }

    fn check(&self, resource: Resource, amount: u64, take: bool) -> Result<(), Exceeded> {
        self.of(resource).filter(|_| amount > 0).try_for_each(|meter| {
            let mut total = lock(&meter.total);
            let Some((ledger, window)) = meter.ledger.as_ref().zip(meter.window) else {
                meter.room(total.saturating_add(amount), None)?;
                *total += if take { amount } else { 0 };
                return Ok(());
            };
            let counted = ledger.lock().and_then(|()| meter.slide(ledger, window, amount, take));
            _ = ledger.unlock();
            counted.unwrap_or_else(|error| {
                Err(Exceeded {
                    judgement: Judgement::wall(&format!("its rate cannot be counted: {error}")),
                    retry_after: None,
                })
            })
        })
    }
}

impl Meter {
    fn room(&self, used: u64, retry_after: Option<Duration>) -> Result<(), Exceeded> {
        let passed = self.quotas.iter().find(|quota| used > quota.amount);
        passed.map_or(Ok(()), |quota| Err(Exceeded { judgement: quota.exceeded(), retry_after }))
    }

    /// The ledger is a ring of steps, each its number since 1970 and its use.
    fn slide(
        &self,
        ledger: &File,
        window: Duration,
        amount: u64,
        take: bool,
    ) -> io::Result<Result<(), Exceeded>> {
        let step = window.as_secs() / STEPS;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / step;
        let mut ring = [[[0; 8]; 2]; STEPS as usize + 1];
        ledger.read_at(ring.as_flattened_mut().as_flattened_mut(), 0)?;
        let live = || {
            ring.iter()
                .map(|it| it.map(u64::from_le_bytes))
                .filter(|[number, used]| number + STEPS >= now && *used > 0)
        };
        let oldest = live().map(|[number, _]| number).min().unwrap_or(now);
        let wait = Duration::from_secs((oldest + STEPS + 1 - now) * step);
        let room =
            self.room(live().map(|[_, used]| used).fold(amount, u64::saturating_add), Some(wait));
        if take && room.is_ok() {
            let used = live().find(|[number, _]| *number == now).map_or(0, |[_, used]| used);
            ledger.write_all_at(
                [now, used + amount].map(u64::to_le_bytes).as_flattened(),
                now % (STEPS + 1) * 16,
            )?;
        }
        Ok(room)
    }
}
