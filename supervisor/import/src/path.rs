//! Other programs' paths and globs, in our syntax.

use std::path::{Component, Path, PathBuf};

use agent_run_policy::Context;
use agent_run_policy::glob::{PathGlob, escape};

/// What is special in a foreign glob. Each has all that the one before has.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Syntax {
    /// `*`, `**` and `?`
    Stars,
    /// `[a-z]`
    Classes,
    /// `{a,b}`
    Braces,
}

/// Text that matches only itself.
pub fn literal(text: &str) -> String {
    // `escape` takes this character for a byte that it cannot spell, and makes a wildcard of it.
    let pieces = text.split(char::REPLACEMENT_CHARACTER).map(|it| escape(it.as_bytes()));
    pieces.collect::<Vec<_>>().join("\u{fffd}")
}

/// A path with all that is beneath it, as the original writes it: absolute, in `~`, or relative.
#[derive(Clone, PartialEq)]
pub struct Tree(String);

impl Tree {
    pub fn new(text: &str) -> Tree {
        let text = text.strip_suffix("/**").map_or(text, |it| if it.is_empty() { "/" } else { it });
        let names: Vec<_> = text.split('/').filter(|it| !matches!(*it, "" | ".")).collect();
        let start = match names.first() {
            _ if text.starts_with('/') => "/",
            None => ".",
            Some(&"~") if !text.starts_with('~') => "./",
            _ => "",
        };
        Tree(format!("{start}{}", names.join("/")))
    }

    /// `text`, which starts here unless it is absolute or in `~`.
    pub fn resolve(&self, text: &str) -> Tree {
        let is_anchored = text.starts_with('/') || text == "~" || text.starts_with("~/");
        if is_anchored { Tree::new(text) } else { self.join(text) }
    }

    pub fn join(&self, text: &str) -> Tree {
        Tree::new(&format!("{}/{text}", self.0))
    }

    pub fn is_root(&self) -> bool {
        self.0 == "/"
    }

    pub fn is_literal(&self) -> bool {
        !self.0.contains(['*', '?', '[', ']'])
    }

    /// Where it is now, if that can be told from its text.
    pub fn locate(&self, context: &Context) -> Option<PathBuf> {
        let path = Path::new(&self.0);
        let path = match path.strip_prefix("~") {
            Ok(rest) => context.home.join(rest),
            Err(_) => context.workspace.join(path),
        };
        let climbs = path.components().any(|it| it == Component::ParentDir);
        (self.is_literal() && !climbs).then_some(path)
    }

    /// An entry for just this tree, with no character taken for a wildcard.
    pub fn exactly(&self) -> String {
        let (start, rest) = self.split();
        format!("{start}{}", literal(rest))
    }

    /// An entry that matches all that the glob does, and perhaps more.
    pub fn at_least(&self, syntax: Syntax) -> Option<String> {
        self.convert(syntax).map(|(entry, _)| entry)
    }

    /// An entry that matches the same, and what is beneath that.
    pub fn at_most(&self, syntax: Syntax) -> Option<String> {
        self.convert(syntax).and_then(|(entry, is_same)| is_same.then_some(entry))
    }

    fn split(&self) -> (&str, &str) {
        self.0.split_at(usize::from(self.0 == "~" || self.0.starts_with("~/")))
    }

    fn convert(&self, syntax: Syntax) -> Option<(String, bool)> {
        let (start, mut rest) = self.split();
        let (mut entry, mut is_same) = (start.to_owned(), true);
        while let Some(c) = rest.chars().next() {
            let mut taken = c.len_utf8();
            let begins_name = entry.is_empty() || entry.ends_with('/');
            match c {
                '*' if rest.starts_with("**") => {
                    taken = rest.len() - rest.trim_start_matches('*').len();
                    let is_whole = matches!(rest[taken..].chars().next(), None | Some('/'));
                    is_same &= begins_name && is_whole;
                    if !begins_name {
                        // Against other text it crosses directories, all of which a `*` covers.
                        entry.push('*');
                        break;
                    }
                    entry += if is_whole { "**" } else { "**/*" };
                }
                '*' | '?' => entry.push(c),
                '[' if syntax >= Syntax::Classes && plain_class(rest).is_some() => {
                    taken = plain_class(rest)?;
                    entry += &rest[..taken];
                }
                // Programs disagree about escapes, and about whether `[!a]` matches a slash.
                '[' | '\\' if syntax >= Syntax::Classes => {
                    entry.extend((!entry.ends_with('*')).then_some('*'));
                    is_same = false;
                    break;
                }
                '{' | '}' if syntax >= Syntax::Braces => {
                    // An alternative must not get to say where the path starts.
                    entry += if entry.is_empty() { "./" } else { "" };
                    entry.push(c);
                }
                '!' | '~' if !entry.is_empty() => entry.push(c),
                _ => entry += &literal(&rest[..taken]),
            }
            rest = &rest[taken..];
        }
        let anywhere = Context { home: "/".into(), ..Context::default() };
        PathGlob::parse(&entry, &anywhere).ok().map(|_| (entry, is_same))
    }
}

/// The length of the `[a-z0-9]` with which `text` begins.
fn plain_class(text: &str) -> Option<usize> {
    let (members, _) = text[1..].split_once(']')?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (!members.is_empty() && members.bytes().all(is_plain)).then_some(members.len() + 2)
}

impl std::fmt::Display for Tree {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
