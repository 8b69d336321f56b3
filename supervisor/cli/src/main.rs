//! The `agent-run` binary: arguments and output. The work is done by the crates beneath it.

#![forbid(unsafe_code)]

mod args;
mod check;
mod control;
mod daemon;
mod doctor;
mod import;
mod inside;
mod learn;
mod log;
mod manual;
mod output;
mod progress;
mod project;
mod replay;
mod report;
mod review;
mod run;
mod select;
mod service;
mod setting;
mod source;
mod top;
mod why;

use std::io::Write;
use std::process::ExitCode;

use agent_run_daemon::protocol::{Answer, Order};
use agent_run_policy::printable;
use agent_run_runner::FAILED;
use clap::Parser;

use args::{Arguments, Command};

fn main() -> ExitCode {
    let status = match Arguments::try_parse() {
        Ok(arguments) => dispatch(arguments).unwrap_or_else(|error| complain(&error)),
        Err(error) => {
            _ = error.print();
            if error.use_stderr() { FAILED } else { 0 }
        }
    };
    ExitCode::from(status as u8)
}

fn dispatch(Arguments { options, command, words }: Arguments) -> anyhow::Result<i32> {
    if std::env::var_os("AGENT_RUN_LOG").is_some() {
        env_logger::init_from_env("AGENT_RUN_LOG");
    }
    match command.unwrap_or(Command::Run { words }) {
        Command::Run { words } => run::run(&options, words, false),
        Command::Mcp { words } => run::run(&options, words, true),
        Command::Init => project::init(&options),
        Command::Trust => project::trust(&options),
        Command::Check { target: None, .. } if inside::is_meant(&options) => {
            inside::rules(&options)
        }
        Command::Check { target, all } => check::check(&options, target, all),
        Command::Why { question: None, hook: false, .. } => inside::denials(&options),
        Command::Why { question: None, hook: true, .. } => inside::hook(),
        Command::Why { question: Some(question), program, .. } => {
            why::why(&options, question, program)
        }
        Command::Learn(learn) => learn::learn(&options, learn),
        Command::Replay { file, which } => replay::replay(&options, file, &which),
        Command::Import(import) => import::import(&options, import),
        Command::Log(log) => log::log(&options, *log),
        Command::Report { which, output } => report::report(&options, &which, output),
        Command::Ps => control::ps(&options),
        Command::Top => top::top(&options),
        Command::Pause(runs) => control::order(&options, &runs, &Order::Pause, "paused"),
        Command::Resume(runs) => control::order(&options, &runs, &Order::Resume, "resumed"),
        Command::Kill(runs) => control::order(&options, &runs, &Order::Kill, "killed"),
        Command::Reload(runs) => control::order(&options, &runs, &Order::Reload, "reloaded"),
        Command::Approvals => control::approvals(&options),
        Command::Approve { id, always: true, .. } => control::answer(&options, &id, Answer::Always),
        Command::Approve { id, run: true, .. } => control::answer(&options, &id, Answer::Run),
        Command::Approve { id, .. } => control::answer(&options, &id, Answer::Once),
        Command::Reject { id } => control::answer(&options, &id, Answer::No),
        Command::Diff { chosen, names } => review::diff(&options, chosen, names),
        Command::Apply { chosen, force } => review::apply(&options, chosen, force),
        Command::Discard(chosen) => review::discard(&options, chosen),
        Command::Conclude { run, fate } => review::conclude(&options, run, fate),
        Command::Daemon(settings) => daemon::daemon(settings),
        Command::Service(task) => service::perform(&options, task),
        Command::Completions { shell } => manual::completions(shell),
        Command::ManPages { directory } => manual::man_pages(&directory),
        Command::Doctor => doctor::doctor(&options),
    }
}

fn complain(error: &anyhow::Error) -> i32 {
    if output::is_reader_gone(error) {
        return 0;
    }
    let text = match error.downcast_ref::<agent_run_policy::Error>() {
        Some(error) => {
            format!("agent-run: cannot use the policy\n{}", error.render(false, output::colour()))
        }
        None => format!("agent-run: {}\n", printable(format!("{error:#}"))),
    };
    _ = std::io::stderr().write_all(text.as_bytes());
    FAILED
}
