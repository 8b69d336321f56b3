//! One run, from launch to exit.
//!
//! The main thread starts the sandbox and then tends its signals and terminal. A second thread
//! hears what the deciders report and runs the gateway. A third writes the record.

mod compiled;
mod connection;
mod decider;
mod doctor;
mod listeners;
mod observer;
mod publish;
#[allow(unsafe_code)]
mod readiness;
mod scribe;
mod supervise;
mod terminal;

use std::ffi::OsString;
use std::sync::Arc;

use agent_run_gateway::{Gateway, Secrets};
use agent_run_policy::Policy;
use agent_run_recorder::{Record, Run, text};
use agent_run_sandbox::{Built, Channel, Command, Plan};
use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use rustix::process::{Resource, Rlimit};

pub use agent_run_sandbox::User;
pub use decider::{Choice, Kind};
pub use doctor::{Finding, examine};
pub use scribe::{Denial, Summary};

use decider::Decider;
use observer::{Observer, Sources};
use scribe::Scribe;
use supervise::{Ending, Signals, Supervisor};
use terminal::Terminal;

/// The status of a run that `agent-run` itself failed.
pub const FAILED: i32 = 125;

pub struct Request {
    pub policy: Arc<Policy>,
    /// The names of the policy's layers.
    pub layers: Vec<String>,
    pub command: Vec<OsString>,
    pub name: Option<String>,
    pub user: Option<User>,
    pub decider: Choice,
}

pub struct Outcome {
    pub id: String,
    pub status: i32,
    pub summary: Summary,
    /// Whether `on_violation` ended it.
    pub killed: bool,
}

/// Runs the command to its end. The caller has one thread, and has made the state directory.
pub fn run(request: &Request) -> Result<Outcome> {
    for unstored in &request.policy.files.automaton.unstored {
        _ = compiled::store(unstored)
            .inspect_err(|error| log::info!("cannot cache the compiled policy: {error}"));
    }
    if let Some(outcome) = attempt(request, Decider::choose(request.decider, &request.policy)?)? {
        return Ok(outcome);
    }
    if request.decider == Choice::Auto
        && let Some(outcome) = attempt(request, Decider::Broker)?
    {
        return Ok(outcome);
    }
    bail!("{}", decider::NOT_ENFORCING)
}

/// `None` if the eBPF programs did not enforce, so that the command was never started.
fn attempt(request: &Request, mut decider: Decider) -> Result<Option<Outcome>> {
    let Request { policy, command, user, .. } = request;
    let (terminal, datagrams) = (Terminal::find(), agent_run_gateway::datagram_addresses(policy));
    let plan = Plan {
        policy,
        command,
        user: user.as_ref(),
        decider: decider.for_sandbox(),
        terminal: terminal.as_ref().map_or([false; 3], |it| it.streams),
        foreground: terminal.as_ref().is_some_and(Terminal::is_interactive),
        datagrams: &datagrams,
    };
    let (sandbox, reports) = agent_run_sandbox::launch(&plan)?;
    decider.enrol(&sandbox, policy)?;
    let gateway = Arc::new(Gateway::new(policy.clone())?);
    let stores = gateway.stores();
    sandbox.build(
        gateway.secrets.environment(),
        &stores.iter().flat_map(|it| [&it.pem[..], &it.java]).collect::<Vec<_>>(),
    )?;

    // While the walls go up. Each relayed connection takes two descriptors.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let published = publish::listen(&policy.net.published)?;
    let record = Record::open(&policy.context.state_dir)?;
    let run = describe(request, decider.kind(), &gateway.secrets)?;
    let Some(Built { dns, datagrams, terminal: master }) = sandbox.built(&plan)? else {
        return Ok(None);
    };
    let signals = Signals::catch()?;
    record.begin(&run)?;

    let (alarms, raise_alarm) = Channel::pair()?;
    let raise_alarm = Arc::new(raise_alarm);
    let scribe = Scribe::start(record, run.id.clone(), raise_alarm.clone())?;
    let terminal =
        terminal.zip(master).map(|(terminal, master)| terminal.relay(master)).transpose()?;
    // Before the observer starts, or a visitor to a published port could get a command in first.
    sandbox.send(&Command::Start);
    let sources = Sources { reports, kernel: decider.take_events(), dns, datagrams, published };
    let observer = Observer::new(policy.clone(), gateway, &sandbox, scribe.pen(), raise_alarm)?
        .start(sources)?;
    let ending =
        Supervisor { sandbox, signals, terminal, alarms, on_violation: policy.on_violation }.run();

    let lost = observer.join().ok().context("the observer's thread panicked")?;
    let status = match ending {
        Ok(Ending::Exited(status)) if lost.is_ok() => status,
        Ok(Ending::Killed) => 128 + libc::SIGKILL,
        _ => FAILED,
    };
    let summary = scribe.finish(status, *lost.as_ref().unwrap_or(&0))?;
    lost?;
    Ok(Some(Outcome { id: run.id, status, summary, killed: ending? == Ending::Killed }))
}

fn describe(request: &Request, decider: Kind, secrets: &Secrets) -> Result<Run> {
    let mut random = [0; 6];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(Run {
        id: random.iter().map(|byte| format!("{byte:02x}")).collect(),
        name: request.name.clone(),
        started: Timestamp::now(),
        ended: None,
        status: None,
        uid: request.user.as_ref().map_or(nix::unistd::getuid(), |user| user.uid).as_raw(),
        command: request
            .command
            .iter()
            .map(|word| text(&secrets.redact(word.as_encoded_bytes())))
            .collect(),
        workspace: text(request.policy.context.workspace.as_os_str().as_encoded_bytes()),
        policy: request.layers.clone(),
        decider: decider.name().into(),
        lost: 0,
    })
}
