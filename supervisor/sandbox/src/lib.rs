//! The walls around a run, and the broker that judges what walls cannot say.
//!
//! [`launch`] clones the run's PID 1 into new namespaces. That process builds the root, gives up
//! its privileges, starts the command, and then both reaps the run and serves as its broker. When
//! it ends, for whatever reason, the kernel ends every process of the run.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("agent-run supports Linux on x86-64");

mod broker;
mod channel;
mod command;
mod init;
mod launch;
mod message;
mod mirror;
mod reaper;
#[allow(unsafe_code)]
mod sys;
mod walls;

pub use broker::internet_address;
pub use channel::Channel;
pub use init::raise_descriptor_limit;
pub use launch::{Built, Plan, Remote, Sandbox, launch};
pub use message::{Actor, Command, Executables, Notice, Report, Status};
pub use reaper::FORWARDED;
pub use walls::identity::{User, override_own_permissions};
pub use walls::landlock::{confines_unix_sockets, landlock_abi};

use agent_run_policy::lock;
