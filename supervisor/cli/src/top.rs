//! `agent-run top`

use std::collections::{HashMap, VecDeque};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use agent_run_daemon::protocol::{Answer, Obeyed, Order, Question};
use agent_run_policy::printable;
use agent_run_recorder::{Filter, Recorded, Run, Verdict};
use anyhow::{Result, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};

use crate::args::Options;
use crate::control::{COLUMNS, clock, row, survey};
use crate::log::text;
use crate::source::Source;

const REFRESH: Duration = Duration::from_millis(500);
const MAX_EVENTS: usize = 200;
const KEYS: &str = "↑↓ choose  p pause  c continue  l reload  k kill  │  y once  r this run  a always  n no  │  q quit";

#[derive(Default)]
struct Top {
    live: Vec<(Run, Obeyed)>,
    /// By id, so that a run which starts or ends moves no other under the cursor.
    chosen: Option<String>,
    /// Processor time at the last look, and the share of a core since the one before.
    load: HashMap<String, (Instant, f64, f64)>,
    events: VecDeque<Recorded>,
    after: i64,
    /// An order that waits for Enter, with its run and what it will do.
    armed: Option<(String, Order, String)>,
    remark: String,
}

pub fn top(options: &Options) -> Result<i32> {
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal; `agent-run ps` prints the same once"
    );
    let mut source = Source::open(options)?;
    let mut terminal = ratatui::try_init()?;
    let mut watch = || {
        let (mut top, since) = (Top::default(), Timestamp::now() - Duration::from_secs(60));
        loop {
            top.refresh(options, &mut source, since)?;
            terminal.draw(|frame| top.draw(frame))?;
            if !event::poll(REFRESH)? {
                continue;
            }
            match event::read()? {
                Event::Key(key)
                    if key.code == KeyCode::Char('q')
                        || key.modifiers.contains(KeyModifiers::CONTROL) =>
                {
                    return Ok(0);
                }
                Event::Key(key) => top.press(key.code, &mut source),
                _ => {}
            }
        }
    };
    let outcome = watch();
    ratatui::restore();
    outcome
}

impl Top {
    fn refresh(&mut self, options: &Options, source: &mut Source, since: Timestamp) -> Result<()> {
        self.live = survey(options, source)?;
        let (now, before) = (Instant::now(), std::mem::take(&mut self.load));
        for (run, Obeyed { usage, .. }) in &self.live {
            let load = match before.get(&run.start.id) {
                Some(&recent @ (at, ..)) if now - at < REFRESH / 2 => recent,
                Some((at, used, _)) => (
                    now,
                    usage.cpu_seconds,
                    (usage.cpu_seconds - used).max(0.0) / (now - *at).as_secs_f64(),
                ),
                None => (now, usage.cpu_seconds, 0.0),
            };
            self.load.insert(run.start.id.clone(), load);
        }
        if self.position().is_none() {
            self.chosen = self.live.first().map(|(run, _)| run.start.id.clone());
        }
        self.after = source.events(
            &Filter { since: Some(since), after: self.after, ..crate::select::whose(options)? },
            |event| {
                self.events.push_back(event);
                self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
                Ok(())
            },
        )?;
        Ok(())
    }

    fn position(&self) -> Option<usize> {
        self.live.iter().position(|(run, _)| Some(&run.start.id) == self.chosen.as_ref())
    }

    /// The chosen run's first, then the others'.
    fn questions(&self) -> Vec<&Question> {
        let mut questions: Vec<_> =
            self.live.iter().flat_map(|(_, status)| &status.questions).collect();
        questions.sort_by_key(|it| Some(&it.run) != self.chosen.as_ref());
        questions
    }

    fn press(&mut self, key: KeyCode, source: &mut Source) {
        let (armed, chosen) = (self.armed.take(), self.chosen.clone());
        let on_run = |order, what: &str| {
            chosen.clone().map(|run| (run.clone(), order, format!("{what} run {run}")))
        };
        let on_question = |answer, what: &str| {
            let Question { id, run, action, target, .. } = *self.questions().first()?;
            Some((
                run.clone(),
                Order::Answer { question: id.clone(), answer },
                format!("{what} {id}: {action} {target}"),
            ))
        };
        let (at_once, next) = match key {
            KeyCode::Enter => (armed, None),
            KeyCode::Char('p') => (on_run(Order::Pause, "pause"), None),
            KeyCode::Char('c') => (on_run(Order::Resume, "resume"), None),
            KeyCode::Char('l') => (None, on_run(Order::Reload, "reload")),
            KeyCode::Char('k') => (None, on_run(Order::Kill, "kill")),
            KeyCode::Char('y') => (None, on_question(Answer::Once, "approve once")),
            KeyCode::Char('r') => (None, on_question(Answer::Run, "approve for this run")),
            KeyCode::Char('a') => (None, on_question(Answer::Always, "approve always")),
            KeyCode::Char('n') => (None, on_question(Answer::No, "reject")),
            KeyCode::Up | KeyCode::Down => {
                let at = self
                    .position()
                    .unwrap_or(0)
                    .saturating_add_signed(if key == KeyCode::Up { -1 } else { 1 });
                self.chosen = self.live.get(at).map(|(run, _)| run.start.id.clone()).or(chosen);
                (None, None)
            }
            _ => (None, None),
        };
        self.armed = next;
        self.remark =
            at_once.map_or_default(|(run, order, what)| match source.order(&run, &order) {
                Ok(obeyed) => obeyed.note.unwrap_or(format!("done: {what}")),
                Err(error) => format!("cannot {what}: {error:#}"),
            });
    }

    fn draw(&self, frame: &mut Frame) {
        let questions = self.questions();
        let asking = if questions.is_empty() {
            0
        } else {
            (questions.len() as u16 + 5).min(frame.area().height / 3)
        };
        let listing = (self.live.len() as u16 + 1).min(frame.area().height / 3).max(2);
        let [runs, asked, events, bottom] = Layout::vertical([
            Constraint::Length(listing),
            Constraint::Length(asking),
            Constraint::Fill(1),
            Constraint::Length(3),
        ])
        .areas(frame.area());

        self.draw_runs(frame, runs);
        draw_questions(frame, asked, &questions);
        self.draw_events(frame, events);
        let said = match &self.armed {
            Some((.., what)) => format!("Enter to {what}"),
            None if self.remark.is_empty() => KEYS.into(),
            None => self.remark.clone(),
        };
        frame.render_widget(
            Paragraph::new(printable(said)).wrap(Wrap { trim: false }).block(titled(String::new())),
            bottom,
        );
    }

    fn draw_runs(&self, frame: &mut Frame, runs: Rect) {
        let rows = self.live.iter().map(|live| {
            let mut cells = row(live);
            cells[6] =
                format!("{:.0}%", 100.0 * self.load.get(&live.0.start.id).map_or(0.0, |it| it.2));
            Row::new(cells.map(printable))
        });
        let widths = [12, 12, 8, 7, 6, 5, 5, 9]
            .map(Constraint::Length)
            .into_iter()
            .chain([Constraint::Fill(1)]);
        let table = Table::new(rows, widths)
            .header(Row::new(COLUMNS).bold())
            .row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(
            table,
            runs,
            &mut TableState::new().with_selected(self.position()),
        );
    }

    fn draw_events(&self, frame: &mut Frame, events: Rect) {
        let (zone, room) = (TimeZone::system(), usize::from(events.height.saturating_sub(1)));
        let lines = self.events.iter().skip(self.events.len().saturating_sub(room)).map(|it| {
            let line = Line::from(printable(format!(
                "{:.6} {}",
                it.run,
                text::lines(&it.event, &zone)[0]
            )));
            if it.event.verdict == Verdict::Allow { line } else { line.bold() }
        });
        frame.render_widget(
            Paragraph::new(Vec::from_iter(lines)).block(titled("Events ".into())),
            events,
        );
    }
}

fn draw_questions(frame: &mut Frame, asked: Rect, questions: &[&Question]) {
    let lines = questions.iter().enumerate().map(|(at, it)| {
        let left = clock(it.expires.duration_since(Timestamp::now()).as_secs());
        let line = Line::from(printable(format!(
            "{} {left:>6} run {} {} asks to {} {}",
            it.id,
            it.run,
            it.program,
            it.verb(),
            it.target
        )));
        if at == 0 { line.bold() } else { line }
    });
    let asking = Paragraph::new(Vec::from_iter(lines)).wrap(Wrap { trim: false });
    frame.render_widget(asking.block(titled(format!("Questions ({}) ", questions.len()))), asked);
}

fn titled(title: String) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(title)
}
