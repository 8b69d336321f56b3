//! What is wrong with a policy, where, and what to do about it.

use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Report,
    Severity,
};

use crate::Origin;
use crate::text::{is_unsafe, printable};

/// The fault is quoted only if the lines around it are no longer than this.
const QUOTED: usize = 400;

#[derive(Debug, thiserror::Error)]
#[error("{}{message}", .origin.as_ref().map_or_default(|origin| format!("{origin}: ")))]
pub struct Error {
    pub message: String,
    pub help: Option<String>,
    pub origin: Option<Origin>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Error {
        Error { message: message.into(), help: None, origin: None }
    }

    pub fn help(self, help: impl Into<String>) -> Error {
        Error { help: Some(help.into()), ..self }
    }

    pub(crate) fn at(self, origin: &Origin) -> Error {
        Error { origin: self.origin.or_else(|| Some(origin.clone())), ..self }
    }

    /// The error as a terminal shows it, with the offending text underlined.
    pub fn render(&self, warning: bool, colour: bool) -> String {
        let mut diagnostic = MietteDiagnostic::new(printable(self.to_string()))
            .with_severity(if warning { Severity::Warning } else { Severity::Error });
        diagnostic.help = self.help.as_ref().map(printable);
        let report = match self.origin.as_ref().filter(|origin| is_quotable(origin)) {
            None => Report::new(diagnostic),
            Some(Origin { source, span }) => {
                // Replacements keep the length in bytes, so that the span still fits.
                let mut text = String::with_capacity(source.text.len());
                for c in source.text.chars() {
                    match c {
                        '\r' => text.push(' '),
                        '\n' | '\t' => text.push(c),
                        c if is_unsafe(c) => text.extend(std::iter::repeat_n('?', c.len_utf8())),
                        c => text.push(c),
                    }
                }
                Report::new(diagnostic.with_label(LabeledSpan::underline(span.clone())))
                    .with_source_code(NamedSource::new(printable(&source.name), text))
            }
        };
        let theme = if colour { GraphicalTheme::unicode() } else { GraphicalTheme::none() };
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        let mut out = String::new();
        // Writing to a string cannot fail.
        _ = handler.with_context_lines(1).render_report(&mut out, report.as_ref());
        out
    }
}

fn is_quotable(Origin { source, span }: &Origin) -> bool {
    let (before, after) = source.text.as_bytes().split_at(span.start.min(source.text.len()));
    let is_newline = |byte: &u8| *byte == b'\n';
    let mut around = before.rsplit(is_newline).take(2).chain(after.split(is_newline).take(2));
    span.len() <= QUOTED && around.all(|line| line.len() <= QUOTED)
}
