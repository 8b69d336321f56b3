//! `execve`, the one call that the broker cannot make for the caller.
//!
//! It is judged first, so that a denial is an ordinary error. Then the kernel reads the arguments
//! again, and they may have changed. So the broker traces the caller through the call, and judges
//! what was really loaded before its first instruction runs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_run_matcher::event::DELETED;
use agent_run_policy::exec::{HEAD_LEN, Invocation, Outcome, Program};
use agent_run_policy::{Access, Action, Judgement};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{FileType, OFlags, readlinkat};
use rustix::io::{Errno, Result, retry_on_intr};

use super::caller::Caller;
use super::lookup::{At, Found, MAX_LINKS, is_program};
use super::{Reply, arguments, elf};
use crate::sys::process::Change;
use crate::{Actor, sys};

/// How often, and how long, a caller that something else traces is watched for its exec.
const GLANCE_EVERY: Duration = Duration::from_micros(100);
const GLANCES: usize = 2000;

/// What a process is running.
struct Image {
    file: PathBuf,
    args: Vec<OsString>,
}

impl Caller<'_> {
    pub fn exec(&self, at: &At, argv: u64, flags: i32) -> Result<Reply> {
        let file = self.find_with(at, flags).map_err(|miss| self.missed(Action::Exec, miss))?;
        match file.kind() {
            FileType::Symlink => return Err(Errno::LOOP),
            _ if !is_program(&file.stat) => return Err(Errno::ACCESS),
            _ => {}
        }
        // The name under which a script's interpreter is told to open it.
        let called = match at.directory {
            fd if fd == libc::AT_FDCWD || at.path.is_absolute() => at.path.clone(),
            fd if at.path.is_empty() => format!("/dev/fd/{fd}").into(),
            fd => Path::new(&format!("/dev/fd/{fd}")).join(&at.path),
        };
        let outcome =
            self.judge_exec(at, file, called.as_os_str(), arguments::read(self, argv)?)?;
        let actor = self.heir();
        // Whether the kernel itself applies every exec rule.
        let is_walled =
            self.broker.uses_ebpf && !self.policy.exec.needs_broker() && !self.policy.holds_reads();
        if outcome.judgement.blocks(self.policy.audits()) || is_walled {
            return self.record_exec(actor, outcome).map(|()| Reply::Proceed);
        }

        self.trigger(outcome.triggers, Action::Exec, &outcome.subject.line())?;
        (self.worker.relieve)();
        let held = self.broker.reaper.hold();
        let options = ptrace::Options::PTRACE_O_TRACEEXEC | ptrace::Options::PTRACE_O_EXITKILL;
        if ptrace::seize(self.thread, options).is_err() {
            drop(held);
            return self.exec_under_other_tracer(actor, outcome);
        }
        // So that a call which fails stops too. If the caller has died, the wait says so.
        _ = ptrace::interrupt(self.thread);
        _ = self.broker.listener.proceed(self.id);
        let change = retry_on_intr(|| {
            sys::process::wait(None, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT)
        })?;
        let Some(Change { pid, code, status }) = change else { return Ok(Reply::Sent) };
        let (stopped, event) =
            ([libc::CLD_TRAPPED, libc::CLD_STOPPED].contains(&code), status >> 8);
        // The kernel takes no request for a thread whose id an exec has changed, until it is waited for.
        _ = stopped.then(|| sys::process::wait(Some(pid), libc::WSTOPPED | libc::WNOHANG));
        let loaded =
            (stopped && event == libc::PTRACE_EVENT_EXEC).then(|| self.verify(pid, outcome));
        if !stopped || sys::process::detach(pid, if event == 0 { status } else { 0 }).is_err() {
            self.release_dead(pid);
        }
        // A violation waits for the reaper to pause or kill the run.
        drop(held);
        _ = loaded.map(|outcome| self.record_exec(actor, outcome));
        Ok(Reply::Sent)
    }

    /// A dead tracee's parent hears of it only once the tracer has. The command is ours to reap anyway.
    fn release_dead(&self, pid: Pid) {
        if pid != self.broker.reaper.command {
            _ = sys::process::wait(Some(pid), libc::WEXITED);
        }
    }

    /// A process has one tracer at most, so under a debugger the best that can be done is to look
    /// as soon as possible.
    fn exec_under_other_tracer(&self, actor: Actor, outcome: Outcome) -> Result<Reply> {
        let process = self.process()?;
        // Randomised at each exec.
        let layout = || self.broker.read_proc(process, "auxv");
        let before = layout();
        self.record_exec(actor.clone(), outcome.clone())?;
        self.broker.listener.proceed(self.id)?;
        for _ in 0..GLANCES {
            // It is still empty while the new program is being mapped.
            if layout().is_ok_and(|now| now.len() > 16 && Ok(now) != before) {
                let loaded = self.verify(process, outcome.clone());
                if loaded.judgement != outcome.judgement {
                    _ = self.record_exec(actor, loaded);
                }
                break;
            }
            std::thread::sleep(GLANCE_EVERY);
        }
        Ok(Reply::Sent)
    }

    /// Judges what `pid` has really loaded, and kills it if that is not allowed.
    fn verify(&self, pid: Pid, judged: Outcome) -> Outcome {
        let actual = || {
            let (file, image) = self.image(pid)?;
            let mut outcome =
                match image.file == judged.image.file() && image.args == judged.image.args {
                    true => judged.clone(),
                    false => Caller { thread: pid, ..*self }.judge_exec(
                        &At::cwd(&image.file),
                        file,
                        image.file.as_os_str(),
                        image.args,
                    )?,
                };
            let maps = self.broker.read_proc(pid, "maps")?;
            let names = maps
                .split(|byte| *byte == b'\n')
                .filter_map(|line| Some(&line[line.iter().position(|byte| *byte == b'/')?..]));
            self.judge_loaders(
                names
                    .map(|name| OsStr::from_bytes(name.trim_suffix(DELETED)).into())
                    .filter(|path| *path != image.file),
                &mut outcome,
            );
            Ok::<_, Errno>(outcome)
        };
        let outcome = match actual() {
            Ok(outcome) if outcome.triggers & !judged.triggers != 0 => Outcome {
                judgement: Judgement::wall("it was swapped for a program that sets off [[after]]"),
                ..outcome
            },
            Ok(outcome) => outcome,
            // Only a process that is dying has no program.
            Err(Errno::NOENT | Errno::SRCH) if self.image(pid).is_err() => return judged,
            Err(_) => {
                Outcome { judgement: Judgement::wall("what was loaded cannot be judged"), ..judged }
            }
        };
        if !outcome.judgement.blocks(self.policy.audits()) {
            return outcome;
        }
        _ = kill(pid, Signal::SIGKILL);
        // It is too late to ask.
        Outcome { judgement: Judgement { asks: false, ..outcome.judgement }, ..outcome }
    }

    /// A program names its own loader, which the kernel maps with no open that we could see.
    fn judge_loaders(&self, mut paths: impl Iterator<Item = PathBuf>, outcome: &mut Outcome) {
        let policy = self.policy;
        let denial = |path: PathBuf| {
            Some((self.ruling(&path, Access::Read, true), path))
                .filter(|(ruling, _)| ruling.blocks(policy.audits()))
        };
        if let Some((ruling, path)) =
            paths.find_map(denial).filter(|_| !outcome.judgement.blocks(policy.audits()))
        {
            outcome.judgement =
                Judgement { asks: false, ..policy.explain(&path, Access::Read, true, ruling) };
            outcome.subject = Invocation { paths: vec![path], args: Vec::new() };
        }
    }

    fn image(&self, pid: Pid) -> Result<(Found, Image)> {
        let file = self.broker.executable(pid)?;
        let line = self.broker.read_proc(pid, "cmdline")?;
        let args = line.trim_suffix(&[0]).split(|byte| *byte == 0).skip(1);
        let image = Image {
            file: file.path.clone(),
            args: args.map(|arg| OsStr::from_bytes(arg).into()).collect(),
        };
        Ok((file, image))
    }

    fn record_exec(&self, actor: Actor, outcome: Outcome) -> Result<()> {
        self.decide_for(actor, Action::Exec, outcome.subject.line(), outcome.judgement)
    }

    fn judge_exec(
        &self,
        at: &At,
        file: Found,
        called: &OsStr,
        args: Vec<OsString>,
    ) -> Result<Outcome> {
        let (mut first, mut loaders) = (Some(file), Vec::new());
        let look = |path: &OsStr| {
            let (at, file) = match first.take() {
                Some(file) => (at.clone(), file),
                None => (At::cwd(path), self.find(&At::cwd(path), true)?),
            };
            let (head, loader) = self.read_program(&file).unwrap_or_default();
            loaders
                .extend(loader.and_then(|it| self.find(&At::cwd(it), true).ok()).map(|it| it.path));
            Ok::<_, Errno>(Program { paths: self.names(&at, &file), head })
        };
        let mut outcome = self.policy.exec.judge(called, args, &self.policy.files, look)?;
        if outcome.judgement.asks && self.asking.covers(Action::Exec, &outcome.subject.line()) {
            outcome.judgement = outcome.judgement.approved();
        }
        self.judge_loaders(loaders.into_iter(), &mut outcome);
        Ok(outcome)
    }

    /// A program's first bytes, and the loader that it asks for.
    fn read_program(&self, file: &Found) -> Option<(Vec<u8>, Option<PathBuf>)> {
        // What a denied file says must not come out as the name of its interpreter.
        if !is_program(&file.stat)
            || self.ruling(&file.path, Access::Read, true).blocks(self.policy.audits())
        {
            return None;
        }
        let file = self.broker.reopen(file, OFlags::RDONLY).ok()?;
        let head = elf::read_at(&file, 0, HEAD_LEN)?;
        let loader = elf::loader(&file, &head);
        Some((head, loader))
    }

    /// The symlinks that a program is called through, then the file itself.
    fn names(&self, at: &At, file: &Found) -> Vec<PathBuf> {
        let (mut paths, mut at) = (Vec::new(), at.clone());
        while paths.len() < MAX_LINKS && at.path != file.path {
            let Some(link) = self
                .find(&at, false)
                .ok()
                .filter(|it| it.kind() == FileType::Symlink && !it.path.starts_with("/proc"))
            else {
                break;
            };
            let Ok(target) = readlinkat(&link.fd, "", Vec::new()) else { break };
            at = At::cwd(link.path.with_file_name(OsStr::from_bytes(target.as_bytes())));
            paths.push(link.path);
        }
        paths.push(file.path.clone());
        paths
    }
}
