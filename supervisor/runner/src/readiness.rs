//! Waiting, on the gateway's runtime, for descriptors that are not tokio's own.

use std::io;
use std::os::fd::AsFd;

use agent_run_sandbox::Channel;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn channel<Out, In>(channel: Channel<Out, In>) -> io::Result<AsyncFd<Channel<Out, In>>> {
    rustix::io::ioctl_fionbio(channel.as_fd(), true)?;
    // SAFETY: a channel owns its descriptor, and never replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(channel, Interest::READABLE) }?)
}
