//! Globs: `*`, `?`, `[a-z]`, `{a,b}` and, in paths, `**`, `~` and `$VAR`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Context, Error};

const MAX_LEN: usize = 4096;
const MAX_ALTERNATIVES: usize = 256;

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

/// Expands `~` and variables in a path that is no glob.
pub(crate) fn expand_literal(text: &str, context: &Context) -> Result<PathBuf, Error> {
    if !text.starts_with(['~', '$']) {
        return Ok(text.into());
    }
    let bytes = literal(&tokens(text, Some(context))?);
    let bytes = bytes.ok_or_else(|| Error::new("this path cannot have wildcards"))?;
    Ok(OsStr::from_bytes(&bytes).into())
}

/// Spells out every `{a,b}`.
pub(crate) fn alternatives(text: &str) -> Result<Vec<String>, Error> {
    if text.len() > MAX_LEN {
        return Err(Error::new(format!("the pattern is longer than {MAX_LEN} bytes")));
    }
    let (mut done, mut pending) = (Vec::new(), vec![text.to_owned()]);
    while let Some(text) = pending.pop() {
        let marks = first_group(&text)?;
        let [open, .., close] = marks[..] else {
            done.push(text);
            continue;
        };
        if done.len() + pending.len() + marks.len() - 1 > MAX_ALTERNATIVES {
            let error = Error::new(format!("the braces give over {MAX_ALTERNATIVES} alternatives"));
            return Err(error.help("use a wildcard, or several rules"));
        }
        let choices = marks.windows(2).rev().map(|pair| &text[pair[0] + 1..pair[1]]);
        pending.extend(choices.map(|choice| [&text[..open], choice, &text[close + 1..]].concat()));
    }
    Ok(done)
}

/// The positions of the first group's `{`, its own commas and its `}`.
fn first_group(text: &str) -> Result<Vec<usize>, Error> {
    let unbalanced = || Error::new("the braces do not pair up").help("a literal one is `\\{`");
    let (mut marks, mut depth) = (Vec::new(), 0_usize);
    let mut bytes = text.bytes().enumerate().peekable();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'[' => _ = bytes.find(|(_, byte)| *byte == b']'),
            b'$' if bytes.next_if(|(_, byte)| *byte == b'{').is_some() => {
                bytes.find(|(_, byte)| *byte == b'}').ok_or_else(unbalanced)?;
            }
            b'{' => {
                marks.extend((depth == 0).then_some(at));
                depth += 1;
            }
            b',' if depth == 1 => marks.push(at),
            b'}' => {
                depth = depth.checked_sub(1).ok_or_else(unbalanced)?;
                if depth == 0 {
                    marks.push(at);
                    break;
                }
            }
            _ => {}
        }
    }
    if depth == 0 { Ok(marks) } else { Err(unbalanced()) }
}

/// Reads a glob that has no groups left. `~` and variables expand only if there is a `context`.
fn tokens(mut text: &str, context: Option<&Context>) -> Result<Vec<Token>, Error> {
    let as_tokens = |bytes: &[u8]| bytes.iter().copied().map(Token::Byte).collect::<Vec<_>>();
    let mut out = Vec::new();
    if let (Some(context), Some(rest)) = (context, text.strip_prefix('~')) {
        if !rest.is_empty() && !rest.starts_with('/') {
            return Err(Error::new("`~user` is not supported").help("write the path out"));
        }
        (out, text) = (as_tokens(context.home.as_os_str().as_bytes()), rest);
    }
    let take = |text: &mut &str| {
        let c = text.chars().next()?;
        *text = &text[c.len_utf8()..];
        Some(c)
    };
    let names_variable =
        |text: &str| text.starts_with(|c: char| c.is_alphabetic() || "_{".contains(c));
    while let Some(mut c) = take(&mut text) {
        match (c, context) {
            ('*', _) => out.push(Token::Star),
            ('?', _) => out.push(Token::One(Class::ANY)),
            ('[', _) => out.push(Token::One(class(&mut text)?)),
            ('$', Some(context)) if names_variable(text) => {
                out.extend(variable(&mut text, context)?)
            }
            _ => {
                if c == '\\' {
                    c = take(&mut text).ok_or_else(|| Error::new("the pattern ends in `\\`"))?;
                }
                if c == '\0' {
                    return Err(Error::new("the pattern holds a NUL character"));
                }
                out.extend(c.encode_utf8(&mut [0; 4]).bytes().map(Token::Byte));
            }
        }
    }
    Ok(out)
}

/// Reads what follows a `[`.
fn class(text: &mut &str) -> Result<Class, Error> {
    let bad = |why: &str| Error::new(why).help("a literal bracket is `\\[`");
    let (members, rest) = text.split_once(']').ok_or_else(|| bad("a `[` is never closed"))?;
    *text = rest;
    let negated = members.starts_with(['!', '^']);
    let mut members = &members.as_bytes()[usize::from(negated)..];
    if members.is_empty() || !members.is_ascii() {
        return Err(bad("a `[...]` must hold one or more ASCII characters"));
    }
    let mut ascii = 0;
    while let [low, b'-', high, rest @ ..] | [low @ high, rest @ ..] = members {
        if low > high {
            return Err(bad("a range in `[...]` runs backwards"));
        }
        ascii = (*low..=*high).fold(ascii, |set, byte| set | 1_u128 << byte);
        members = rest;
    }
    Ok(Class { ascii: u128::to_le_bytes(if negated { !ascii } else { ascii }), beyond: negated })
}

/// Reads what follows a `$`: `NAME`, `{NAME}` or `{NAME:-fallback}`.
fn variable(text: &mut &str, context: &Context) -> Result<Vec<Token>, Error> {
    let (inside, rest) = match text.strip_prefix('{') {
        Some(braced) => {
            braced.split_once('}').ok_or_else(|| Error::new("a `${` is never closed"))?
        }
        None => text
            .split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len())),
    };
    *text = rest;
    let (name, fallback) = inside.split_once(":-").map_or((inside, None), |(a, b)| (a, Some(b)));
    match (context.var(name), fallback) {
        (Some(value), _) => Ok(value.as_bytes().iter().copied().map(Token::Byte).collect()),
        (None, Some(fallback)) => tokens(fallback, Some(context)),
        (None, None) => Err(Error::new(format!("the variable {name} is not set"))
            .help(format!("set it, or give a fallback: ${{{name}:-/some/path}}"))),
    }
}
