//! Paying for a call: the most that it may take is reserved first, and the rest given back after.

use std::mem::take;
use std::time::Duration;

use agent_run_policy::models::{Price, Tokens};
use agent_run_policy::quota::Resource;
use agent_run_policy::{Judgement, lock};
use agent_run_recorder::{Action, Detail};
use tokio::time::{Instant, timeout_at};

use super::Report;
use crate::Referee;
use crate::meter::{Exceeded, Held, Meters};

/// How long a call that finds no room waits for others to give some back.
const PATIENCE: Duration = Duration::from_secs(60);

/// How many of a call's sizes are tried before it waits. The smaller ones cut answers short.
const COMFORTABLE: usize = 2;

pub struct Quote {
    pub model: String,
    pub to: String,
    pub price: Option<Price>,
    /// What allows the call.
    pub judgement: Judgement,
}

/// It is settled and recorded when it is dropped, however the call has ended.
pub struct Bill {
    referee: Referee,
    quote: Quote,
    reserved: Tokens,
    /// Tokens, and spend.
    held: [Held; 2],
    /// Whether the provider has, as far as is known, taken the call on.
    pub is_owed: bool,
    pub report: Report,
    /// Bytes of the answer.
    pub received: u64,
}

impl Quote {
    /// Reserves the first of `sizes` that fits, and says which that is.
    pub async fn reserve(
        self,
        referee: &Referee,
        sizes: &[Tokens],
    ) -> Result<(Bill, usize), Exceeded> {
        let (run, deadline) = (referee.gateway().run.clone(), Instant::now() + PATIENCE);
        let (held, chosen) = loop {
            let mut unsettled = run.unsettled.subscribe();
            let can_wait = *unsettled.borrow() > 0 && Instant::now() < deadline;
            let tried = if can_wait { &sizes[..sizes.len().min(COMFORTABLE)] } else { sizes };
            match self.first_that_fits(&referee.gateway().meters, tried) {
                Ok(found) => break found,
                Err(_) if can_wait => _ = timeout_at(deadline, unsettled.changed()).await,
                Err(exceeded) if referee.raise(&exceeded).await => {}
                Err(exceeded) => {
                    referee.deny(Action::Model, &self.model, exceeded.judgement.clone());
                    return Err(exceeded);
                }
            }
        };
        run.unsettled.send_modify(|count| *count += 1);
        let (referee, reserved, report) = (referee.clone(), sizes[chosen], Report::default());
        Ok((
            Bill { referee, quote: self, reserved, held, is_owed: false, report, received: 0 },
            chosen,
        ))
    }

    fn first_that_fits(
        &self,
        meters: &Meters,
        sizes: &[Tokens],
    ) -> Result<([Held; 2], usize), Exceeded> {
        let hold = |at: usize| {
            let tokens = meters.hold(Resource::Tokens, "", sizes[at].total())?;
            let cost = self.price.map_or(0, |price| price.at_most().of(sizes[at]).0);
            match meters.hold(Resource::Spend, "", cost) {
                Ok(spend) => Ok(([tokens, spend], at)),
                Err(exceeded) => {
                    tokens.settle(0);
                    Err(exceeded)
                }
            }
        };
        (1..sizes.len()).fold(hold(0), |found, at| {
            found.or_else(|exceeded| match exceeded.raise {
                // A person would rather be asked than have the answer cut short.
                Some(_) if at >= COMFORTABLE => Err(exceeded),
                _ => hold(at),
            })
        })
    }
}

impl Bill {
    pub fn model(&self) -> &str {
        &self.quote.model
    }

    /// What to charge, and whether that is an estimate.
    fn charge(&self, has_budget: bool) -> (Tokens, bool) {
        match self.report.tokens.filter(|it| it.total() > 0) {
            _ if !self.is_owed => (Tokens::default(), false),
            Some(reported) if self.report.is_final => (reported, false),
            partial => {
                // A model may think unseen, and go on after a cut. Only a budget has to assume so.
                let most =
                    self.reserved.output.min(if has_budget { u64::MAX } else { self.received });
                let output = partial.map_or(most, |it| it.output.max(most));
                (Tokens { output, ..partial.unwrap_or(self.reserved) }, true)
            }
        }
    }
}

impl Drop for Bill {
    fn drop(&mut self) {
        let gateway = self.referee.gateway();
        let (tokens, is_estimate) = self.charge(gateway.policy.models.has_budget());
        let Quote { model, to, price, judgement } = &self.quote;
        let spend = price.map(|price| if is_estimate { price.at_most() } else { price }.of(tokens));
        let [held_tokens, held_spend] = take(&mut self.held);
        held_tokens.settle(tokens.total());
        held_spend.settle(spend.unwrap_or_default().0);
        let estimated = is_estimate.then_some(true);
        let detail = Detail {
            to: Some(to.clone()),
            tokens: Some(tokens),
            spend,
            estimated,
            ..Detail::default()
        };
        lock(&gateway.run.consumption).add(&detail, 1);
        gateway.run.unsettled.send_modify(|count| *count -= 1);
        self.referee.witness.saw(Action::Model, model, judgement.clone(), detail);
    }
}
