//! JSON, a line at a time, on a Unix socket.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agent_run_policy::{DAEMON_RUNTIME, lock};
use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::{Message, Request, VERSION};

const LIVE: &str = "live";
const MAX_LINE: u64 = 16 << 20;
/// A longer request waits its turn, so that one user's many connections cannot each hold one.
const SMALL_LINE: u64 = 1 << 20;

pub fn socket_path() -> PathBuf {
    Path::new(DAEMON_RUNTIME).join("daemon.sock")
}

/// Where the supervisor of a run that no daemon keeps takes orders, for as long as this lives.
pub struct ControlSocket(PathBuf);

impl ControlSocket {
    pub fn bind(state: &Path, run: &str) -> io::Result<(ControlSocket, UnixListener)> {
        std::fs::create_dir_all(state.join(LIVE))?;
        let listener = at_control_socket(state, run, UnixListener::bind)?;
        Ok((ControlSocket(state.join(LIVE).join(run)), listener))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

/// By way of its directory's descriptor, since a socket's address holds only a short path.
fn at_control_socket<T>(
    state: &Path,
    run: &str,
    work: fn(String) -> io::Result<T>,
) -> io::Result<T> {
    let directory = std::fs::File::open(state.join(LIVE))?;
    work(format!("/proc/self/fd/{}/{run}", directory.as_raw_fd()))
}

/// The other side's answer was an error. Any other failure is the connection's.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

/// The other side of a connection, as the kernel vouches.
#[derive(Clone, Copy)]
pub struct Peer {
    pub pid: u32,
    pub uid: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope<R> {
    version: u32,
    request: R,
}

pub struct Wire {
    reader: BufReader<UnixStream>,
    writer: BufWriter<UnixStream>,
}

impl Wire {
    pub fn new(stream: UnixStream) -> io::Result<Wire> {
        Ok(Wire { reader: BufReader::new(stream.try_clone()?), writer: BufWriter::new(stream) })
    }

    /// `None` if no daemon is installed, or it has been stopped.
    pub fn to_daemon() -> Result<Option<Wire>> {
        let wire = match UnixStream::connect(socket_path()) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                return Ok(None);
            }
            stream => stream.and_then(Wire::new).context("cannot reach the daemon")?,
        };
        let is_roots = wire.peer()?.uid == 0;
        ensure!(is_roots, "{} is not root's, so it is not the daemon's", socket_path().display());
        Ok(Some(wire))
    }

    /// To the supervisor of a run that no daemon keeps.
    pub fn to_supervisor(state: &Path, run: &str) -> io::Result<Wire> {
        at_control_socket(state, run, UnixStream::connect).and_then(Wire::new)
    }

    pub fn stream(&self) -> &UnixStream {
        self.reader.get_ref()
    }

    /// Another handle on the connection, to write with.
    pub fn try_clone(&self) -> io::Result<Wire> {
        self.stream().try_clone().and_then(Wire::new)
    }

    pub fn peer(&self) -> io::Result<Peer> {
        let peer = nix::sys::socket::getsockopt(
            self.stream(),
            nix::sys::socket::sockopt::PeerCredentials,
        )?;
        Ok(Peer { pid: peer.pid() as u32, uid: peer.uid() })
    }

    pub fn send(&mut self, request: &Request) -> io::Result<()> {
        self.write(&Envelope { version: VERSION, request })?;
        self.writer.flush()
    }

    /// Calls `each` with the answers to the request that was sent.
    pub fn answers(&mut self, mut each: impl FnMut(Message) -> Result<()>) -> Result<()> {
        loop {
            match self.hear()? {
                Message::Done => return Ok(()),
                Message::Error(why) => return Err(Refused(why).into()),
                message => each(message)?,
            }
        }
    }

    /// For a request that has one answer at most.
    pub fn ask(&mut self, request: &Request) -> Result<Option<Message>> {
        // One that is turned away may have been told why before it could be sent.
        let (sent, mut last) = (self.send(request), None);
        self.answers(|message| {
            last = Some(message);
            Ok(())
        })?;
        Ok(sent.map(|()| last)?)
    }

    pub fn hear(&mut self) -> Result<Message> {
        let line = self.line(None)?.context("the connection was closed with no answer")?;
        parse(&line).map_err(|why| Refused(why).into())
    }

    /// The next request and its length, or why it is none. `turn` is held while a long one is read.
    pub fn request(
        &mut self,
        turn: &Mutex<()>,
    ) -> io::Result<Option<(Result<Request, String>, usize)>> {
        let Some(line) = self.line(Some(turn))? else { return Ok(None) };
        let request = parse::<Envelope<Request>>(&line);
        let version = request
            .as_ref()
            .map(|it| it.version)
            .or_else(|_| parse::<Envelope<serde::de::IgnoredAny>>(&line).map(|it| it.version));
        let request = match version {
            Ok(other) if other != VERSION => {
                Err(format!("this side speaks version {VERSION} of the protocol, not {other}"))
            }
            _ => request.map(|it| it.request),
        };
        Ok(Some((request, line.len())))
    }

    /// Sends one of several answers, perhaps not at once.
    pub fn tell(&mut self, message: &Message) -> io::Result<()> {
        self.write(message)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    pub fn conclude(&mut self, outcome: Result<()>) -> io::Result<()> {
        self.write(
            &outcome.map_or_else(|error| Message::Error(format!("{error:#}")), |()| Message::Done),
        )?;
        self.writer.flush()
    }

    fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.writer, value)?;
        self.writer.write_all(b"\n")
    }

    /// `None` at the end, and for a line that was cut short.
    fn line(&mut self, turn: Option<&Mutex<()>>) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        (&mut self.reader).take(SMALL_LINE).read_until(b'\n', &mut line)?;
        if line.len() as u64 == SMALL_LINE && !line.ends_with(b"\n") {
            let _turn = turn.map(lock);
            (&mut self.reader).take(MAX_LINE - SMALL_LINE).read_until(b'\n', &mut line)?;
        }
        if line.len() as u64 == MAX_LINE {
            return Err(io::Error::other(format!(
                "a message has more than {} MiB",
                MAX_LINE >> 20
            )));
        }
        Ok(line.ends_with(b"\n").then_some(line))
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    serde_json::from_slice(line)
        .map_err(|error| format!("a message is malformed: {:.200}", error.to_string()))
}
