//! Amounts in whatever unit the prices are written in.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In billionths, so that sums are exact. In JSON it is a decimal string, for the same reason.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Money(pub u64);

const PLACES: usize = 9;
const UNIT: u64 = 10_u64.pow(PLACES as u32);

impl Money {
    /// `5`, or `0.25`.
    pub fn parse(text: &str) -> Option<Money> {
        let text = text.trim().replace('_', "");
        let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
        let fits = !whole.is_empty() && fraction.len() <= PLACES;
        format!("{whole}{fraction:0<PLACES$}").parse().ok().filter(|_| fits).map(Money)
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fraction = format!("{:0PLACES$}", self.0 % UNIT);
        write!(f, "{}.{:0<2}", self.0 / UNIT, fraction.trim_end_matches('0'))
    }
}

impl From<Money> for String {
    fn from(money: Money) -> String {
        money.to_string()
    }
}

impl TryFrom<String> for Money {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Money, Self::Error> {
        Money::parse(&text).ok_or("not a decimal amount")
    }
}
