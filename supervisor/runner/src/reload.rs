//! Putting a changed policy in force.

use std::sync::Arc;
use std::time::Duration;

use agent_run_policy::limits::Bounded;
use agent_run_policy::{Judgement, Policy, lock};
use agent_run_recorder::Action;
use agent_run_sandbox::Command;
use anyhow::Result;

use crate::events::redact_policy;
use crate::observer::Observer;
use crate::supervise::Alarm;

impl Observer {
    /// All that can be refused is tried before anything changes.
    pub fn reload(&self, by: &str) -> Result<()> {
        let _turn = lock(&self.obeying);
        let (rules, layers) = (lock(&self.rules).clone(), self.recipe.trusted_layers()?);
        let (old, generation) = (&rules.gateway.policy, rules.generation + 1);
        let policy = Arc::new(self.recipe.as_user(|| old.successor(&layers))?);
        self.remote.check(&policy)?;
        self.backing.cage.check(&policy.limits)?;
        let (gateway, encoded) =
            (rules.gateway.successor(policy.clone())?, self.remote.encode(&policy)?);

        lock(&self.rules).policies[generation as usize & 1] = policy.clone();
        self.backing.reload(&policy, generation)?;
        let text = redact_policy(layers.texts(), &gateway.secrets);
        let switched = self.remote.reload(encoded, self.backing.cage.is_frozen()).and_then(|()| {
            let mut rules = lock(&self.rules);
            rules.gateway = gateway.take_over();
            rules.generation = generation;
            drop(rules);
            self.approvals.forget();
            self.set_deadline(&policy);
            self.backing.cage.limit(&old.limits, &policy.limits)
        });
        // Half of one policy and half of another is nobody's wish.
        switched.inspect_err(|_| _ = self.alarm.send(&Alarm::Failure, &[]))?;
        let digest = text.digest().to_string();
        self.pen.keep(text);
        self.note(Action::Reload, &digest, Judgement::unruled("by order"), Some(by));
        self.pen.flush();
        Ok(())
    }

    pub fn set_deadline(&self, policy: &Policy) {
        let allowed = policy.limits.amount(Bounded::Time).map(Duration::from_secs);
        let left = allowed.map(|it| it.saturating_sub(self.started.elapsed()));
        _ = self.remote.send(&Command::Deadline(left), &[]);
    }
}
