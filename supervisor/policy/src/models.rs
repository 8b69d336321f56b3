//! `[models]`: which hosts serve models, which models may be called, and what they cost.

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::glob::{Word, escape};
use crate::named::Names;
use crate::net::{Destination, Host, Pattern};
use crate::quota::Resource;
use crate::{Error, Judgement, Key, Money, Origin};

/// Whose wire format a host speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Anthropic,
    OpenAi,
    Gemini,
}

pub const OPENAI_HOST: &str = "api.openai.com";

const KNOWN_HOSTS: [(&str, Format); 3] = [
    ("api.anthropic.com", Format::Anthropic),
    (OPENAI_HOST, Format::OpenAi),
    ("generativelanguage.googleapis.com", Format::Gemini),
];

/// No token is in more than one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

impl Tokens {
    fn each(self) -> [u64; 4] {
        [self.input, self.output, self.cache_read, self.cache_write]
    }

    pub fn total(self) -> u64 {
        self.each().into_iter().fold(0, u64::saturating_add)
    }
}

/// For a million tokens of each kind, in the order of [`Price::KINDS`].
#[derive(Clone, Copy, Debug)]
pub struct Price(pub(crate) [Money; 4]);

impl Price {
    pub(crate) const KINDS: [&str; 4] = ["input", "output", "cache_read", "cache_write"];

    /// Rounded up, so that no call is too small to count.
    pub fn of(self, tokens: Tokens) -> Money {
        let parts = tokens.each().into_iter().zip(self.0);
        let parts = parts.map(|(count, Money(price))| u128::from(count) * u128::from(price));
        let sum = parts.fold(0, u128::saturating_add).div_ceil(1_000_000);
        Money(sum.try_into().unwrap_or(u64::MAX))
    }

    /// The price while it is not known how much of the input a cache will take.
    pub fn at_most(self) -> Price {
        let [input, output, read, write] = self.0;
        Price([input.max(read).max(write), output, read, write])
    }

    pub fn higher(self, other: Price) -> Price {
        Price(std::array::from_fn(|kind| self.0[kind].max(other.0[kind])))
    }
}

#[derive(Debug, Default)]
struct Prices {
    listed: Vec<(Word, Price)>,
    /// The limit on spend that they serve.
    limit: Option<Origin>,
}

#[derive(Debug, Default)]
pub struct ModelRules {
    names: Names,
    hosts: Vec<(Pattern, Format)>,
    /// The user's and the host's.
    prices: [Prices; 2],
    has_budget: bool,
}

impl ModelRules {
    pub(crate) fn compile(documents: [&Document; 2]) -> Result<ModelRules, Error> {
        let quotas = || documents.iter().flat_map(|it| &it.quotas);
        let prices = |document: &Document| {
            let limit = document.quotas.iter().find(|it| it.resource == Resource::Spend);
            Prices { listed: document.prices.clone(), limit: limit.map(|it| it.origin.clone()) }
        };
        Ok(ModelRules {
            names: Names::compile(documents, Key::ModelAllow, None)?,
            hosts: documents.iter().flat_map(|it| it.model_hosts.clone()).collect(),
            prices: documents.map(prices),
            has_budget: quotas()
                .any(|it| [Resource::Tokens, Resource::Spend].contains(&it.resource)),
        })
    }

    pub fn has_budget(&self) -> bool {
        self.has_budget
    }

    /// Whether a call can be refused.
    pub fn bind(&self) -> bool {
        self.has_budget || self.names.bind()
    }

    /// Whether the policy says anything about models.
    pub fn are_mentioned(&self) -> bool {
        self.bind() || !self.hosts.is_empty() || self.prices.iter().any(|it| !it.listed.is_empty())
    }

    /// `None` where no model is known to be served.
    pub fn format(&self, destination: &Destination) -> Option<Format> {
        let named = self.hosts.iter().rfind(|(pattern, _)| pattern.matches(destination, true));
        named.map(|(_, format)| *format).or_else(|| {
            let Host::Name(name) = &destination.host else { return None };
            KNOWN_HOSTS.iter().find(|(host, _)| *host == name.as_str()).map(|(_, format)| *format)
        })
    }

    pub fn judge(&self, model: &str) -> Judgement {
        let judgement = self.names.judge(model, None);
        let unpriced = self.prices.iter().filter(|it| it.find(model).is_none());
        match unpriced.filter_map(|it| it.limit.as_ref()).next_back() {
            None => judgement,
            // Audit mode must not let through what could not be counted.
            Some(_) if !judgement.allowed => judgement.walled(),
            Some(limit) => {
                let pattern = crate::text::toml_string(&escape(model.as_bytes()));
                let reason = format!(
                    "limits.spend applies, and the model has no price; add one to models.prices as {pattern}"
                );
                Judgement::firmly(limit, reason)
            }
        }
    }

    /// The user's prices cannot make the host's budget go further.
    pub fn price(&self, model: &str) -> Option<Price> {
        self.prices.iter().filter_map(|it| it.find(model)).reduce(Price::higher)
    }
}

impl Prices {
    fn find(&self, model: &str) -> Option<Price> {
        self.listed.iter().rfind(|(name, _)| name.matches(model.as_bytes())).map(|(_, it)| *it)
    }
}
