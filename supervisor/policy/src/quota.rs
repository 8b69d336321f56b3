//! The limits that are a total or a rate.

use std::time::Duration;

use crate::glob::Word;
use crate::{Judgement, Money, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Bytes that the run sends.
    Upload,
    /// HTTP requests.
    Requests,
    Tokens,
    /// In the units of [`Money`].
    Spend,
    ToolCalls,
}

#[derive(Clone, Debug)]
pub struct Quota {
    pub resource: Resource,
    pub amount: u64,
    /// `None` for a total.
    pub window: Option<Duration>,
    /// The only tools whose calls it counts: a glob, and how that is written.
    pub tools: Option<(String, Word)>,
    /// The name under which runs share the count.
    pub pool: Option<String>,
    /// Whether a person may raise it.
    pub asks: bool,
    pub(crate) written: String,
    pub(crate) origin: Origin,
}

impl Resource {
    pub const ALL: [Resource; 5] = [
        Resource::Upload,
        Resource::Requests,
        Resource::Tokens,
        Resource::Spend,
        Resource::ToolCalls,
    ];

    /// What a value must be, and an example.
    pub(crate) fn syntax(self) -> (&'static str, &'static str) {
        let whole = "a whole amount, perhaps per minute, hour or day";
        match self {
            Resource::Upload => (whole, "upload = \"50MiB\""),
            Resource::Requests => (whole, "requests = \"100/hour\""),
            Resource::Tokens => (whole, "tokens = \"2000000/day\""),
            Resource::Spend => {
                ("a decimal amount, perhaps per minute, hour or day", "spend = 5.00")
            }
            Resource::ToolCalls => (whole, "tool_calls = 200"),
        }
    }

    pub fn spell(self, amount: u64) -> String {
        if self == Resource::Spend { Money(amount).to_string() } else { amount.to_string() }
    }

    pub fn key(self) -> &'static str {
        match self {
            Resource::Upload => "limits.upload",
            Resource::Requests => "limits.requests",
            Resource::Tokens => "limits.tokens",
            Resource::Spend => "limits.spend",
            Resource::ToolCalls => "limits.tool_calls",
        }
    }
}

impl Quota {
    /// `50MiB`, `100` or `100/hour`.
    pub(crate) fn parse(resource: Resource, text: &str, origin: Origin) -> Option<Quota> {
        let (amount, window) = text
            .split_once('/')
            .map_or((text, None), |(amount, window)| (amount, Some(window.trim())));
        let window = match window {
            None => None,
            Some("minute") => Some(60),
            Some("hour") => Some(3600),
            Some("day") => Some(86_400),
            Some(_) => return None,
        };
        let amount = match resource {
            Resource::Upload => size(amount),
            Resource::Spend => Money::parse(amount).map(|it| it.0),
            _ => count(amount),
        }?;
        Some(Quota {
            resource,
            amount,
            window: window.map(Duration::from_secs),
            tools: None,
            pool: None,
            asks: false,
            written: text.into(),
            origin,
        })
    }

    /// Its key, which no other quota of the same policy has.
    pub fn name(&self) -> String {
        match &self.tools {
            Some((written, _)) => format!("tools.limits.{written}"),
            None => self.resource.key().into(),
        }
    }

    /// `wanted` is the amount that there is no room for.
    pub fn exceeded(&self, wanted: u64) -> Judgement {
        let state = match self.resource {
            Resource::Tokens | Resource::Spend => {
                format!("has no room for a call that may take {}", self.resource.spell(wanted))
            }
            _ => "is used up".into(),
        };
        Judgement::firmly(&self.origin, format!("{} \"{}\" {state}", self.name(), self.written))
    }
}

/// `90s`, `30m`, `12h` or `7d`.
pub fn duration(text: &str) -> Option<Duration> {
    scaled(text, &[("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)]).map(Duration::from_secs)
}

/// `4096`, `50MB` or `4GiB`, in bytes.
pub fn size(text: &str) -> Option<u64> {
    const UNITS: [(&str, u64); 8] = [
        ("", 1),
        ("b", 1),
        ("kb", 1000),
        ("mb", 1_000_000),
        ("gb", 1_000_000_000),
        ("kib", 1 << 10),
        ("mib", 1 << 20),
        ("gib", 1 << 30),
    ];
    scaled(text, &UNITS)
}

pub(crate) fn count(text: &str) -> Option<u64> {
    scaled(text, &[("", 1)])
}

/// A whole number, then one of `units` in any letter case.
fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '_').unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
    number.replace('_', "").parse::<u64>().ok()?.checked_mul(*factor)
}
