//! What the supervisor and the run's PID 1 say to each other.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use agent_run_policy::after::Blocks;
use agent_run_policy::{Action, Judgement};
use agent_run_recorder::Change;
use serde::{Deserialize, Serialize};

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// The user namespace has its id maps: build the walls. With it come memfds that hold the PEM and
    /// Java stores of authorities, if the view has those.
    Build { variables: Vec<(OsString, OsString)> },
    /// Send a new IPv4 and a new IPv6 socket down the channel that comes with this.
    LendSockets,
    /// The record is open: start the command.
    Start,
    /// Pass a signal to the command or, as a terminal would, to its process group.
    Signal { number: i32, group: bool },
    /// Make the command its terminal's foreground job.
    Foreground,
    /// End the run after this much more time. Its supervisor may be stopped by then.
    Deadline(Option<Duration>),
    /// With this and the next comes a channel that hears once it is done; with this, also a memfd
    /// that holds the new policy.
    Reload,
    /// Serve no call, or go on serving. `signal`: also stop or continue every process.
    Pause { paused: bool, signal: bool },
    /// Kill every process but PID 1. If that went first, the calls that it holds would return.
    Kill,
}

/// From PID 1, about the run as a whole.
#[derive(Debug, Serialize, Deserialize)]
pub enum Status {
    /// The walls are up. With it come the DNS stub's UDP and TCP sockets, one for inquiries, one for
    /// each UDP grant, and the terminal if any.
    Built,
    Failed(String),
    /// The eBPF programs let through what they had to deny.
    NotEnforced,
    /// The command was stopped by this signal.
    Stopped(i32),
    /// The command's status, as a shell gives it.
    Exited(i32),
    OutOfTime,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Actor {
    /// As the run numbers it.
    pub pid: u32,
    pub program: Vec<u8>,
    /// For an exec: the nearest ancestor that has itself run a program.
    pub parent: Option<u32>,
}

/// The programs that a caller counts as, for the rules on the network that name one.
pub type Executables = Vec<OsString>;

/// From the broker. A descriptor that comes with one is a channel on which the call waits.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub actor: Actor,
    pub notice: Notice,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Decided {
        action: Action,
        target: Vec<u8>,
        judgement: Judgement,
    },
    /// A change that has been made, or else a read. `from`: see [`agent_run_recorder::Detail`].
    Used {
        change: Option<Change>,
        path: OsString,
        from: Option<OsString>,
        judgement: Judgement,
    },
    /// A person is to decide. The answer is 0, or none for a refusal.
    Question {
        action: Action,
        change: Option<Change>,
        target: Vec<u8>,
        judgement: Judgement,
    },
    /// This is about to happen. The answer is 0, once `blocks` are in force.
    Trigger {
        blocks: Blocks,
        action: Action,
        target: Vec<u8>,
    },
    /// Nothing is at this path in the run. The walls may be hiding something of the host's.
    Missing {
        action: Action,
        path: OsString,
    },
    /// A connection to the run's own loopback, which may have been meant for the host's.
    Loopback(SocketAddr, Executables),
    /// A connection to make. The answer is 0, an errno, or none for a denial. After 0, the broker
    /// sends the stream.
    Connect(SocketAddr, Executables),
}
