//! Questions on the run's own terminal.
//!
//! Nothing that the agent can draw is to be trusted, and a prompt that appeared by itself could catch
//! keys that were meant for something else. So a question only rings, and the person calls up the
//! prompt with a key that the agent never gets. Until it closes, the agent's output waits.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use agent_run_daemon::protocol::{Answer, Question};
use agent_run_policy::printable;
use rustix::time::{ClockId, clock_gettime};

use crate::approvals::summary;
use crate::control::user_name;
use crate::observer::Observer;

/// Ctrl-], as a plain terminal sends it, and under the two protocols that programs can turn on.
const ATTENTION: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];

/// Undoes what could make our text unreadable: a sequence left open, colours, another character set,
/// margins and origin mode. Then plain keys, and an empty screen.
const TAKE_SCREEN: &str =
    "\x18\x1b[0m\x1b(B\x0f\x1b[?6l\x1b[r\x1b[?7h\x1b[?2026l\x1b[>0u\x1b[H\x1b[2J";
const GIVE_KEYS_BACK: &str = "\x1b[<u";
const ALTERNATE_SCREEN: &str = "\x1b[?1049h";
const NORMAL_SCREEN: &str = "\x1b[?1049l";
const SET_TITLE: &str = "\x1b[22;0t\x1b]2;agent-run has a question: press Ctrl-]\x07";
const RESTORE_TITLE: &str = "\x1b[23;0t";

const MOST_PER_READ: Duration = Duration::from_millis(10);

const CHOICES: [(u8, Answer, &str); 4] = [
    (b'y', Answer::Once, "yes, once"),
    (b'r', Answer::Run, "yes, for the rest of this run"),
    (b'a', Answer::Always, "always"),
    (b'n', Answer::No, "no"),
];

pub struct Prompt {
    observer: Arc<Observer>,
    /// The agent's screen, to put back afterwards.
    model: vt100::Parser,
    is_open: bool,
    /// An answer counts for this alone.
    shown: Option<Question>,
    choice: Option<(Answer, &'static str)>,
    has_title: bool,
}

/// The methods that return bytes return what to write to the user's terminal.
impl Prompt {
    pub fn new(observer: Arc<Observer>) -> Prompt {
        Prompt {
            observer,
            model: vt100::Parser::default(),
            is_open: false,
            shown: None,
            choice: None,
            has_title: false,
        }
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn is_full_screen(&self) -> bool {
        self.model.screen().alternate_screen()
    }

    /// A few bytes can ask for millions of cells. The model then misses the rest, and keys, signals
    /// and limits are not held up.
    pub fn overhear(&mut self, output: &[u8]) {
        let spent =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let enough = spent() + MOST_PER_READ;
        for piece in output.chunks(128).take_while(|_| spent() < enough) {
            self.model.process(piece);
        }
    }

    pub fn resize(&mut self, rows: u16, columns: u16) {
        let bounded = |size: u16| NonZeroU16::MIN.saturating_add(size.clamp(2, 1000) - 1);
        self.model.set_size(bounded(rows), bounded(columns));
    }

    /// `by_lines`: the agent only prints, so that one more line disturbs nothing.
    pub fn announce(&mut self, question: &Question, by_lines: bool) -> Vec<u8> {
        let title = if std::mem::replace(&mut self.has_title, true) { "" } else { SET_TITLE };
        let line = match by_lines && !self.is_open && !self.is_full_screen() {
            true => {
                format!("\r\nagent-run: {:.200}; press Ctrl-] to answer\r\n", summary(question))
            }
            false => String::new(),
        };
        format!("{title}\x07{line}").into()
    }

    /// Some question has been answered elsewhere, or has run out.
    pub fn settled(&mut self) -> Vec<u8> {
        let questions = self.observer.approvals.questions();
        let is_stale =
            self.shown.as_ref().is_some_and(|shown| questions.iter().all(|it| it.id != shown.id));
        let mut out = if is_stale {
            self.draw("That question is no longer waiting.", false)
        } else {
            Vec::new()
        };
        if questions.is_empty() && std::mem::take(&mut self.has_title) {
            out.extend(RESTORE_TITLE.bytes());
        }
        out
    }

    /// `None` if the keys are the agent's.
    pub fn keys(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        if !self.is_open {
            self.is_open = ATTENTION.contains(&keys);
            let screen = if self.is_full_screen() { "" } else { ALTERNATE_SCREEN };
            return self
                .is_open
                .then(|| [screen.into(), TAKE_SCREEN.into(), self.draw("", true)].concat());
        }
        // What comes in a burst is a paste, or the terminal's answer to something that the agent asked it.
        let &[key] = keys else { return Some(Vec::new()) };
        let chosen = CHOICES.iter().find(|(letter, ..)| *letter == key.to_ascii_lowercase());
        Some(match (key, chosen, self.shown.clone(), self.choice) {
            (b'\r' | b'\n', _, Some(question), Some((answer, _))) => self.answer(&question, answer),
            (_, Some(&(_, answer, meaning)), Some(_), _) => {
                self.choice = Some((answer, meaning));
                format!("\r\x1b[K> {meaning}: press Enter").into()
            }
            (0x1b | 0x03 | 0x1d | b'q', ..) | (_, _, None, _) => self.close(),
            _ => Vec::new(),
        })
    }

    fn answer(&mut self, question: &Question, answer: Answer) -> Vec<u8> {
        let by = user_name(rustix::process::getuid().as_raw());
        match self.observer.answer(&question.id, answer, &by) {
            Ok(_) if self.observer.approvals.questions().is_empty() => self.close(),
            Ok(note) => self.draw(&note.unwrap_or_default(), true),
            Err(error) => self.draw(&format!("{error:#}"), true),
        }
    }

    /// `next`: whether to go on to the question that has waited longest.
    fn draw(&mut self, remark: &str, next: bool) -> Vec<u8> {
        self.choice = None;
        self.shown = self.observer.approvals.questions().into_iter().next().filter(|_| next);
        let mut lines = vec!["agent-run".into(), String::new()];
        lines.extend(
            Some(remark)
                .filter(|it| !it.is_empty())
                .into_iter()
                .flat_map(|it| [it.into(), String::new()]),
        );
        match &self.shown {
            None if next => lines.push("No question is waiting. Press any key.".into()),
            None => lines.push("Press any key.".into()),
            Some(question) => {
                lines.extend([
                    summary(question),
                    format!("    {}: {}", question.rule, question.reason),
                    String::new(),
                ]);
                for (letter, answer, meaning) in CHOICES {
                    let added = question
                        .always
                        .as_ref()
                        .map(|lines| format!(", by adding {}", lines.replace('\n', "; ")));
                    let added = if answer == Answer::Always { added } else { Some(String::new()) };
                    lines.extend(
                        added.map(|added| format!("  {}  {meaning}{added}", char::from(letter))),
                    );
                }
                lines.extend(["  q  later".into(), String::new(), "> ".into()]);
            }
        }
        let lines: Vec<_> = lines.iter().map(printable).collect();
        format!("\x1b[H\x1b[2J{}", lines.join("\r\n")).into()
    }

    pub fn close(&mut self) -> Vec<u8> {
        if !std::mem::take(&mut self.is_open) {
            return Vec::new();
        }
        self.shown = None;
        let screen = if self.is_full_screen() {
            self.model.screen().contents_formatted()
        } else {
            NORMAL_SCREEN.into()
        };
        format!("{GIVE_KEYS_BACK}{screen}").into()
    }
}
