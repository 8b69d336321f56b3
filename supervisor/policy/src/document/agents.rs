//! Reading the keys on models, tools and budgets that are more than a list of strings.

use toml::de::{DeTable, DeValue};

use super::reader::{Reader, Value};
use super::values::amount;
use crate::glob::Word;
use crate::models::{Format, Price};
use crate::net::Pattern;
use crate::quota::{Quota, Resource};
use crate::tools::{Condition, Conditions, Test};
use crate::{Error, Key, Money, Origin, Rule};

const ENTRY: &str = "{ tool = \"refund\", when = { amount = { gt = 500 } } }";
const MAX_POOL_NAME: usize = 64;

impl Reader<'_> {
    pub(super) fn model_hosts(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        let formats = [
            ("anthropic", Format::Anthropic),
            ("openai", Format::OpenAi),
            ("gemini", Format::Gemini),
        ];
        for (host, origin, format) in
            self.keyed(name, value, "{ \"llm.example.com\" = \"openai\" }")?
        {
            let hosts = Pattern::parse(host.trim()).map_err(|error| error.at(&origin))?;
            let format = self.choice(name, format, &formats)?;
            self.document.model_hosts.push((hosts, format));
        }
        Ok(())
    }

    pub(super) fn prices(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        let example = "{ \"claude-*\" = { input = 3.0, output = 15.0 } }";
        for (model, origin, written) in self.keyed(name, value, example)? {
            let what = "decimal numbers for `input` and `output`, and perhaps `cache_read` and `cache_write`";
            let wrong = || self.expected(written, name, what, example);
            let mut rates = [None; 4];
            for (kind, _, rate) in self.keyed(name, written, example)? {
                let at = Price::KINDS.iter().position(|it| *it == kind).ok_or_else(wrong)?;
                rates[at] = Some(Money::parse(amount(rate)).ok_or_else(wrong)?);
            }
            let [Some(input), Some(_), ..] = rates else { return Err(wrong()) };
            let price = Price(rates.map(|rate| rate.unwrap_or(input)));
            self.document.prices.push((glob(model, &origin)?, price));
        }
        Ok(())
    }

    pub(super) fn tool_limits(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        let example = "{ refund = \"3/hour\" }";
        for (tool, origin, limit) in self.keyed(name, value, example)? {
            let tools = Some((tool.to_owned(), glob(tool, &origin)?));
            let what = "whole numbers, perhaps per minute, hour or day";
            let quota = Quota::parse(Resource::ToolCalls, amount(limit), origin)
                .ok_or_else(|| self.expected(limit, name, what, example))?;
            self.document.quotas.push(Quota { tools, ..quota });
        }
        Ok(())
    }

    /// It becomes part of a file's name.
    pub(super) fn pool(&self, name: &str, value: &Value) -> Result<String, Error> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        let (pool, _) = self.string(name, value)?;
        let fits = (1..=MAX_POOL_NAME).contains(&pool.len()) && pool.bytes().all(is_plain);
        let what = "up to 64 letters, digits, `-` and `_`";
        fits.then_some(pool).ok_or_else(|| self.expected(value, name, what, "pool = \"nightly\""))
    }

    pub(super) fn rule_for_tool(
        &self,
        key: Key,
        item: &Value,
        table: &DeTable,
    ) -> Result<Rule, Error> {
        let what = "text, or a table of `tool` and `when` or `when_any`";
        let wrong = || self.expected(item, key.name(), what, ENTRY);
        let mut when = Conditions::default();
        for (field, value) in table {
            match field.get_ref().as_ref() {
                "tool" => {}
                "when" => when.all = self.conditions("when", value)?,
                "when_any" => when.any = self.conditions("when_any", value)?,
                _ => return Err(wrong()),
            }
        }
        let tool = table.get("tool").and_then(|it| it.get_ref().as_str()).ok_or_else(wrong)?;
        let when = (table.len() > 1).then(|| when.into());
        Ok(Rule { when, ..Rule::new(key, tool, self.origin(item.span())) })
    }

    fn conditions(&self, name: &str, value: &Value) -> Result<Vec<Condition>, Error> {
        let filled = |value| {
            let entries = Some(self.keyed(name, value, ENTRY)?).filter(|it| !it.is_empty());
            entries.ok_or_else(|| self.expected(value, name, "a table that is not empty", ENTRY))
        };
        let test = |(operator, origin, written): (&str, Origin, &Value)| {
            let error = || {
                Error::new("expected a test with a text, number, boolean or list")
                    .help("a dotted path goes in quotes: \"order.total\" = { gt = 500 }")
            };
            let test = operand(written).ok_or_else(error).and_then(|it| Test::parse(operator, it));
            test.map_err(|error| error.at(&origin))
        };
        let conditions = filled(value)?.into_iter().map(|(path, _, tests)| {
            let tests = filled(tests)?.into_iter().map(test).collect::<Result<_, _>>()?;
            Ok(Condition { path: path.split('.').map(String::from).collect(), tests })
        });
        conditions.collect()
    }

    /// A table whose keys are the user's to choose.
    fn keyed<'v>(
        &self,
        name: &str,
        value: &'v Value<'v>,
        example: &str,
    ) -> Result<Vec<(&'v str, Origin, &'v Value<'v>)>, Error> {
        let table = value.get_ref().as_table();
        let entries = table.ok_or_else(|| self.expected(value, name, "a table", example))?.iter();
        Ok(entries.map(|(key, it)| (key.get_ref().as_ref(), self.origin(key.span()), it)).collect())
    }
}

fn glob(text: &str, origin: &Origin) -> Result<Word, Error> {
    Word::parse(text.trim()).map_err(|error| error.at(origin))
}

fn operand(value: &Value) -> Option<serde_json::Value> {
    Some(match value.get_ref() {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::Integer(it) => i64::from_str_radix(it.as_str(), it.radix()).ok()?.into(),
        DeValue::Float(it) => serde_json::Number::from_f64(it.as_str().parse().ok()?)?.into(),
        DeValue::Array(items) => items.iter().map(operand).collect::<Option<_>>()?,
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
