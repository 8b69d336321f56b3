//! Standing between an MCP client and the server that is the run's command, on standard input and
//! output.
//!
//! Each direction has a thread that blocks on its input. A message that has to wait, as for a person,
//! moves to a third, so that those behind it go on.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::Builder;
use std::time::Duration;

use agent_run_gateway::{MAX_MESSAGE, McpMessage, McpServer, Referee, TOO_LONG};
use agent_run_policy::lock;
use agent_run_sandbox::Actor;
use anyhow::Result;
use rustix::stdio;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::observer::Observer;

const BUFFER: usize = 64 << 10;

/// How long a client that does not read can keep a run from ending.
const DRAIN: Duration = Duration::from_secs(5);

/// Our ends of the pipes that the server gets, and the client's streams.
pub struct Taps {
    from_client: File,
    to_client: File,
    from_server: PipeReader,
    to_server: PipeWriter,
}

/// While this lives, our standard input and output are the server's ends, for a launch to inherit.
pub struct Diversion([OwnedFd; 2]);

impl Drop for Diversion {
    fn drop(&mut self) {
        _ = (stdio::dup2_stdin(&self.0[0]), stdio::dup2_stdout(&self.0[1]));
    }
}

/// What the threads share.
struct Switchboard {
    server: McpServer,
    to_client: Mutex<File>,
    waiting_room: Handle,
}

/// Each thread that has to be waited for says when it is done.
pub struct Relay {
    done: Receiver<()>,
    closing: oneshot::Sender<()>,
}

impl Taps {
    pub fn divert() -> io::Result<(Taps, Diversion)> {
        let copy = |stream: BorrowedFd| stream.try_clone_to_owned();
        let diversion = Diversion([copy(stdio::stdin())?, copy(stdio::stdout())?]);
        let (from_client, to_client) =
            (copy(stdio::stdin())?.into(), copy(stdio::stdout())?.into());
        let ((input, to_server), (from_server, output)) = (io::pipe()?, io::pipe()?);
        stdio::dup2_stdin(input.as_fd())?;
        stdio::dup2_stdout(output.as_fd())?;
        Ok((Taps { from_client, to_client, from_server, to_server }, diversion))
    }

    /// A server is known, from run to run, by its workspace and its `command`.
    pub fn relay(self, observer: &Arc<Observer>, command: &[OsString]) -> Result<Relay> {
        let Taps { from_client, to_client, from_server, to_server } = self;
        let witness = observer.witness(Actor { program: b"mcp".into(), ..Actor::default() });
        let place = format!("{:?} {command:?}", observer.policy().context.workspace);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let board = Arc::new(Switchboard {
            server: McpServer::new(Referee::new(observer.gateway(), witness), place, ""),
            to_client: to_client.into(),
            waiting_room: runtime.handle().clone(),
        });
        let (closing, closed) = oneshot::channel();
        let other = board.clone();
        // It may be waiting for the client when the run ends, and so is not waited for.
        Builder::new().spawn(move || other.pass_requests(from_client, to_server))?;
        let (answered, done) = channel();
        let emptied = answered.clone();
        Builder::new().spawn(move || {
            _ = board.pass_answers(from_server);
            answered.send(())
        })?;
        Builder::new().spawn(move || {
            _ = runtime.block_on(closed);
            drop(runtime);
            emptied.send(())
        })?;
        Ok(Relay { done, closing })
    }
}

impl Relay {
    /// Once the run has ended: delivers the server's last words, and withdraws what still waits.
    pub fn finish(self) {
        _ = self.done.recv_timeout(DRAIN);
        drop(self.closing);
        _ = self.done.recv_timeout(DRAIN);
    }
}

impl Switchboard {
    /// The server's input ends once the client's has, and no call waits.
    fn pass_requests(self: Arc<Self>, client: File, server: PipeWriter) -> io::Result<()> {
        let (server, mut waiting) =
            (Arc::new(Mutex::new(server)), Vec::<(Value, AbortHandle)>::new());
        self.each_line(client, |line| {
            match self.server.read(&line) {
                Ok(McpMessage::Call(call)) => {
                    let (board, server, id) = (self.clone(), server.clone(), call.id.clone());
                    let task = self.begin(async move {
                        match board.server.judge(&call).await {
                            Ok(()) => lock(&server).write_all(&line),
                            Err(refusal) if call.id.is_some() => board.say(&refusal),
                            Err(_) => Ok(()),
                        }
                    });
                    waiting.retain(|(_, task)| !task.is_finished());
                    waiting.extend(id.zip(task?));
                    return Ok(());
                }
                // An approval must not set off a call that the client has given up on.
                Ok(McpMessage::Cancel(id)) => {
                    waiting.iter().filter(|(it, _)| *it == id).for_each(|(_, task)| task.abort())
                }
                Ok(McpMessage::Other) => {}
                Err(error) => return self.say(&error),
            }
            lock(&server).write_all(&line)
        })
    }

    fn pass_answers(self: Arc<Self>, server: PipeReader) -> io::Result<()> {
        self.each_line(server, |line| {
            if !McpServer::may_list(&line) {
                return lock(&self.to_client).write_all(&line);
            }
            let board = self.clone();
            let vetting = async move {
                match board.server.vet(&line).await {
                    Some(replacement) => board.say(&replacement),
                    None => lock(&board.to_client).write_all(&line),
                }
            };
            self.begin(vetting).map(drop)
        })
    }

    fn each_line(
        &self,
        input: impl Read,
        mut pass: impl FnMut(Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut input, _timers) =
            (BufReader::with_capacity(BUFFER, input), self.waiting_room.enter());
        loop {
            let mut line = Vec::new();
            if input.by_ref().take(MAX_MESSAGE as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            if line.len() > MAX_MESSAGE && !line.ends_with(b"\n") {
                self.say(&self.server.unreadable(b"", TOO_LONG))?;
                input.skip_until(b'\n')?;
                continue;
            }
            // To JSON it is a space, and to Python's streams it begins another message.
            let inner = line.len().saturating_sub(2);
            line[..inner]
                .iter_mut()
                .for_each(|byte| *byte = if *byte == b'\r' { b' ' } else { *byte });
            pass(line)?;
        }
    }

    /// Does `work` here and now, unless it has to wait.
    fn begin(
        &self,
        work: impl Future<Output = io::Result<()>> + Send + 'static,
    ) -> io::Result<Option<AbortHandle>> {
        let mut work = Box::pin(work);
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(done) => done.map(|()| None),
            Poll::Pending => Ok(Some(self.waiting_room.spawn(work).abort_handle())),
        }
    }

    fn say(&self, message: &Value) -> io::Result<()> {
        lock(&self.to_client).write_all(format!("{message}\n").as_bytes())
    }
}
