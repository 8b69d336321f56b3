//! Answering what the run asks about its own policy and denials. Nothing here changes the run.

use std::collections::VecDeque;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use agent_run_policy::inside::{Denial, Inquiry, Reply};
use agent_run_policy::{Action as Judged, Judgement, lock};
use agent_run_recorder::{Action, Detail, text};
use agent_run_sandbox::Actor;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::observer::Observer;

const MAX_DENIALS: usize = 20;
const MAX_TARGET: usize = 500;
const MAX_INQUIRY: u64 = 256 << 10;
const MAX_AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(10);

/// The latest denials, oldest first.
#[derive(Default)]
pub struct Recent(VecDeque<Remembered>);

struct Remembered {
    action: Action,
    target: Vec<u8>,
    judgement: Judgement,
    told: bool,
}

impl Observer {
    pub fn remember(&self, action: Action, target: &[u8], judgement: &Judgement) {
        if judgement.allowed || !judgement.blocks(self.policy().audits()) {
            return;
        }
        let Recent(denials) = &mut *lock(&self.recent);
        denials.retain(|it| it.action != action || it.target != target);
        if denials.len() == MAX_DENIALS {
            denials.pop_front();
        }
        let (target, judgement) = (target.into(), judgement.clone());
        denials.push_back(Remembered { action, target, judgement, told: false });
    }

    pub fn remember_absence(&self, action: Judged, path: &Path) {
        if let Some(judgement) = self.policy().explain_absence(action, path) {
            self.remember(action.into(), path.as_os_str().as_bytes(), &judgement);
        }
    }

    pub async fn answer_inquiries(self: Arc<Self>, listener: UnixListener) {
        let accept = || async { Ok(self.clone().converse(listener.accept().await?.0)) };
        agent_run_gateway::serve_each(MAX_AT_ONCE, PATIENCE, accept).await
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(MAX_INQUIRY)).read_until(b'\n', &mut line).await?;
        let reply = match serde_json::from_slice(&line) {
            Ok(inquiry) => self.reply(inquiry),
            Err(_) => Reply::Failed("the question is malformed, or too long".into()),
        };
        stream.write_all(&serde_json::to_vec(&reply)?).await
    }

    /// All is redacted as it is for the record.
    fn reply(&self, inquiry: Inquiry) -> Reply {
        let policy = self.policy();
        let clean = |written: &str| text(&self.redact_line(written.as_bytes()));
        match inquiry {
            Inquiry::May(subject) => match policy.answer_inside(&subject) {
                Reply::Judged { mut judgement, audits } => {
                    judgement.reason = clean(&judgement.reason);
                    judgement.fix.take_if(|fix| clean(fix) != *fix);
                    Reply::Judged { judgement, audits }
                }
                other => other,
            },
            Inquiry::Rules => {
                let mut rules = policy.shown_inside();
                rules.iter_mut().for_each(|it| it.entry = clean(&it.entry));
                Reply::Rules { audits: policy.audits(), rules }
            }
            Inquiry::Denials { untold } => {
                let Recent(denials) = &mut *lock(&self.recent);
                let wanted = denials.iter_mut().filter(|it| !(untold && it.told));
                let tell = |it: &mut Remembered| {
                    it.told |= untold;
                    self.denial(it)
                };
                Reply::Denials(wanted.map(tell).collect())
            }
        }
    }

    fn denial(&self, Remembered { action, target, judgement, .. }: &Remembered) -> Denial {
        let mut event =
            self.event(&Actor::default(), *action, target, judgement.clone(), Detail::default());
        if event.target.len() > MAX_TARGET {
            event.target.replace_range(event.target.floor_char_boundary(MAX_TARGET).., "...");
        }
        let (action, fix) = (action.to_string(), event.fix.filter(|it| it.len() <= 2 * MAX_TARGET));
        Denial { action, target: event.target, rule: event.rule, reason: event.reason, fix }
    }
}
