//! Reading one value, with an error that shows what was expected.

use std::time::Duration;

use toml::de::DeValue;

use super::reader::{Reader, Value};
use crate::quota::duration;
use crate::text::closest;
use crate::{Error, Origin};

impl Reader<'_> {
    pub(super) fn expected(&self, value: &Value, name: &str, what: &str, example: &str) -> Error {
        Error::new(format!("`{name}` must be {what}"))
            .help(format!("for example: {example}"))
            .at(&self.origin(value.span()))
    }

    pub(super) fn boolean(&self, name: &str, value: &Value) -> Result<bool, Error> {
        let example = format!("{name} = false");
        value
            .get_ref()
            .as_bool()
            .ok_or_else(|| self.expected(value, name, "true or false", &example))
    }

    pub(super) fn choice<T: Copy>(
        &self,
        name: &str,
        value: &Value,
        of: &[(&str, T)],
    ) -> Result<T, Error> {
        let given = value.get_ref().as_str().unwrap_or_default().trim();
        of.iter().find(|(word, _)| *word == given).map(|(_, choice)| *choice).ok_or_else(|| {
            let words = of.iter().map(|(word, _)| *word);
            let all = words.clone().map(|word| format!("\"{word}\"")).collect::<Vec<_>>();
            let example = format!("{name} = \"{}\"", closest(given, words).unwrap_or(of[0].0));
            self.expected(value, name, &all.join(" or "), &example)
        })
    }

    pub(super) fn list<'v>(
        &self,
        name: &str,
        value: &'v Value<'v>,
    ) -> Result<&'v [Value<'v>], Error> {
        let example = || format!("{name} = [\"{}\"]", value.get_ref().as_str().unwrap_or("..."));
        value
            .get_ref()
            .as_array()
            .map(|items| &items[..])
            .ok_or_else(|| self.expected(value, name, "a list", &example()))
    }

    pub(super) fn string(&self, name: &str, value: &Value) -> Result<(String, Origin), Error> {
        let text = value
            .get_ref()
            .as_str()
            .ok_or_else(|| self.expected(value, name, "text in quotes", "\"text\""))?;
        Ok((text.into(), self.origin(value.span())))
    }

    pub(super) fn strings(
        &self,
        name: &str,
        value: &Value,
    ) -> Result<Vec<(String, Origin)>, Error> {
        self.list(name, value)?.iter().map(|item| self.string(name, item)).collect()
    }

    pub(super) fn port(&self, name: &str, value: &Value) -> Result<(u16, Origin), Error> {
        let port = value
            .get_ref()
            .as_integer()
            .and_then(|it| u16::from_str_radix(it.as_str(), it.radix()).ok())
            .filter(|it| *it > 0);
        Ok((
            port.ok_or_else(|| {
                self.expected(value, name, "ports from 1 to 65535", "publish = [3000]")
            })?,
            self.origin(value.span()),
        ))
    }

    pub(super) fn duration(&self, name: &str, value: &Value) -> Result<Duration, Error> {
        let example = format!("{name} = \"30m\"");
        duration(amount(value))
            .ok_or_else(|| self.expected(value, name, "a number of s, m, h or d", &example))
    }

    pub(super) fn pairs(
        &self,
        name: &str,
        value: &Value,
    ) -> Result<Vec<(String, String, Origin)>, Error> {
        let example = format!("{name} = {{ \"name\" = \"value\" }}");
        let wrong = |value| self.expected(value, name, "a table of strings", &example);
        let table = value.get_ref().as_table().ok_or_else(|| wrong(value))?;
        table
            .iter()
            .map(|(key, item)| match item.get_ref().as_str() {
                Some(text) => Ok((key.get_ref().to_string(), text.into(), self.origin(key.span()))),
                None => Err(wrong(item)),
            })
            .collect()
    }
}

/// The text of a decimal number or a string.
pub(super) fn amount<'v>(value: &'v Value) -> &'v str {
    match value.get_ref() {
        DeValue::Integer(number) if number.radix() == 10 => number.as_str(),
        DeValue::Float(number) => number.as_str(),
        other => other.as_str().unwrap_or_default(),
    }
}
