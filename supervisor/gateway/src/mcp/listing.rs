//! Leaving out of a listing the tools that are denied, and those that have changed unapproved.

use agent_run_policy::{Judgement, json, lock};
use agent_run_recorder::{Action, Detail};
use futures_util::future::join_all;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::pins::Pin;
use super::{McpServer, may_be_json, may_spell};

impl McpServer {
    /// Whether a server's message needs [`McpServer::vet`]. A listing is known by its shape, since
    /// clients are lax about which request an id answers.
    pub fn may_list(bytes: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Message {
            result: Option<Listing>,
        }
        #[derive(Deserialize)]
        struct Listing {
            tools: Option<IgnoredAny>,
        }
        let lists = |it: Message| it.result.is_some_and(|it| it.tools.is_some());
        let is_object = bytes.trim_ascii_start().starts_with(b"{");
        may_be_json(bytes) == Some(true)
            && may_spell(bytes, "tools")
            && (!is_object || serde_json::from_slice(bytes).map_or(true, lists))
    }

    /// What is to go on in place of a server's message, if anything.
    pub async fn vet(&self, bytes: &[u8]) -> Option<Value> {
        let mut parsed = match json::parse(bytes) {
            Ok(parsed) => parsed,
            Err(error) => return Some(self.unreadable(bytes, &error.to_string())),
        };
        let messages = match &mut parsed {
            Value::Array(batch) => &mut batch[..],
            only => std::slice::from_mut(only),
        };
        let mut is_changed = false;
        for tools in
            messages.iter_mut().filter_map(|it| it.pointer_mut("/result/tools")?.as_array_mut())
        {
            let shown = join_all(tools.iter().map(|tool| self.may_show(tool))).await;
            is_changed |= shown.contains(&false);
            let mut shown = shown.into_iter();
            tools.retain(|_| shown.next() == Some(true));
        }
        is_changed.then_some(parsed)
    }

    pub(super) fn is_withheld(&self, tool: &str) -> bool {
        let gateway = self.referee.gateway();
        lock(&gateway.run.withheld).iter().any(|(place, it)| *place == self.place && it == tool)
    }

    /// A description is an instruction to the model, so a changed one waits for a person.
    async fn may_show(&self, tool: &Value) -> bool {
        let gateway = self.referee.gateway();
        let (policy, Some(name)) = (&gateway.policy, tool["name"].as_str()) else { return false };
        let judgement = policy.tools.judge_name(name);
        if judgement.blocks(policy.audits()) && !judgement.asks {
            return false;
        }
        let pin = Pin::new(&policy.context.state_dir, &self.identity, name, tool);
        let key = (self.place.clone(), name.to_owned());
        let pinned = match pin.holds() {
            Ok(false) => {
                lock(&gateway.run.withheld).insert(key.clone());
                let target = format!("{name}, now described as {}", pin.description);
                let changed =
                    Judgement::wall("its description has changed since it was first listed");
                let question = |_: &_| Judgement { firm: false, asks: true, ..changed.clone() };
                match self.referee.rule(Action::Tool, &target, question).await {
                    Ok(approved) if approved.allowed => pin.store(),
                    Ok(audited) => {
                        self.referee.witness.saw(Action::Tool, name, audited, Detail::default());
                        Ok(())
                    }
                    Err(_) => return false,
                }
            }
            held => held.map(drop),
        };
        match pinned {
            Ok(()) => _ = lock(&gateway.run.withheld).remove(&key),
            Err(ref error) => {
                let why = format!("its description cannot be remembered: {error}");
                self.referee.deny(Action::Tool, name, Judgement::wall(&why));
            }
        }
        pinned.is_ok()
    }
}
