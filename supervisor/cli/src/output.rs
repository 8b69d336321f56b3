//! Writing to standard output. Every line is made inert first, whoever chose its text.

use std::io::ErrorKind::BrokenPipe;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use agent_run_policy::{is_unsafe, printable};

/// Whoever was reading has seen all that they wanted. Any other broken pipe is a failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct ReaderGone;

pub fn is_reader_gone(error: &anyhow::Error) -> bool {
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    inner.is_some_and(|it| it.is::<ReaderGone>())
}

fn mark(error: io::Error) -> io::Error {
    if error.kind() == BrokenPipe { io::Error::new(BrokenPipe, ReaderGone) } else { error }
}

struct Stdout(StdoutLock<'static>);

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(mark)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(mark)
    }
}

pub struct Output(BufWriter<Stdout>);

impl Output {
    pub fn new() -> Output {
        Output(BufWriter::new(Stdout(io::stdout().lock())))
    }

    pub fn line(&mut self, text: impl AsRef<str>) -> io::Result<()> {
        writeln!(self.0, "{}", printable(text.as_ref().trim_end()))
    }

    pub fn lines(&mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        lines.into_iter().try_for_each(|line| self.line(line))
    }

    /// A whole file of our own making, which is inert already.
    pub fn document(mut self, content: &[u8]) -> anyhow::Result<i32> {
        self.0.write_all(content)?;
        self.finish(true)
    }

    /// A line of someone's file, which keeps its tabs and the spaces at its end.
    pub fn source_line(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.0, "{}", text.split('\t').map(printable).collect::<Vec<_>>().join("\t"))
    }

    pub fn json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        // JSON leaves some characters bare that a terminal would obey.
        for piece in serde_json::to_string(value)?.split_inclusive(is_unsafe) {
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

    /// Rows in columns, of which the last may be of any width.
    pub fn table<const N: usize>(&mut self, rows: &[[String; N]]) -> io::Result<()> {
        let widths: [usize; N] = std::array::from_fn(|at| {
            rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0)
        });
        let line = |row: &[String; N]| {
            row.iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:0$}  ", width.min(200)))
                .collect::<String>()
        };
        self.lines(rows.iter().map(line))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    /// Flushes, and gives the status for a yes or a no.
    pub fn finish(mut self, yes: bool) -> anyhow::Result<i32> {
        self.0.flush()?;
        Ok(i32::from(!yes))
    }
}

/// Says something on standard error. That it is closed is no failure.
pub fn tell(lines: &[String]) {
    _ = io::stderr()
        .write_all(lines.iter().map(|line| printable(line) + "\n").collect::<String>().as_bytes());
}

/// A number of bytes, to about three figures.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4) as usize;
    let scaled = bytes as f64 / (1_u64 << (10 * power)) as f64;
    let decimals = usize::from(power > 0 && scaled < 100.0);
    format!("{scaled:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// Whether standard error may have colour.
pub fn colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}

/// The lines that explain a verdict, to go beneath it.
pub fn explanation(indent: usize, rule: &str, reason: &str, fix: Option<&str>) -> Vec<String> {
    let fixes = fix.into_iter().flat_map(str::lines).map(|line| format!("to allow it: {line}"));
    std::iter::once(format!("{rule}: {reason}"))
        .chain(fixes)
        .map(|line| format!("{:indent$}{line}", ""))
        .collect()
}

pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
