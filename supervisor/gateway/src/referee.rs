//! What every call of a model or a tool goes through: the rules, a person if they ask for one, and
//! the limits.

use std::sync::Arc;

use agent_run_policy::quota::Resource;
use agent_run_policy::{Judgement, Policy, lock};
use agent_run_recorder::{Action, Detail, Via};
use serde_json::Value;

use crate::meter::Exceeded;
use crate::{Gateway, Witness};

/// The most of a call that a person is shown, or the record is handed.
const MAX_SHOWN: usize = 64 << 10;

/// Judges for one process, by whichever policy is in force at the time.
#[derive(Clone)]
pub struct Referee {
    gateway: Arc<Gateway>,
    pub(crate) witness: Arc<dyn Witness>,
}

impl Referee {
    pub fn new(gateway: Arc<Gateway>, witness: Arc<dyn Witness>) -> Referee {
        Referee { gateway, witness }
    }

    pub(crate) fn gateway(&self) -> Arc<Gateway> {
        self.gateway.latest()
    }

    /// Records a denial, and hands it back.
    pub(crate) fn deny(&self, action: Action, target: &str, judgement: Judgement) -> Judgement {
        self.witness.saw(action, shown(target), judgement.clone(), Detail::default());
        judgement
    }

    /// A judgement that lets `target` through, and is not yet recorded. Or else one that is.
    pub(crate) async fn rule(
        &self,
        action: Action,
        target: &str,
        judge: impl Fn(&Policy) -> Judgement,
    ) -> Result<Judgement, Judgement> {
        let mut policy = self.gateway().policy.clone();
        let mut judgement = judge(&policy);
        if judgement.needs_answer(policy.audits()) {
            if target.len() > MAX_SHOWN {
                judgement.reason.insert_str(0, "too long to show to a person: ");
                return Err(self.deny(action, target, judgement.walled()));
            }
            if !self.witness.ask(action, target, judgement.clone()).await {
                judgement.reason.insert_str(0, "not approved: ");
                return Err(judgement);
            }
            // A reload may have come during the wait.
            policy = self.gateway().policy.clone();
            judgement = judge(&policy);
            judgement = if judgement.asks { judgement.approved() } else { judgement };
        }
        match judgement.blocks(policy.audits()) {
            true => Err(self.deny(action, target, judgement)),
            false => Ok(judgement),
        }
    }

    /// Whether the cap has been raised, so that it is worth trying again.
    pub(crate) async fn raise(&self, exceeded: &Exceeded) -> bool {
        let Some(raise) = &exceeded.raise else { return false };
        let _turn = self.gateway.run.raising.lock().await;
        if raise.is_overtaken() {
            return true;
        }
        let question = Judgement { asks: true, ..exceeded.judgement.clone() };
        let approved = self.witness.ask(Action::Limit, &raise.to_string(), question).await;
        approved.then(|| raise.apply()).is_some()
    }

    /// Once this has succeeded, the call's bytes may go on.
    pub(crate) async fn call_tool(
        &self,
        tool: &str,
        arguments: &Value,
        via: Via,
    ) -> Result<(), Exceeded> {
        // So that a name cannot pass for a name with arguments.
        let is_plain =
            !tool.is_empty() && !tool.contains(|it: char| it.is_whitespace() || it == '"');
        let target =
            if is_plain { format!("{tool} {arguments}") } else { format!("{tool:?} {arguments}") };
        let judgement =
            self.rule(Action::Tool, &target, |it| it.tools.judge(tool, arguments)).await?;
        // How often a provider uses a tool that it is offered is not known beforehand.
        let calls = u64::from(via != Via::Provider);
        while let Err(exceeded) = self.gateway().meters.hold(Resource::ToolCalls, tool, calls) {
            if !self.raise(&exceeded).await {
                self.deny(Action::Tool, &target, exceeded.judgement.clone());
                return Err(exceeded);
            }
        }
        let detail = Detail { via: Some(via), ..Detail::default() };
        lock(&self.gateway.run.consumption).add(&detail, 1);
        self.witness.saw(Action::Tool, shown(&target), judgement, detail);
        match self.gateway().policy.tools.triggered_by(tool, arguments) {
            0 => {}
            blocks => self.witness.trigger(blocks, Action::Tool, shown(&target)),
        }
        Ok(())
    }
}

fn shown(target: &str) -> &str {
    &target[..target.floor_char_boundary(MAX_SHOWN)]
}

/// What the agent, or its model, is told of a refusal.
pub fn excuse(what: &str, Exceeded { judgement, retry_after, .. }: &Exceeded) -> String {
    let Judgement { rule, reason, fix, .. } = judgement;
    let fix =
        fix.iter().map(|fix| format!(". The user can allow it with: {}", fix.replace('\n', "; ")));
    let wait = retry_after.iter().map(|wait| format!(". Try again in {} s", wait.as_secs()));
    let advice: String = fix.chain(wait).collect();
    format!("agent-run: the policy denies {what}: {rule}: {reason}{advice}")
}
