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
use agent_run_policy::exec::{HEAD_LEN, Outcome, Program};
use agent_run_policy::{Access, Action};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{FileType, Mode, OFlags, readlinkat};
use rustix::io::{Errno, Result, retry_on_intr};

use super::Reply;
use super::caller::Caller;
use super::lookup::{At, Found, MAX_LINKS, is_program};
use crate::{Actor, sys};

/// The kernel's limits on one argument, and on all of them.
const MAX_ARGUMENT: usize = 128 << 10;
const MAX_ARGUMENTS: usize = 6 << 20;

/// How often, and how long, a caller that something else traces is watched for its exec.
const GLANCE_EVERY: Duration = Duration::from_micros(100);
const GLANCES: usize = 2000;

/// What a process is running.
#[derive(PartialEq)]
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
            fd if at.path.as_os_str().is_empty() => format!("/dev/fd/{fd}").into(),
            fd => Path::new(&format!("/dev/fd/{fd}")).join(&at.path),
        };
        let outcome = self.judge_exec(at, file, called.as_os_str(), self.read_arguments(argv)?)?;
        let actor = self.actor();
        if outcome.judgement.blocks(self.broker.policy.audits()) || self.broker.exec_is_walled {
            return self.record_exec(actor, outcome).map(|()| Reply::Proceed);
        }

        (self.relieve)();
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
        let Some(change) = change else { return Ok(Reply::Sent) };
        match (change.code, change.status >> 8) {
            (libc::CLD_TRAPPED | libc::CLD_STOPPED, event) => {
                // The kernel takes no request for a thread whose id an exec has changed, until it is waited for.
                _ = sys::process::wait(Some(change.pid), libc::WSTOPPED | libc::WNOHANG);
                if event == libc::PTRACE_EVENT_EXEC {
                    self.verify(change.pid, actor, outcome);
                }
                if sys::process::detach(change.pid, if event == 0 { change.status } else { 0 })
                    .is_err()
                {
                    self.release_dead(change.pid);
                }
            }
            _ => self.release_dead(change.pid),
        }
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
            let now = layout();
            if now != before
                && self.image(process).is_ok_and(|(_, image)| {
                    !image.args.is_empty() || now.is_ok_and(|it| it.len() > 16)
                })
            {
                if !self.loaded_as_judged(process, &outcome) {
                    self.verify(process, actor, outcome);
                }
                break;
            }
            std::thread::sleep(GLANCE_EVERY);
        }
        Ok(Reply::Sent)
    }

    fn loaded_as_judged(&self, pid: Pid, judged: &Outcome) -> bool {
        let same = |(_, image): (Found, Image)| {
            image.file == judged.image.file() && image.args == judged.image.args
        };
        self.image(pid).is_ok_and(same)
    }

    /// Records the exec that has happened, and kills the process if that is not allowed.
    fn verify(&self, pid: Pid, actor: Actor, judged: Outcome) {
        let actual = || {
            let (file, image) = self.image(pid)?;
            let now = Caller { thread: pid, ..*self };
            now.judge_exec(&At::cwd(&image.file), file, image.file.as_os_str(), image.args)
        };
        let outcome = if self.loaded_as_judged(pid, &judged) { Ok(judged) } else { actual() };
        let loader = self.permit_mapped_files(pid, &actor);
        if loader.and(outcome).and_then(|outcome| self.record_exec(actor, outcome)).is_err() {
            _ = kill(pid, Signal::SIGKILL);
        }
    }

    /// A program names its own loader, which the kernel maps with no open that we could see.
    fn permit_mapped_files(&self, pid: Pid, actor: &Actor) -> Result<()> {
        let maps = self.broker.read_proc(pid, "maps")?;
        let lines = maps.split(|byte| *byte == b'\n');
        let mut names: Vec<_> = lines
            .filter_map(|line| Some(&line[line.iter().position(|byte| *byte == b'/')?..]))
            .collect();
        names.dedup();
        let files = &self.broker.policy.files;
        for name in names {
            let path = Path::new(OsStr::from_bytes(name.strip_suffix(DELETED).unwrap_or(name)));
            let ruling = self.ruling(path, Access::Read, true);
            if ruling.blocks(self.broker.policy.audits()) {
                return self.decide_for(
                    actor.clone(),
                    Action::Exec,
                    name.into(),
                    files.explain(path, Access::Read, true, ruling),
                );
            }
        }
        Ok(())
    }

    fn image(&self, pid: Pid) -> Result<(Found, Image)> {
        let file = rustix::fs::openat(
            &self.broker.proc,
            format!("{pid}/exe"),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let file = self.broker.describe(file, true)?;
        let line = self.broker.read_proc(pid, "cmdline")?;
        let args = line.strip_suffix(&[0]).unwrap_or(&line).split(|byte| *byte == 0).skip(1);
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
        let mut first = Some(file);
        let look = |path: &OsStr| match first.take() {
            Some(file) => Ok(self.program(at, &file)),
            None => self
                .find(&At::cwd(path), true)
                .map(|file| self.program(&At::cwd(path), &file))
                .map_err(Errno::from),
        };
        self.broker.policy.exec.judge(called, args, &self.broker.policy.files, look)
    }

    fn program(&self, at: &At, file: &Found) -> Program {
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

        let mut head = Vec::with_capacity(HEAD_LEN);
        // What a denied file says must not come out as the name of its interpreter.
        if is_program(&file.stat)
            && !self.ruling(&file.path, Access::Read, true).blocks(self.broker.policy.audits())
        {
            _ = self
                .broker
                .reopen(file, OFlags::RDONLY)
                .and_then(|fd| rustix::io::read(fd, rustix::buffer::spare_capacity(&mut head)));
        }
        Program { paths, head }
    }

    /// All but the first.
    fn read_arguments(&self, argv: u64) -> Result<Vec<OsString>> {
        let (mut args, mut size) = (Vec::new(), 0);
        for index in (0..).take_while(|_| argv != 0) {
            let [pointer] = self.read_words(argv.wrapping_add(8 * index))?;
            if pointer == 0 {
                break;
            }
            let arg = self.read_string(pointer as u64, MAX_ARGUMENT, Errno::TOOBIG)?;
            size += arg.len() + 9;
            if size > MAX_ARGUMENTS {
                return Err(Errno::TOOBIG);
            }
            args.extend((index > 0).then_some(arg));
        }
        Ok(args)
    }
}
