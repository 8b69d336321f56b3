//! Git's settings files.
//!
//! A difference between this parser and git's would let a setting past unseen, so it accepts only
//! text that has one reading and refuses the rest.

use std::iter::Peekable;
use std::str::Chars;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// In lower case.
    pub section: String,
    pub subsection: Option<String>,
    /// In lower case.
    pub name: String,
    /// `None` for a name that stands alone, which means true.
    pub value: Option<String>,
}

impl Setting {
    pub fn is(&self, section: &str, name: &str) -> bool {
        self.section == section && self.subsection.is_none() && self.name == name
    }

    pub fn text(&self) -> &str {
        self.value.as_deref().unwrap_or("true")
    }

    pub fn key(&self) -> String {
        let parts = [Some(&self.section), self.subsection.as_ref(), Some(&self.name)];
        parts.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(".")
    }

    /// The setting as a file of its own.
    pub fn render(&self) -> String {
        let quote = |text: &str| {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
        };
        let subsection = self.subsection.as_deref().map_or_default(|it| format!(" {}", quote(it)));
        format!("[{}{subsection}]\n\t{} = {}\n", self.section, self.name, quote(self.text()))
    }
}

type Input<'a> = Peekable<Chars<'a>>;

/// The settings in `bytes`, in order, or `None` if they are not plainly a settings file.
pub fn parse(bytes: &[u8]) -> Option<Vec<Setting>> {
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    if text.contains(|c: char| c.is_ascii_control() && c != '\n' && c != '\t') {
        return None;
    }
    let mut input = text.trim_prefix('\u{feff}').chars().peekable();
    let (mut settings, mut header) = (Vec::new(), None);
    while let Some(&c) = input.peek() {
        match c {
            ' ' | '\t' | '\n' => _ = input.next(),
            '#' | ';' => _ = input.find(|c| *c == '\n'),
            '[' => header = Some(section(&mut input)?),
            c if c.is_ascii_alphabetic() => {
                let (section, subsection) = header.clone()?;
                let name = word(&mut input, "-");
                skip_blanks(&mut input);
                let value = match input.next() {
                    None | Some('\n') => None,
                    Some('=') => Some(value(&mut input)?),
                    Some(_) => return None,
                };
                settings.push(Setting { section, subsection, name, value });
            }
            _ => return None,
        }
    }
    Some(settings)
}

fn word(input: &mut Input, extra: &str) -> String {
    let next = || input.next_if(|c| c.is_ascii_alphanumeric() || extra.contains(*c));
    std::iter::from_fn(next).map(|c| c.to_ascii_lowercase()).collect()
}

fn skip_blanks(input: &mut Input) -> bool {
    std::iter::from_fn(|| input.next_if(|c| matches!(c, ' ' | '\t'))).count() > 0
}

fn section(input: &mut Input) -> Option<(String, Option<String>)> {
    input.next();
    let name = Some(word(input, "-.")).filter(|name| !name.is_empty())?;
    if input.next_if_eq(&']').is_some() {
        return Some(
            name.split_once('.').map_or((name.clone(), None), |(section, rest)| {
                (section.into(), Some(rest.into()))
            }),
        );
    }
    if name.contains('.') || !skip_blanks(input) || input.next()? != '"' {
        return None;
    }
    let mut subsection = String::new();
    loop {
        match input.next().filter(|c| *c != '\n')? {
            '"' => return (input.next()? == ']').then_some((name, Some(subsection))),
            '\\' => subsection.push(input.next().filter(|c| *c != '\n')?),
            c => subsection.push(c),
        }
    }
}

fn value(input: &mut Input) -> Option<String> {
    let (mut out, mut blanks, mut quoted) = (String::new(), String::new(), false);
    loop {
        match input.next().unwrap_or('\n') {
            '\n' => return (!quoted).then_some(out),
            '#' | ';' if !quoted => {
                input.find(|c| *c == '\n');
                return Some(out);
            }
            c @ (' ' | '\t') if !quoted => blanks.extend((!out.is_empty()).then_some(c)),
            c => {
                out.extend(blanks.drain(..));
                match c {
                    '"' => quoted = !quoted,
                    '\\' => match input.next()? {
                        '\n' => {}
                        'n' => out.push('\n'),
                        't' => out.push('\t'),
                        c @ ('\\' | '"') => out.push(c),
                        _ => return None,
                    },
                    c => out.push(c),
                }
            }
        }
    }
}
