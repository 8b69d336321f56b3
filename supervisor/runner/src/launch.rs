//! The steps of one run, in order.

use std::sync::Arc;
use std::time::Instant;

use agent_run_daemon::ControlSocket;
use agent_run_daemon::kernel::Reports;
use agent_run_gateway::{Gateway, Secrets};
use agent_run_policy::Policy;
use agent_run_policy::limits::Bounded;
use agent_run_recorder::{End, PolicyText, Start, text};
use agent_run_review::Review;
use agent_run_sandbox::{Built, Channel, Command, Plan};
use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::book::Shelf;
use crate::decider::{Backing, NOT_ENFORCING, NoEbpf};
use crate::link::Offer;
use crate::listeners::Listeners;
use crate::observer::{MAX_CONNECTIONS, Observer, Rules, Sources};
use crate::scribe::Scribe;
use crate::supervise::{Signals, Supervisor};
use crate::terminal::Terminal;
use crate::{FAILED, Kind, Outcome, Request, events, mcp, publish};

/// An error that is [`NoEbpf`] comes before the command has started.
pub fn attempt(request: &Request, kind: Kind, offer: Option<Offer>) -> Result<Outcome> {
    let (backing, kernel) = Backing::prepare(kind, &request.policy, offer.as_ref())?;
    let agent_run_policy::Context { state_dir, workspace, .. } = &request.policy.context;
    let begin = || Review::begin(state_dir, &backing.id, request.name.as_deref(), workspace);
    let review = request.review.then(begin).transpose()?;
    let outcome = launch(request, backing, kernel, offer, review.as_ref());
    let is_empty = |it: &Review| outcome.is_err() && it.changes().is_ok_and(|it| it.is_empty());
    _ = review.filter(is_empty).map(Review::remove);
    outcome
}

fn launch(
    request: &Request,
    mut backing: Backing,
    kernel: Option<Reports>,
    offer: Option<Offer>,
    review: Option<&Review>,
) -> Result<Outcome> {
    let Request { policy, command, recipe, .. } = request;
    let (taps, diversion) = request.mcp.then(mcp::Taps::divert).transpose()?.unzip();
    let (terminal, datagrams) = (Terminal::find(), agent_run_gateway::datagram_addresses(policy));
    let plan = Plan {
        policy,
        command,
        user: recipe.user.as_ref(),
        uses_ebpf: backing.kind == Kind::Ebpf,
        review: review.map(Review::layers),
        terminal: terminal.as_ref().map_or([false; 3], |it| it.streams),
        foreground: terminal.as_ref().is_some_and(Terminal::is_interactive),
        datagrams: &datagrams,
    };
    let (sandbox, reports) = agent_run_sandbox::launch(&plan, backing.cage.handle.as_ref())?;
    drop(diversion);
    let mut link = offer.map(|offer| offer.link);
    backing.enrol(&sandbox, policy, link.as_mut())?;
    let gateway = Arc::new(Gateway::new(policy.clone())?);
    let stores = gateway.stores();
    sandbox.build(
        gateway.secrets.environment(),
        &stores.iter().flat_map(|it| [&it.pem[..], &it.java]).collect::<Vec<_>>(),
    )?;

    // While the walls go up. Each relayed connection takes two descriptors.
    agent_run_sandbox::raise_descriptor_limit()?;
    let (published, state) = (publish::listen(&policy.net.published)?, &policy.context.state_dir);
    let socket = (!backing.has_daemon).then(|| ControlSocket::bind(state, &backing.id)).transpose();
    let (_socket, listener) = socket.context("cannot make the run's control socket")?.unzip();
    let shelf = Shelf::open(state, link)?;
    let (start, policy_text) = describe(request, &backing, &gateway.secrets)?;
    let built = sandbox.built(&plan)?.context(NOT_ENFORCING).context(NoEbpf)?;
    let Built { dns, inquiries, datagrams, terminal: master } = built;
    let signals = Signals::catch()?;
    let book = shelf.begin(start, policy_text)?;

    let (alarms, alarm) = Channel::pair()?;
    let alarm = Arc::new(alarm);
    let scribe = Scribe::start(book, alarm.clone())?;
    let observer = Arc::new(Observer {
        recipe: recipe.clone(),
        rules: Rules { gateway, generation: 0, policies: [policy.clone(), policy.clone()] }.into(),
        backing,
        remote: sandbox.remote(&plan)?,
        init: sandbox.pid.as_raw() as u32,
        started: Instant::now(),
        approvals: Default::default(),
        recent: Default::default(),
        obeying: Default::default(),
        parting: Default::default(),
        paused: false.into(),
        ending: None.into(),
        ended: tokio::sync::watch::Sender::new(false),
        places: tokio::sync::Semaphore::new(MAX_CONNECTIONS),
        listeners: Listeners::new(sandbox.pid),
        review: review.map(Review::watcher).transpose()?.map(Into::into),
        pen: scribe.pen.clone(),
        alarm,
    });
    let terminal = terminal
        .zip(master)
        .map(|(terminal, master)| terminal.relay(master, &observer))
        .transpose()?;
    count_input_as_read(&observer, policy);
    // Before any thread that could get another command in first.
    sandbox.send(&Command::Start);
    if policy.limits.get(Bounded::Time).is_some() {
        observer.set_deadline(policy);
    }
    let hearing = observer.start(Sources { reports, dns, inquiries, datagrams, published })?;
    listener.into_iter().try_for_each(|listener| observer.take_orders(listener))?;
    let watch = match kernel {
        Some(reports) => Some(observer.watch_kernel(reports)?),
        None => observer.backing.has_daemon.then(|| observer.watch_daemon()).transpose()?,
    };
    let mcp = taps.map(|taps| taps.relay(&observer, command)).transpose()?;
    let ending = Supervisor { sandbox, signals, terminal, alarms, observer: &observer }.run();

    mcp.into_iter().for_each(mcp::Relay::finish);
    let heard = hearing.join().ok().context("the observer's thread panicked")?;
    watch.into_iter().for_each(|watch| observer.finish_watch(watch));
    conclude(&observer, scribe, heard.and(ending))
}

fn count_input_as_read(observer: &Observer, policy: &Policy) {
    if let Some(path) = &policy.context.stdin {
        let (blocks, target) =
            (policy.files.triggered_by(path), path.as_os_str().as_encoded_bytes());
        observer.trigger(&Default::default(), blocks, agent_run_recorder::Action::Read, target);
    }
}

/// Once no process of the run is left, and all that it caused has been heard.
fn conclude(observer: &Observer, scribe: Scribe, ending: Result<crate::Ending>) -> Result<Outcome> {
    observer.backing.dismantle();
    let (status, outcome) = ending
        .as_ref()
        .map_or((FAILED, agent_run_recorder::Outcome::Failed), |it| it.record(observer));
    let summary = scribe.finish(End { ended: Timestamp::now(), status, outcome })?;
    drop(observer.parting.write());
    Ok(Outcome { id: observer.backing.id.clone(), ending: ending?, summary })
}

fn describe(
    request: &Request,
    backing: &Backing,
    secrets: &Secrets,
) -> Result<(Start, PolicyText)> {
    let Request { recipe, layers, policy, .. } = request;
    let policy_text = events::redact_policy(layers.texts(), secrets);
    let landlock = format!("landlock-{}", agent_run_sandbox::landlock_abi()?);
    let enforcers = [
        ("namespaces", true),
        (&landlock, true),
        ("seccomp", true),
        ("broker", true),
        ("ebpf", backing.kind == Kind::Ebpf),
        ("gateway", true),
        ("cgroup", backing.cage.cgroup.is_some()),
        ("daemon", backing.has_daemon),
        ("review", request.review),
    ];
    let start = Start {
        id: backing.id.clone(),
        name: request.name.clone(),
        started: Timestamp::now(),
        uid: recipe.user.as_ref().map_or(nix::unistd::getuid(), |user| user.uid).as_raw(),
        command: events::redact_words(&request.command, secrets),
        workspace: text(policy.context.workspace.as_os_str().as_encoded_bytes()),
        policy: layers.names().map(String::from).collect(),
        policy_digest: Some(policy_text.digest()),
        mode: Some(policy.mode),
        level: Some(policy.level),
        decider: backing.kind.name().into(),
        enforcers: enforcers
            .into_iter()
            .filter(|(_, used)| *used)
            .map(|(name, _)| name.into())
            .collect(),
    };
    Ok((start, policy_text))
}
