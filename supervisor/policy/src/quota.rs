//! `limits.upload` and `limits.requests`.

use std::time::Duration;

use crate::{Judgement, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Bytes that the run sends.
    Upload,
    /// HTTP requests.
    Requests,
}

#[derive(Clone, Debug)]
pub struct Quota {
    pub resource: Resource,
    pub amount: u64,
    /// `None` for a total.
    pub window: Option<Duration>,
    written: String,
    origin: Origin,
}

impl Resource {
    pub fn key(self) -> &'static str {
        match self {
            Resource::Upload => "limits.upload",
            Resource::Requests => "limits.requests",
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
        let amount = if resource == Resource::Upload { size(amount) } else { count(amount) }?;
        Some(Quota {
            resource,
            amount,
            window: window.map(Duration::from_secs),
            written: text.into(),
            origin,
        })
    }

    pub fn exceeded(&self) -> Judgement {
        Judgement::firmly(
            &self.origin,
            format!("{} \"{}\" is used up", self.resource.key(), self.written),
        )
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
