//! The run's PID 1, from its birth in new namespaces until the command runs.

use std::os::fd::AsFd;

use agent_run_policy::view::HOSTNAME;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal};

use crate::broker::Broker;
use crate::command::Inheritance;
use crate::mirror::Request;
use crate::reaper::Reaper;
use crate::walls::{identity, landlock, network, root, terminal::Terminal};
use crate::{Channel, Command, Plan, Report, Status, command, sys};

const GIVEN_UP: &str = "the supervisor gave up the launch";

pub struct Lines {
    pub control: Channel<Status, Command>,
    pub reports: Channel<Report, ()>,
    pub keeper: Option<Channel<Request, i32>>,
}

pub fn run(plan: &Plan, lines: Lines) -> i32 {
    let Err(error) = confine_and_serve(plan, &lines);
    _ = lines.control.send(&Status::Failed(format!("{error:#}")), &[]);
    1
}

pub fn raise_descriptor_limit() -> rustix::io::Result<()> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
}

fn confine_and_serve(plan: &Plan, lines: &Lines) -> Result<!> {
    let own = [
        Some(lines.control.as_fd()),
        Some(lines.reports.as_fd()),
        lines.keeper.as_ref().map(AsFd::as_fd),
    ];
    sys::process::close_all(3, &own.into_iter().flatten().collect::<Vec<_>>())
        .context("cannot close inherited descriptors")?;
    let signal_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let Some((Command::Build { variables }, stores)) = lines.control.receive()? else {
        bail!(GIVEN_UP)
    };

    root::detach_from_host()
        .map_err(|error| identity::apparmor_remedy().map_or(error, anyhow::Error::msg))?;
    let cover = |layers| root::overlay(&plan.policy.context.workspace, layers);
    let overlay = plan.review.as_ref().map(cover).transpose()?;
    identity::assume(plan.user).context("cannot become the run's user")?;
    // After the change of user, which clears it. If the supervisor has died already, the wait for
    // `Start` finds its channel closed.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // Out of the user's session, so that neither their terminal nor their process group is in reach.
    rustix::process::setsid()?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).map_err(identity::explain_refusal)?;
    let sockets = network::build(plan.datagrams).context("cannot set up the run's network")?;
    root::build(&plan.policy.view, stores)?;
    let terminal = Terminal::open(plan.terminal).context("cannot make the run's terminal")?;

    // The broker needs no more than this, to read a caller that has made itself non-dumpable.
    identity::keep_only_ptrace().context("cannot drop capabilities")?;
    rustix::thread::set_no_new_privs(true)?;
    // This process holds the supervisor's environment.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    landlock::confine_run(&plan.policy.view)?;

    let (terminal, master) = terminal.unzip();
    let started =
        command::prepare(plan, terminal.as_ref(), Inheritance { signal_mask, variables })?;
    let Some(listener) = started.listener else {
        lines.control.send(&Status::NotEnforced, &[])?;
        sys::process::exit(1);
    };
    let handed: Vec<_> = sockets.into_iter().chain(master).collect();
    lines.control.send(&Status::Built, &handed.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    drop(handed);
    // The broker holds a descriptor or two for each call that waits.
    raise_descriptor_limit()?;
    let reaper = Reaper::new(started.pid, terminal);
    let broker =
        Broker::new(plan, listener, overlay, lines, &reaper).context("cannot start the broker")?;

    // The command's exec is its first trapped call, so it waits until the broker serves.
    ensure!(matches!(lines.control.receive()?, Some((Command::Start, _))), GIVEN_UP);
    std::thread::scope(|scope| {
        let reap = |()| reaper.run(&lines.control, |policy| broker.reload(policy));
        let ended = broker.start(scope).map_err(Into::into).and_then(reap);
        let status = ended.unwrap_or_else(|error| Status::Failed(format!("{error:#}")));
        _ = lines.control.send(&status, &[]);
        sys::process::exit(0)
    })
}
