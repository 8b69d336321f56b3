//! One outgoing connection, from the broker's question to its last byte.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use agent_run_gateway::{dial, relay};
use agent_run_policy::Action;
use agent_run_sandbox::{Actor, Channel};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::observer::Observer;
use crate::readiness;

/// The agent's `connect` waits this long for the real one, so that it can fail as that does. Longer
/// would stall an event loop; a later failure resets the connection instead.
const REMOTE_GRACE: Duration = Duration::from_millis(5);
/// This machine answers at once, unless it is very busy.
const LOCAL_GRACE: Duration = Duration::from_secs(2);

impl Observer {
    /// The broker takes a closed channel for a denial, which lets a violation hold the call.
    pub async fn connect(
        self: Arc<Self>,
        actor: Actor,
        address: SocketAddr,
        broker: OwnedFd,
        mut ended: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let destination = self.gateway.destination(address);
        let broker = readiness::channel(Channel::<i32, ()>::from(broker))?;
        let mut upstream = pin!(async {
            let route = self.gateway.route(&destination).await;
            let blocked = route.judgement.blocks(self.policy.audits());
            let held = blocked.then(|| broker.as_fd().try_clone_to_owned()).transpose()?;
            self.record(
                &actor,
                Action::Connect,
                destination.to_string().as_bytes(),
                route.judgement,
                held,
            );
            if blocked { Ok(None) } else { dial(route.addresses).await.map(Some) }
        });

        let grace = if self.gateway.is_local(&destination) { LOCAL_GRACE } else { REMOTE_GRACE };
        let early = match timeout(grace, &mut upstream).await {
            Ok(Ok(None)) => return Ok(()),
            Ok(Err(error)) => {
                return broker
                    .get_ref()
                    .send(&error.raw_os_error().unwrap_or(libc::EHOSTUNREACH), &[]);
            }
            Ok(Ok(stream)) => stream,
            Err(_) => None,
        };
        // Whatever becomes of the agent's side, the attempt is judged and recorded below.
        _ = broker.get_ref().send(&0, &[]);
        let received = broker.async_io(Interest::READABLE, Channel::receive).await.ok().flatten();
        let upstream = if early.is_some() { early } else { upstream.await.ok().flatten() };
        let Some(agent) = received.and_then(|((), mut fds)| fds.pop()) else { return Ok(()) };
        let agent = TcpStream::from_std(agent.into())?;
        let Some(upstream) = upstream else { return agent.set_zero_linger() };
        relay(agent, upstream, async { _ = ended.wait_for(|ended| *ended).await }).await;
        Ok(())
    }
}
