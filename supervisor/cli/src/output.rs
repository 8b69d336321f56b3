//! Writing to standard output. Every line is made inert first, whoever chose its text.

use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use agent_run_policy::{is_unsafe, printable};

pub struct Output(BufWriter<StdoutLock<'static>>);

impl Output {
    pub fn new() -> Output {
        Output(BufWriter::new(io::stdout().lock()))
    }

    pub fn line(&mut self, text: impl AsRef<str>) -> io::Result<()> {
        writeln!(self.0, "{}", printable(text.as_ref().trim_end()))
    }

    pub fn json(&mut self, value: &serde_json::Value) -> io::Result<()> {
        // JSON leaves some characters bare that a terminal would obey.
        for piece in value.to_string().split_inclusive(is_unsafe) {
            match piece.chars().next_back().filter(|last| is_unsafe(*last)) {
                Some(last) => write!(
                    self.0,
                    "{}\\u{:04x}",
                    &piece[..piece.len() - last.len_utf8()],
                    u32::from(last)
                )?,
                None => self.0.write_all(piece.as_bytes())?,
            }
        }
        writeln!(self.0)
    }

    /// Flushes, and gives the status for a yes or a no.
    pub fn finish(mut self, yes: bool) -> anyhow::Result<i32> {
        self.0.flush()?;
        Ok(i32::from(!yes))
    }
}

/// Whether standard error may have colour.
pub fn colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}

/// The lines that explain a verdict, to go beneath it.
pub fn explanation(rule: &str, reason: &str, fix: Option<&str>) -> Vec<String> {
    let fixes = fix.into_iter().flat_map(str::lines).map(|line| format!("to allow it: {line}"));
    std::iter::once(format!("{rule}: {reason}")).chain(fixes).collect()
}

pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
