//! What calls of models and tools add up to.

use std::fmt;

use agent_run_policy::Money;
use serde::{Deserialize, Serialize};

use crate::{Detail, Via};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumption {
    pub model_calls: u64,
    pub tokens: u64,
    /// Of the calls whose model has a price.
    pub spend: Option<Money>,
    pub tool_calls: u64,
}

impl Consumption {
    /// Adds an event that has happened so many `times`.
    pub fn add(&mut self, detail: &Detail, times: u64) {
        let more = |sum: u64, each: u64| sum.saturating_add(each.saturating_mul(times));
        if let Some(tokens) = detail.tokens {
            self.model_calls += times;
            self.tokens = more(self.tokens, tokens.total());
        }
        if let Some(Money(spend)) = detail.spend {
            self.spend = Some(Money(more(self.spend.unwrap_or_default().0, spend)));
        }
        if detail.via.is_some_and(|via| via != Via::Provider) {
            self.tool_calls += times;
        }
    }

    pub fn is_nothing(&self) -> bool {
        *self == Consumption::default()
    }
}

/// As in `2 model calls, 1500 tokens, 0.0045 spent, 1 tool call`.
impl fmt::Display for Consumption {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let count = |number: u64, noun: &str| {
            (number > 0).then(|| format!("{number} {noun}{}", if number == 1 { "" } else { "s" }))
        };
        let parts = [
            count(self.model_calls, "model call"),
            count(self.tokens, "token"),
            self.spend.map(|spend| format!("{spend} spent")),
            count(self.tool_calls, "tool call"),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
