//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use agent_run_runner::{Choice, Kind};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::control::Targets;
use crate::daemon::Daemon;
use crate::import::Import;
use crate::learn::Learn;
use crate::log::Log;
use crate::review::{Chosen, Fate};
use crate::select::Runs;

const EXAMPLES: &str = "\
Examples:
  agent-run -p claude -- claude                  confine an agent, with its key kept outside
  agent-run --review -- my-agent                 hold its changes for `diff` and `apply`
  agent-run -- make test                         confine a command to this project
  agent-run --net api.example.com -- my-agent    and let it reach one host
  agent-run why read .env                        explain a verdict
  agent-run learn -- make test                   write the policy that a command needs
  agent-run log                                  show what the last run did";

/// Runs an AI agent, or any command, so that the kernel holds it and all its descendants to one policy.
#[derive(Parser)]
#[command(name = "agent-run", version, after_help = EXAMPLES, arg_required_else_help = true, subcommand_negates_reqs = true)]
#[command(
    override_usage = "agent-run [OPTIONS] -- COMMAND...\n       agent-run [OPTIONS] <SUBCOMMAND>",
    subcommand_value_name = "SUBCOMMAND"
)]
pub struct Arguments {
    #[command(flatten)]
    pub options: Options,
    #[command(subcommand)]
    pub command: Option<Command>,
    /// The command to confine, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub words: Vec<OsString>,
}

#[derive(Args, Clone)]
pub struct Options {
    /// A built-in policy or a file [default: default]
    #[arg(short, long, global = true, value_name = "NAME|FILE")]
    pub policy: Vec<String>,
    /// Also allow reading a path
    #[arg(long, global = true, value_name = "PATH")]
    pub read: Vec<String>,
    /// Also allow reading and changing a path
    #[arg(long, global = true, value_name = "PATH")]
    pub write: Vec<String>,
    /// Also deny a path
    #[arg(long, global = true, value_name = "PATH")]
    pub deny: Vec<String>,
    /// Also allow a destination, such as example.com or localhost:5432
    #[arg(long, global = true, value_name = "RULE")]
    pub net: Vec<String>,
    /// Where relative paths in the policy start [default: the project's root]
    #[arg(long, global = true, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// A name to find the run by; when reading the record, only runs with this name
    #[arg(long, global = true)]
    pub name: Option<String>,
    /// Run as this user, which takes root; when reading the record, only this user's runs
    #[arg(long, global = true)]
    pub user: Option<String>,
    /// What judges reads
    #[arg(long, global = true, value_enum, default_value = "auto")]
    pub decider: Decider,
    /// Hold the changes to the workspace until `apply` or `discard`
    #[arg(long, global = true)]
    pub review: bool,
    /// Hold them, and apply them if the command exits with 0, or else discard them
    #[arg(long, global = true)]
    pub apply_on_success: bool,
    /// Print no summary when the run ends
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// Print lists and reports as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Read and control your own record's runs, although there is a daemon
    #[arg(long, global = true)]
    pub local: bool,
    /// Set in the units that `service` writes: a kill must be final
    #[arg(long, global = true, hide = true)]
    pub service: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Decider {
    Auto,
    Ebpf,
    Broker,
}

impl From<Decider> for Choice {
    fn from(decider: Decider) -> Choice {
        match decider {
            Decider::Auto => Choice::Auto,
            Decider::Ebpf => Choice::Only(Kind::Ebpf),
            Decider::Broker => Choice::Only(Kind::Broker),
        }
    }
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command under the policy
    Run {
        /// The command to confine, and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        words: Vec<OsString>,
    },
    /// Run an MCP server under the policy, and judge each call of its tools
    Mcp {
        /// The server to confine, and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "SERVER")]
        words: Vec<OsString>,
    },
    /// Write a first agent-run.toml for this project
    Init,
    /// Accept this project's agent-run.toml as it is now
    Trust,
    /// Check a policy, and run its [expect] tests
    Check {
        /// [default: what a run here would use]
        #[arg(value_name = "NAME|FILE")]
        target: Option<String>,
        /// List the built-in rules too
        #[arg(long)]
        all: bool,
    },
    /// Say whether the policy allows something, and by which rule; alone in a run, list its denials
    Why {
        /// For the network: the program that asks
        #[arg(long, global = true, value_name = "NAME")]
        program: Option<PathBuf>,
        /// In a run: answer an agent's hook with the denials that it has not been told of
        #[arg(long)]
        hook: bool,
        #[command(subcommand)]
        question: Option<Why>,
    },
    /// Write the policy that a trusted command needs, or suggest a change from a run's denials
    Learn(Learn),
    /// Judge recorded runs under another policy [default: this project's runs]
    Replay {
        #[arg(value_name = "NAME|FILE")]
        file: String,
        #[command(flatten)]
        which: Runs,
    },
    /// Print a policy made from another sandbox's settings
    Import(Import),
    /// Show what runs did, or verify the record
    Log(Box<Log>),
    /// Write what runs did as one HTML page
    Report {
        #[command(flatten)]
        which: Runs,
        /// Or - for standard output [default: agent-run-RUN.html]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// List the live runs
    Ps,
    /// Watch and control the live runs
    Top,
    /// Stop every process of a run until it is resumed
    Pause(Targets),
    /// Let a paused run go on
    Resume(Targets),
    /// End a run and all its processes
    Kill(Targets),
    /// Read a run's policy and secrets again, and put them in force
    Reload(Targets),
    /// List the operations that wait for an answer
    Approvals,
    /// Let an operation happen, once
    Approve {
        /// As `agent-run approvals` shows it
        id: String,
        /// And whenever the run tries exactly this again
        #[arg(long)]
        run: bool,
        /// And add it to the policy
        #[arg(long, conflicts_with = "run")]
        always: bool,
    },
    /// Refuse an operation
    Reject { id: String },
    /// Show the changes that a run with --review has left
    Diff {
        #[command(flatten)]
        chosen: Chosen,
        /// List the paths, and not their content
        #[arg(long)]
        names: bool,
    },
    /// Make those changes in the workspace
    Apply {
        #[command(flatten)]
        chosen: Chosen,
        /// Overwrite what you have changed since the run began
        #[arg(long)]
        force: bool,
    },
    /// Drop those changes
    Discard(Chosen),
    #[command(hide = true)]
    Conclude { run: String, fate: Fate },
    /// Serve this host's runs; takes root, and is started by systemd
    Daemon(Daemon),
    /// Have systemd keep an agent running
    #[command(subcommand)]
    Service(crate::service::Task),
    /// Say what this host can enforce, and how to get the rest
    Doctor,
    /// Print the script with which a shell completes our commands
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    ManPages { directory: PathBuf },
}

#[derive(Subcommand)]
pub enum Why {
    /// Reading files
    Read {
        #[arg(required = true)]
        paths: Vec<OsString>,
    },
    /// Making, changing or deleting files
    Write {
        #[arg(required = true)]
        paths: Vec<OsString>,
    },
    /// Running a program with these arguments
    Exec {
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        words: Vec<OsString>,
    },
    /// Making an HTTP request
    Request { method: OsString, url: OsString },
    /// Calling models
    Model {
        #[arg(required = true)]
        names: Vec<OsString>,
    },
    /// Calling a tool, with arguments such as amount=900 or one JSON object
    Tool {
        #[arg(required = true, value_name = "TOOL")]
        words: Vec<OsString>,
    },
    /// Connecting to HOST:PORT, udp:HOST:PORT or unix:PATH
    Connect {
        #[arg(required = true)]
        destinations: Vec<OsString>,
    },
}
