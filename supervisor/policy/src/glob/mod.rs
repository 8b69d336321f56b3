//! Globs: `*`, `?`, `[a-z]`, `{a,b}` and, in paths, `**`, `~` and `$VAR`.

mod syntax;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Context, Error};
use syntax::tokens;
pub(crate) use syntax::{alternatives, expand_literal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Token {
    Byte(u8),
    /// One character.
    One(Class),
    /// Any run of characters.
    Star,
}

/// A set of characters, in which those beyond ASCII are all in or all out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Class {
    /// A bit for each. As a `u128`, its alignment would triple the size of every token.
    ascii: [u8; 16],
    beyond: bool,
}

impl Class {
    const ANY: Class = Class { ascii: [u8::MAX; 16], beyond: true };

    /// Whether `byte` begins a character of the set.
    pub(crate) fn starts_with(self, byte: u8) -> bool {
        match self.ascii.get(usize::from(byte / 8)) {
            Some(bits) => bits >> (byte % 8) & 1 == 1,
            None => self.beyond && !continues(byte),
        }
    }
}

/// Whether `byte` continues a UTF-8 character.
pub(crate) fn continues(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

/// A glob for one argument or name. `/` is an ordinary character here.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Word(pub(crate) Vec<Vec<Token>>);

impl Word {
    pub fn parse(text: &str) -> Result<Word, Error> {
        let alternatives = alternatives(text)?;
        alternatives.iter().map(|text| tokens(text, None)).collect::<Result<_, _>>().map(Word)
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        self.0.iter().any(|tokens| matches(tokens, text))
    }

    pub(crate) fn is_anything(&self) -> bool {
        self.0.iter().any(|tokens| tokens == &[Token::Star])
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    Name(Vec<Token>),
    /// `**`: any number of components. Never last, since a match covers all beneath it anyway.
    Any,
}

impl Part {
    pub(crate) fn literal(&self) -> Option<Vec<u8>> {
        match self {
            Part::Name(tokens) => literal(tokens),
            Part::Any => None,
        }
    }
}

/// One alternative of a path rule: an absolute literal path, then the components with wildcards.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PathGlob {
    pub prefix: PathBuf,
    pub rest: Vec<Part>,
}

impl PathGlob {
    pub fn parse(text: &str, context: &Context) -> Result<Vec<PathGlob>, Error> {
        let alternatives = alternatives(text)?;
        alternatives
            .iter()
            .map(|text| PathGlob::split(&tokens(text, Some(context))?, context))
            .collect()
    }

    pub fn exactly(path: impl Into<PathBuf>) -> PathGlob {
        PathGlob { prefix: path.into(), rest: Vec::new() }
    }

    /// A file called `name`, in any directory.
    pub(crate) fn named(name: &[Token]) -> PathGlob {
        PathGlob { prefix: "/".into(), rest: vec![Part::Any, Part::Name(name.to_vec())] }
    }

    fn split(tokens: &[Token], context: &Context) -> Result<PathGlob, Error> {
        const SLASH: Token = Token::Byte(b'/');
        let mut glob = match tokens.first() {
            None => return Err(Error::new("the path is empty").help("the workspace is \".\"")),
            Some(&SLASH) => PathGlob::exactly("/"),
            Some(_) => PathGlob::exactly(&context.workspace),
        };
        for name in tokens.split(|token| *token == SLASH) {
            match literal(name).as_deref() {
                Some(b"" | b".") => {}
                Some(name) if glob.rest.is_empty() => glob.prefix.push(OsStr::from_bytes(name)),
                Some(b"..") => {
                    let error = Error::new("`..` cannot follow a wildcard");
                    return Err(error.help("rules match resolved paths, which never hold it"));
                }
                _ if name == [Token::Star; 2] && glob.rest.last() == Some(&Part::Any) => {}
                _ if name == [Token::Star; 2] => glob.rest.push(Part::Any),
                _ => glob.rest.push(Part::Name(name.to_vec())),
            }
        }
        glob.rest.pop_if(|last| *last == Part::Any);
        Ok(glob)
    }

    /// Whether the glob matches `path` or an ancestor of it.
    pub fn covers(&self, path: &Path) -> bool {
        let Ok(beneath) = path.strip_prefix(&self.prefix) else { return false };
        let names: Vec<_> = beneath.iter().map(OsStr::as_bytes).collect();
        parts_match(self.rest.iter().chain([&Part::Any]), &names)
    }
}

/// A glob for the path of a URL. It covers what is beneath a match only where it ends in `**`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UrlGlob(Vec<Vec<Part>>);

impl UrlGlob {
    pub fn parse(text: &str) -> Result<UrlGlob, Error> {
        let part = |name: &[Token]| {
            if name == [Token::Star; 2] { Part::Any } else { Part::Name(name.into()) }
        };
        let parts = |tokens: &Vec<Token>| {
            tokens
                .split(|it| *it == Token::Byte(b'/'))
                .filter(|it| !it.is_empty())
                .map(part)
                .collect()
        };
        Ok(UrlGlob(Word::parse(text)?.0.iter().map(parts).collect()))
    }

    pub fn matches(&self, segments: &[Vec<u8>]) -> bool {
        self.0.iter().any(|parts| parts_match(parts.iter(), segments))
    }
}

fn parts_match<'a>(parts: impl Iterator<Item = &'a Part>, names: &[impl AsRef<[u8]>]) -> bool {
    wildcard(
        &parts.collect::<Vec<_>>(),
        names.len(),
        |part| **part == Part::Any,
        |part, at| match part {
            Part::Name(tokens) => matches(tokens, names[at].as_ref()).then_some(1),
            Part::Any => None,
        },
    )
}

pub(crate) fn literal(tokens: &[Token]) -> Option<Vec<u8>> {
    tokens
        .iter()
        .map(|token| if let Token::Byte(byte) = token { Some(*byte) } else { None })
        .collect()
}

pub(crate) fn matches(tokens: &[Token], text: &[u8]) -> bool {
    wildcard(
        tokens,
        text.len(),
        |token| *token == Token::Star,
        |token, at| match token {
            Token::Byte(byte) => (text[at] == *byte).then_some(1),
            Token::One(class) => class
                .starts_with(text[at])
                .then(|| 1 + text[at + 1..].iter().take_while(|byte| continues(**byte)).count()),
            Token::Star => None,
        },
    )
}

/// Matches `pattern` against `len` items, where `consume` says how many an element takes at a
/// position. Only the latest star is ever retried, so the cost is at most the product of the lengths.
fn wildcard<T>(
    pattern: &[T],
    len: usize,
    is_star: impl Fn(&T) -> bool,
    consume: impl Fn(&T, usize) -> Option<usize>,
) -> bool {
    let (mut next, mut at, mut retry) = (0, 0, None);
    while at < len {
        if pattern.get(next).is_some_and(&is_star) {
            next += 1;
            retry = Some((next, at + 1));
        } else if let Some(taken) = pattern.get(next).and_then(|element| consume(element, at)) {
            (next, at) = (next + 1, at + taken);
        } else if let Some((after_star, later)) = retry {
            (next, at, retry) = (after_star, later, Some((after_star, later + 1)));
        } else {
            return false;
        }
    }
    pattern[next..].iter().all(is_star)
}

/// `text` as a glob that matches it. A byte that is not UTF-8 cannot be spelled, and becomes `*`.
pub fn escape(text: &[u8]) -> String {
    let mut out = String::new();
    for (at, c) in String::from_utf8_lossy(text).char_indices() {
        if "*?[]{}$\\".contains(c) || (at == 0 && "!~".contains(c)) {
            out.push('\\');
        }
        out.push(if c == char::REPLACEMENT_CHARACTER { '*' } else { c });
    }
    out
}
