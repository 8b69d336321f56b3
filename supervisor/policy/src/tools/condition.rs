//! Conditions on a tool's arguments.

use std::cmp::Ordering;
use std::fmt;

use regex::bytes::{Regex, RegexBuilder};
use serde_json::{Number, Value};

use crate::Error;
use crate::json::has_lookalike;
use crate::text::closest;

const MAX_REGEX_BYTES: usize = 1 << 20;

const OPERATORS: [&str; 11] =
    ["eq", "ne", "gt", "gte", "lt", "lte", "in", "not_in", "contains", "starts_with", "matches"];

/// An entry's `when` and `when_any`.
#[derive(Debug, Default)]
pub struct Conditions {
    pub(crate) all: Vec<Condition>,
    pub(crate) any: Vec<Condition>,
}

/// One argument, and the tests that it must all pass.
#[derive(Debug)]
pub(crate) struct Condition {
    pub path: Vec<String>,
    pub tests: Vec<Test>,
}

#[derive(Debug)]
pub(crate) struct Test {
    kind: Kind,
    written: String,
}

#[derive(Debug)]
enum Kind {
    Among { choices: Vec<Value>, wanted: bool },
    Compared(Number, fn(Ordering) -> bool),
    Contains(Value),
    StartsWith(String),
    Matches(Regex),
}

impl Conditions {
    /// `in_doubt` is the answer for an argument that is missing, ambiguous or of the wrong type. It
    /// is yes for an entry that restricts, so that no such call slips past one.
    pub(crate) fn hold(&self, arguments: &Value, in_doubt: bool) -> bool {
        let holds = |it: &Condition| it.holds(&it.path, arguments, in_doubt);
        self.all.iter().all(holds) && (self.any.is_empty() || self.any.iter().any(holds))
    }
}

impl Condition {
    fn holds(&self, path: &[String], value: &Value, in_doubt: bool) -> bool {
        let Some((step, rest)) = path.split_first() else {
            return self.tests.iter().all(|test| test.passes(value).unwrap_or(in_doubt));
        };
        let holds = |inner| self.holds(rest, inner, in_doubt);
        let inner = match value {
            // One item is enough to restrict, and it takes all to allow.
            Value::Array(items) if step == "*" && in_doubt => return items.iter().any(holds),
            Value::Array(items) if step == "*" => return items.iter().all(holds),
            Value::Array(items) => step.parse().ok().and_then(|at: usize| items.get(at)),
            _ => value.get(step).filter(|_| !has_lookalike(value, step)),
        };
        inner.map_or(in_doubt, holds)
    }
}

impl Test {
    pub fn parse(operator: &str, operand: Value) -> Result<Test, Error> {
        let written = format!("{operator} {operand}");
        let takes = |what: &str| Err(Error::new(format!("`{operator}` takes {what}")));
        let kind = match (operator, operand) {
            ("in" | "not_in", Value::Array(choices)) if !choices.iter().any(Value::is_array) => {
                Kind::Among { choices, wanted: operator == "in" }
            }
            ("in" | "not_in", _) => return takes("a list of texts, numbers or booleans"),
            ("eq" | "ne" | "contains", Value::Array(_)) => return takes("one value, not a list"),
            ("eq" | "ne", only) => Kind::Among { choices: vec![only], wanted: operator == "eq" },
            ("contains", part) => Kind::Contains(part),
            ("gt", Value::Number(bound)) => Kind::Compared(bound, Ordering::is_gt),
            ("gte", Value::Number(bound)) => Kind::Compared(bound, Ordering::is_ge),
            ("lt", Value::Number(bound)) => Kind::Compared(bound, Ordering::is_lt),
            ("lte", Value::Number(bound)) => Kind::Compared(bound, Ordering::is_le),
            ("gt" | "gte" | "lt" | "lte", _) => return takes("a number"),
            ("starts_with", Value::String(start)) => Kind::StartsWith(start),
            ("matches", Value::String(pattern)) => Kind::Matches(regex(&pattern)?),
            ("starts_with" | "matches", _) => return takes("text in quotes"),
            _ => {
                let help = match closest(operator, OPERATORS) {
                    Some(meant) => format!("did you mean `{meant}`?"),
                    None => format!("the tests are: {}", OPERATORS.join(", ")),
                };
                return Err(Error::new(format!("unknown test `{operator}`")).help(help));
            }
        };
        Ok(Test { kind, written })
    }

    /// `None` if `value` is of a type that this cannot judge.
    fn passes(&self, value: &Value) -> Option<bool> {
        match (&self.kind, value) {
            (Kind::Among { choices, wanted }, _) => Some(is_among(value, choices)? == *wanted),
            (Kind::Compared(bound, accepts), Value::Number(number)) => {
                compare(number, bound).map(accepts)
            }
            (Kind::Contains(Value::String(part)), Value::String(text)) => Some(text.contains(part)),
            (Kind::Contains(part), Value::Array(items)) => {
                let is_found = items.iter().any(|it| equals(it, part) == Some(true));
                (is_found || items.iter().all(|it| equals(it, part).is_some())).then_some(is_found)
            }
            (Kind::StartsWith(start), Value::String(text)) => Some(text.starts_with(start)),
            (Kind::Matches(regex), Value::String(text)) => Some(regex.is_match(text.as_bytes())),
            _ => None,
        }
    }
}

fn regex(pattern: &str) -> Result<Regex, Error> {
    RegexBuilder::new(pattern).unicode(false).size_limit(MAX_REGEX_BYTES).build().map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Error::new(format!("this is not a usable regular expression: {cause}"))
    })
}

/// `None` if there are choices, and none is of `value`'s type.
fn is_among(value: &Value, choices: &[Value]) -> Option<bool> {
    let found = choices.iter().filter_map(|choice| equals(value, choice)).max();
    found.or(choices.is_empty().then_some(false))
}

fn equals(one: &Value, other: &Value) -> Option<bool> {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => compare(one, other).map(Ordering::is_eq),
        (Value::String(_), Value::String(_)) | (Value::Bool(_), Value::Bool(_)) => {
            Some(one == other)
        }
        _ => None,
    }
}

/// Whole numbers are compared exactly, however large.
fn compare(one: &Number, other: &Number) -> Option<Ordering> {
    match one.as_i128().zip(other.as_i128()) {
        Some((one, other)) => Some(one.cmp(&other)),
        None => one.as_f64()?.partial_cmp(&other.as_f64()?),
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let spell = |Condition { path, tests }: &Condition| {
            let tests: Vec<_> = tests.iter().map(|test| test.written.as_str()).collect();
            format!("{} {}", path.join("."), tests.join(" and "))
        };
        let any = self.any.iter().map(spell).collect::<Vec<_>>().join(" or ");
        let any = (!any.is_empty()).then(|| format!("({any})"));
        f.write_str(&self.all.iter().map(spell).chain(any).collect::<Vec<_>>().join(" and "))
    }
}
