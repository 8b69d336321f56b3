//! From the text of a glob to its tokens.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{Class, Token, literal};
use crate::{Context, Error};

const MAX_LEN: usize = 4096;
const MAX_ALTERNATIVES: usize = 256;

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
pub(super) fn tokens(mut text: &str, context: Option<&Context>) -> Result<Vec<Token>, Error> {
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
