//! A value of the imported file, which knows where it is.

use std::fmt;

use agent_run_policy::is_unsafe;
use anyhow::{Error, Result, anyhow, ensure};
use serde_json::Value;

/// Some conversions compare every entry with every other.
pub const MAX_ITEMS: usize = 1000;

#[derive(Clone)]
pub struct Node<'a> {
    /// Null where the file has nothing.
    pub value: &'a Value,
    at: String,
}

impl<'a> Node<'a> {
    pub fn root(value: &'a Value) -> Node<'a> {
        Node { value, at: String::new() }
    }

    pub fn get(&self, key: &str) -> Node<'a> {
        let dot = if self.at.is_empty() { "" } else { "." };
        Node { value: &self.value[key], at: format!("{}{dot}{}", self.at, shorten(key)) }
    }

    pub fn is_set(&self) -> bool {
        match self.value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            other => !other.is_null(),
        }
    }

    pub fn expected(&self, what: &str) -> Error {
        anyhow!("{self}: expected {what}")
    }

    fn typed<T>(&self, what: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let value = Some(self.value).filter(|it| !it.is_null());
        value.map(|it| read(it).ok_or_else(|| self.expected(what))).transpose()
    }

    pub fn text(&self) -> Result<&'a str> {
        self.plain(self.value.as_str().ok_or_else(|| self.expected("text"))?)
    }

    fn plain(&self, text: &'a str) -> Result<&'a str> {
        let text = text.trim();
        let is_plain = !text.is_empty() && text.len() <= 1024 && !text.contains(is_unsafe);
        ensure!(is_plain, self.expected("1 to 1,024 bytes of text, with no control character"));
        Ok(text)
    }

    /// One of `words`, in any letter case.
    pub fn choice(&self, words: &[&'static str]) -> Result<Option<&'static str>> {
        self.typed(&format!("one of: {}", words.join(", ")), |value| {
            let text = value.as_str()?.trim();
            words.iter().copied().find(|word| word.eq_ignore_ascii_case(text))
        })
    }

    pub fn one_of(&self, words: &[&'static str]) -> Result<&'static str> {
        self.choice(words)?.ok_or_else(|| self.expected(&format!("one of: {}", words.join(", "))))
    }

    pub fn flag(&self) -> Result<Option<bool>> {
        self.typed("true or false", Value::as_bool)
    }

    pub fn count(&self) -> Result<Option<u64>> {
        self.typed("a whole number, 0 or more", Value::as_u64)
    }

    pub fn number(&self) -> Result<Option<f64>> {
        self.typed("a number", Value::as_f64)
    }

    pub fn items(&self) -> Result<Vec<Node<'a>>> {
        let items = self.typed("a list", Value::as_array)?.map_or(&[][..], Vec::as_slice);
        ensure!(items.len() <= MAX_ITEMS, "{} has more than {MAX_ITEMS} entries", self.at);
        let item = |(at, value)| Node { value, at: format!("{}[{at}]", self.at) };
        Ok(items.iter().enumerate().map(item).collect())
    }

    /// A list's items, or the one text that stands for such a list.
    pub fn one_or_more(&self) -> Result<Vec<Node<'a>>> {
        if self.value.is_string() { Ok(vec![self.clone()]) } else { self.items() }
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Node<'a>)>> {
        let Some(table) = self.typed("a table", Value::as_object)? else { return Ok(Vec::new()) };
        ensure!(table.len() <= MAX_ITEMS, "{} has more than {MAX_ITEMS} entries", self.at);
        table.keys().map(|key| Ok((self.get(key).plain(key)?, self.get(key)))).collect()
    }

    /// The settings whose keys are not among `known`, which has spaces between them.
    pub fn others(&self, known: &str) -> Result<Vec<Node<'a>>> {
        let table = self.typed("a table", Value::as_object)?;
        let keys = table.into_iter().flat_map(|it| it.keys());
        let unknown = keys.filter(|key| known.split_whitespace().all(|it| it != *key));
        Ok(unknown.map(|key| self.get(key)).filter(Node::is_set).collect())
    }

    pub fn place(&self) -> &str {
        &self.at
    }
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.value {
            Value::Null | Value::Array(_) | Value::Object(_) => f.write_str(&self.at),
            scalar => write!(f, "{} {}", self.at, shorten(&scalar.to_string())),
        }
    }
}

pub fn shorten(text: &str) -> String {
    let cut = text.floor_char_boundary(100);
    format!("{}{}", &text[..cut], if cut < text.len() { "..." } else { "" })
}
