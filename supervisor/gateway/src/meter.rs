//! Counting what a run uses against its quotas.

use std::fmt;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agent_run_policy::quota::{Quota, Resource};
use agent_run_policy::{Judgement, Policy};
use agent_run_recorder::Consumption;
use sha2::{Digest, Sha256};

use crate::ledger::{Ledger, Ring};
use crate::lock;

pub struct Exceeded {
    pub judgement: Judgement,
    /// When a rate will allow more.
    pub retry_after: Option<Duration>,
    /// What a person could do about it.
    pub raise: Option<Box<Raise>>,
}

pub struct Meters(Vec<Arc<Meter>>);

struct Meter {
    /// What is counted, and among which runs.
    account: String,
    /// The user's and the host's may count the same thing. There is at least one.
    quotas: Vec<Quota>,
    /// The cap that a person has approved.
    raised: AtomicU64,
    ledger: Arc<Mutex<Ledger>>,
}

/// An amount that has been taken, and can still be corrected.
#[derive(Default)]
pub struct Held {
    amount: u64,
    /// Each with the step in which it was charged.
    meters: Vec<(Arc<Meter>, u64)>,
}

pub struct Raise {
    meter: Arc<Meter>,
    from: u64,
    to: u64,
}

impl Meters {
    /// What was counted `before` a reload still counts, and a new total begins at what the run has `used`.
    pub fn open(policy: &Policy, before: Option<&Meters>, used: Consumption) -> io::Result<Meters> {
        let mut meters: Vec<Meter> = Vec::new();
        for quota in &policy.quotas {
            let account = account(policy, quota);
            if let Some(meter) = meters.iter_mut().find(|it| it.account == account) {
                meter.quotas.push(quota.clone());
                continue;
            }
            let ledger = match before.and_then(|it| it.0.iter().find(|it| it.account == account)) {
                Some(earlier) => earlier.ledger.clone(),
                None if quota.window.is_some() || quota.pool.is_some() => {
                    let directory = policy.context.state_dir.join("rates");
                    Mutex::new(Ledger::shared(&directory, &account)?).into()
                }
                None => Mutex::new(Ledger::Own(match quota.resource {
                    Resource::Tokens => used.tokens,
                    Resource::Spend => used.spend.unwrap_or_default().0,
                    Resource::ToolCalls if quota.tools.is_none() => used.tool_calls,
                    _ => 0,
                }))
                .into(),
            };
            meters.push(Meter { account, quotas: vec![quota.clone()], raised: 0.into(), ledger });
        }
        Ok(Meters(meters.into_iter().map(Arc::new).collect()))
    }

    pub fn count(&self, resource: Resource) -> bool {
        self.0.iter().any(|meter| meter.quotas[0].resource == resource)
    }

    /// Uses `amount`, unless that would pass a quota.
    pub fn take(&self, resource: Resource, amount: u64) -> Result<(), Exceeded> {
        self.hold(resource, "", amount).map(drop)
    }

    /// Whether there is room for `amount` now.
    pub fn admit(&self, resource: Resource, amount: u64) -> Result<(), Exceeded> {
        self.hold(resource, "", amount).map(|held| held.settle(0))
    }

    /// Takes `amount` from every quota on `resource` that applies to `tool`, or from none.
    pub fn hold(&self, resource: Resource, tool: &str, amount: u64) -> Result<Held, Exceeded> {
        let applies = |meter: &&Arc<Meter>| {
            let quota = &meter.quotas[0];
            quota.resource == resource
                && quota.tools.as_ref().is_none_or(|(_, glob)| glob.matches(tool.as_bytes()))
        };
        let mut held = Held { amount, meters: Vec::new() };
        for meter in self.0.iter().filter(applies) {
            match meter.charge(amount) {
                Ok(step) => held.meters.push((meter.clone(), step)),
                Err(exceeded) => {
                    held.settle(0);
                    return Err(exceeded);
                }
            }
        }
        Ok(held)
    }
}

/// Also the name of its file, if it has one.
fn account(policy: &Policy, quota: &Quota) -> String {
    let digest = |bytes: &[u8]| hex::encode(&Sha256::digest(bytes)[..16]);
    let workspace = || digest(policy.context.workspace.as_os_str().as_encoded_bytes());
    let among = quota.pool.as_ref().map_or_else(workspace, |it| format!("pool-{it}"));
    let tools = quota.tools.iter().map(|(written, _)| format!("-{}", digest(written.as_bytes())));
    let seconds = quota.window.unwrap_or_default().as_secs();
    format!("{among}-{}{}-{seconds}", quota.resource.key(), tools.collect::<String>())
}

impl Meter {
    fn update<T>(&self, change: impl FnOnce(&mut Ring) -> T) -> io::Result<T> {
        lock(&self.ledger).update(self.quotas[0].window, change)
    }

    fn cap(&self, quota: &Quota) -> u64 {
        quota.amount.max(if quota.asks { self.raised.load(Relaxed) } else { 0 })
    }

    /// Returns the step that is charged.
    fn charge(self: &Arc<Self>, amount: u64) -> Result<u64, Exceeded> {
        let charged = self.update(|ring| {
            let wanted = ring.used().saturating_add(amount);
            let passed = self.quotas.iter().filter(|it| amount > 0 && wanted > self.cap(it));
            let Some(quota) = passed.min_by_key(|it| it.asks) else { return Ok(ring.add(amount)) };
            let from = self.cap(quota);
            let to = from.saturating_add(quota.amount).max(wanted);
            Err(Exceeded {
                judgement: quota.exceeded(amount),
                // No wait makes room for more than the whole rate.
                retry_after: ring.next_release().filter(|_| amount <= quota.amount),
                raise: quota.asks.then(|| Raise { meter: self.clone(), from, to }.into()),
            })
        });
        charged.unwrap_or_else(|error| {
            Err(Judgement::wall(&format!("its use cannot be counted: {error}")).into())
        })
    }
}

impl Held {
    /// Replaces the amount with what was `used`, which may pass a quota.
    pub fn settle(self, used: u64) {
        for (meter, step) in self.meters {
            let settled = meter.update(|ring| {
                ring.give_back(step, self.amount.saturating_sub(used));
                ring.add(used.saturating_sub(self.amount));
            });
            _ = settled.inspect_err(|error| log::warn!("cannot settle {}: {error}", meter.account));
        }
    }
}

impl Raise {
    /// Whether another question has raised the cap meanwhile.
    pub fn is_overtaken(&self) -> bool {
        self.meter.raised.load(Relaxed) > self.from
    }

    pub fn apply(&self) {
        self.meter.raised.fetch_max(self.to, Relaxed);
    }
}

/// Follows "asks to limit".
impl fmt::Display for Raise {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let quota = &self.meter.quotas[0];
        let (name, [from, to]) =
            (quota.name(), [self.from, self.to].map(|it| quota.resource.spell(it)));
        write!(f, "{} to {to}, up from {from}", name.trim_start_matches("limits."))
    }
}

/// A refusal that no wait and no person will lift.
impl From<Judgement> for Exceeded {
    fn from(judgement: Judgement) -> Exceeded {
        Exceeded { judgement, retry_after: None, raise: None }
    }
}
