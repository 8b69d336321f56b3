//! `agent-run daemon`

use agent_run_daemon::{Endpoint, Settings};
use anyhow::Result;
use clap::Args;

use crate::log::evidence::{Keep, size};

#[derive(Args)]
pub struct Daemon {
    /// Its members read every run
    #[arg(long, value_name = "GROUP", default_value = "agent-run-audit")]
    audit_group: String,
    /// Its members also control every run, and answer its questions
    #[arg(long, value_name = "GROUP", default_value = "agent-run-admin")]
    admin_group: String,
    /// How many live runs one user may have
    #[arg(long, value_name = "N", default_value = "256")]
    runs_per_user: u16,
    /// How much one user's runs may add to the record in a day
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    record_per_user: u64,
    #[command(flatten)]
    keep: Keep,
    /// Serve /metrics and /health on a loopback address or a Unix socket
    #[arg(long, value_name = "ADDRESS:PORT|PATH")]
    metrics: Option<Endpoint>,
    /// Serve nothing, and remove the programs and cgroups that no run uses any more
    #[arg(long)]
    unload: bool,
}

pub fn daemon(options: Daemon) -> Result<i32> {
    let Daemon { audit_group, admin_group, runs_per_user, record_per_user, keep, metrics, unload } =
        options;
    if unload {
        agent_run_daemon::unload();
        return Ok(0);
    }
    _ = env_logger::try_init_from_env(
        env_logger::Env::new().filter_or("AGENT_RUN_LOG", "agent_run=info"),
    );
    let (runs_per_user, retention) = (runs_per_user.into(), keep.into());
    match agent_run_daemon::serve(Settings {
        audit_group,
        admin_group,
        runs_per_user,
        record_per_user,
        retention,
        metrics,
    })? {}
}
