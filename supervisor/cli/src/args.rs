//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use agent_run_runner::{Choice, Kind};
use clap::{Args, Parser, Subcommand, ValueEnum};

const EXAMPLES: &str = "\
Examples:
  agent-run -- make test                         confine a command to this project
  agent-run --net api.example.com -- my-agent    and let it reach one host
  agent-run why read .env                        explain a verdict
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

#[derive(Args)]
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
    /// A name to find the run by
    #[arg(long, global = true)]
    pub name: Option<String>,
    /// Run as this user; only root can
    #[arg(long, global = true)]
    pub user: Option<String>,
    /// What judges reads
    #[arg(long, global = true, value_enum, default_value = "auto")]
    pub decider: Decider,
    /// Print no summary when the run ends
    #[arg(short, long, global = true)]
    pub quiet: bool,
    /// Print lists and reports as JSON
    #[arg(long, global = true)]
    pub json: bool,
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
pub enum Command {
    /// Run a command under the policy
    Run {
        /// The command to confine, and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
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
    /// Say whether the policy allows something, and by which rule
    Why {
        /// For the network: the program that asks
        #[arg(long, global = true, value_name = "NAME")]
        program: Option<PathBuf>,
        #[command(subcommand)]
        question: Why,
    },
    /// Show what a run did
    Log {
        /// An id, the start of one, or a name [default: the latest]
        run: Option<String>,
        /// List the runs instead
        #[arg(long, conflicts_with = "run")]
        runs: bool,
    },
    /// Say what this host can enforce, and how to get the rest
    Doctor,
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
    /// Connecting to HOST:PORT, udp:HOST:PORT or unix:PATH
    Connect {
        #[arg(required = true)]
        destinations: Vec<OsString>,
    },
}
