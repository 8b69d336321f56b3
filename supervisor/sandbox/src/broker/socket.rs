//! `connect` and `bind`.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use agent_run_policy::{Action, Judgement};
use agent_run_recorder::Change;
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat, openat2};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::caller::{Caller, Status};
use super::lookup::{At, identity, is_foreign, through_proc};
use super::{DONE, Reply, from_io, lock};
use crate::{Executables, Notice, Report, sys};

const MAX_ADDRESS: i32 = size_of::<libc::sockaddr_storage>() as i32;

/// The IP address and port in a `sockaddr`.
pub fn internet_address(raw: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*raw.get(2..)?.first_chunk()?);
    let ip = match family(raw)? {
        libc::AF_INET if raw.len() >= size_of::<libc::sockaddr_in>() => {
            IpAddr::from(*raw[4..].first_chunk::<4>()?)
        }
        libc::AF_INET6 => IpAddr::from(*raw.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, port))
}

/// The path in a `sockaddr`, unless it is an abstract or unnamed one.
fn unix_path(raw: &[u8]) -> Option<&Path> {
    let name = raw.get(2..)?.split(|byte| *byte == 0).next()?;
    let fits = raw.len() <= size_of::<libc::sockaddr_un>();
    (family(raw)? == libc::AF_UNIX && fits && !name.is_empty())
        .then(|| Path::new(OsStr::from_bytes(name)))
}

fn family(raw: &[u8]) -> Option<i32> {
    raw.first_chunk().map(|bytes| u16::from_ne_bytes(*bytes).into())
}

/// A listener for one connection, and its port. That is not the destination's, which a server of the
/// run may want for itself.
fn listen_at(ip: IpAddr) -> Result<(OwnedFd, u16)> {
    let domain = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let listener = net::socket_with(domain, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    if ip.is_ipv6() {
        sockopt::set_ipv6_freebind(&listener, true)?;
    }
    // The host's choice may pace what it sends, which on loopback is only a cost.
    _ = sockopt::set_tcp_congestion(&listener, "reno");
    net::bind(&listener, &SocketAddr::new(ip, 0))?;
    net::listen(&listener, 1)?;
    let patience = std::time::Duration::from_secs(1);
    sockopt::set_socket_timeout(&listener, sockopt::Timeout::Recv, Some(patience))?;
    let port = SocketAddr::try_from(net::getsockname(&listener)?)?.port();
    Ok((listener, port))
}

impl Caller<'_> {
    fn read_address(&self, address: u64, len: i32) -> Result<Vec<u8>> {
        if (0..=MAX_ADDRESS).contains(&len) {
            self.read_bytes(address, len as usize)
        } else {
            Err(Errno::INVAL)
        }
    }

    pub fn connect(&self, fd: i32, address: u64, len: i32) -> Result<Reply> {
        let (socket, raw) = (self.file(fd)?, self.read_address(address, len)?);
        if let Some(path) = unix_path(&raw) {
            return self.connect_unix(&socket, path);
        }
        let is_stream = sockopt::socket_type(&socket)? == SocketType::STREAM
            && sockopt::socket_domain(&socket)? != AddressFamily::UNIX;
        if let Some(address) = internet_address(&raw).filter(|_| is_stream) {
            let (ip, client) = (address.ip().to_canonical(), self.executables());
            let own = (ip.is_loopback() || ip.is_unspecified())
                && !self.policy.net.leads_to_host(&address.into(), &self.policy.client(&client));
            if !own {
                return self.connect_out(&socket, address, client, &raw);
            }
            self.notify(Notice::Loopback(address, client));
        }
        if self.broker.unix_is_walled {
            return Ok(Reply::Proceed);
        }
        // Left to the kernel, the call could turn out to be on a Unix socket and the host's path.
        self.blocking(&socket, || sys::file::connect_raw(&socket, &raw))
    }

    /// Git leaves its connections to a helper, which is then taken for git too.
    fn executables(&self) -> Executables {
        let executable = |pid| self.broker.executable(pid).ok().map(|found| found.path);
        let parent = |pid| {
            Some(Pid::from_raw(Status::of(self.broker, pid).ok()?.number("PPid", 10).ok()? as i32))
        };
        let is_git = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name == "git" || name.as_bytes().starts_with(b"git-remote-"))
        };
        let mut paths = Vec::from_iter(executable(self.thread));
        if paths.iter().any(|path| is_git(path) || path.ends_with("ssh")) {
            // `GIT_SSH_COMMAND` puts a shell in between.
            let ancestors = std::iter::successors(parent(self.thread), |pid| parent(*pid)).take(2);
            paths.extend(ancestors.filter_map(executable).filter(is_git));
        }
        paths.into_iter().map(Into::into).collect()
    }

    /// Connects the caller's socket to one that the gateway relays.
    fn connect_out(
        &self,
        socket: &OwnedFd,
        address: SocketAddr,
        client: Executables,
        raw: &[u8],
    ) -> Result<Reply> {
        // A second call asks how the first one went.
        if net::getpeername(socket).is_ok() {
            return sys::file::connect_raw(socket, raw).map(|()| DONE);
        }
        let gateway =
            self.ask(&Report { actor: self.actor(), notice: Notice::Connect(address, client) })?;
        // While the gateway dials.
        let meeting = listen_at(address.ip().to_canonical());
        // The answer is usually quicker than handing the other calls to another thread.
        if poll(
            &mut [PollFd::new(&gateway, PollFlags::IN)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 500_000 }),
        ) != Ok(1)
        {
            (self.worker.relieve)();
        }
        match gateway.receive().map_err(from_io)? {
            Some((0, _)) => {}
            Some((errno, _)) => return Err(Errno::from_raw_os_error(errno)),
            None => return Err(Errno::ACCESS),
        }

        let (listener, port) = meeting?;
        let connected = net::connect(socket, &SocketAddr::new(address.ip(), port));
        if matches!(connected, Ok(()) | Err(Errno::INPROGRESS)) {
            let stream = net::accept_with(&listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
            gateway.send(&(), &[stream.as_fd()]).map_err(from_io)?;
        }
        // Before all this is closed, which the caller need not wait for.
        _ = self.broker.listener.answer(self.id, connected.map(|()| 0));
        Ok(Reply::Sent)
    }

    fn connect_unix(&self, socket: &OwnedFd, path: &Path) -> Result<Reply> {
        let found =
            self.find(&At::cwd(path), true).map_err(|miss| self.missed(Action::Connect, miss))?;
        if found.kind() != FileType::Socket {
            return Err(Errno::CONNREFUSED);
        }
        if !lock(&self.broker.bound).contains_key(&identity(&found.stat)) {
            let judgement = match is_foreign(&found) {
                true => Judgement::wall("the socket is outside the run"),
                false => self.policy.net.judge_unix(&found.path),
            };
            // One of the host's sockets could do anything, so audit mode keeps this wall.
            let judgement = if judgement.allowed { judgement } else { judgement.walled() };
            // As from a socket that an earlier run left behind, which its server knows to replace.
            self.decide(
                Action::Connect,
                [b"unix:", found.path.as_os_str().as_bytes()].concat(),
                judgement,
            )
            .map_err(|_| Errno::CONNREFUSED)?;
        } else if self.broker.unix_is_walled {
            // So that the server sees who its client really is.
            return Ok(Reply::Proceed);
        }
        let address = SocketAddrUnix::new(through_proc(&found.fd))?;
        self.blocking(socket, || net::connect(socket, &address))
    }

    fn blocking(&self, socket: &OwnedFd, connect: impl Fn() -> Result<()>) -> Result<Reply> {
        let waits = !rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK)
            && sockopt::socket_type(socket)? != SocketType::DGRAM;
        if waits { self.interruptibly(connect) } else { connect() }.map(|()| DONE)
    }

    pub fn bind(&self, fd: i32, address: u64, len: i32) -> Result<Reply> {
        let raw = self.read_address(address, len)?;
        // If the address turns into a path, the command's Landlock layer refuses to make the file.
        let Some(path) = unix_path(&raw) else { return Ok(Reply::Proceed) };
        let socket = self.file(fd)?;
        // The socket should keep the name as given, so the kernel resolves it again: nothing may move.
        let _names = self.broker.names.write();
        let place = self
            .vacancy(&At::cwd(path))
            .map_err(|errno| if errno == Errno::EXIST { Errno::ADDRINUSE } else { errno })?;
        self.permit_special(&place, false)?;
        self.adopt_umask()?;

        let handle = OFlags::PATH | OFlags::CLOEXEC;
        rustix::process::fchdir(self.directory(libc::AT_FDCWD)?)?;
        let parent = openat2(
            CWD,
            path.with_file_name("."),
            handle,
            Mode::empty(),
            ResolveFlags::NO_MAGICLINKS,
        )
        .and_then(fstat);
        if parent.map(|it| identity(&it)) == fstat(&place.directory).map(|it| identity(&it)) {
            net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        } else {
            // It goes through /proc, where it would mean something else to us.
            rustix::process::fchdir(&place.directory)?;
            net::bind(&socket, &SocketAddrUnix::new(&place.name)?)?;
        }

        let file = openat(&place.directory, &place.name, handle | OFlags::NOFOLLOW, Mode::empty())?;
        let mut bound = lock(&self.broker.bound);
        if bound.len() == bound.capacity() {
            bound.retain(|_, file| fstat(file).is_ok_and(|stat| stat.st_nlink > 0));
        }
        bound.insert(identity(&fstat(&file)?), file);
        drop(bound);
        self.changed(Change::Create, &place.path, None);
        Ok(DONE)
    }

    /// A Unix datagram socket can send to any path that it can see.
    pub fn datagram_socket(&self) -> Result<Reply> {
        if self.broker.unix_is_walled { Ok(Reply::Proceed) } else { Err(Errno::SOCKTNOSUPPORT) }
    }

    /// Where that cannot be confined, a pair becomes one that keeps message boundaries as well, and
    /// can send only to its other end.
    pub fn datagram_pair(&self, kind: i32, fds: u64) -> Result<Reply> {
        if self.broker.unix_is_walled {
            return Ok(Reply::Proceed);
        }
        let flags = SocketFlags::from_bits_retain((kind & libc::SOCK_NONBLOCK) as u32)
            | SocketFlags::CLOEXEC;
        let (a, b) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        let give = |end: OwnedFd| {
            self.broker.listener.give(
                self.id,
                end.as_fd(),
                None,
                kind & libc::SOCK_CLOEXEC != 0,
                false,
            )
        };
        self.write(fds, [give(a)?, give(b)?].map(i32::to_ne_bytes).as_flattened()).map(|()| DONE)
    }
}
