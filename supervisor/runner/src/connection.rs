//! One outgoing connection, from the broker's question to its last byte.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use agent_run_gateway::{Connection, Witness};
use agent_run_policy::net::Client;
use agent_run_policy::{Action, Judgement, OnViolation};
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
    /// Records what the gateway decides for `actor`. A violation holds up the whole gateway until
    /// the run has been resumed or killed.
    pub fn witness(self: &Arc<Self>, actor: Actor) -> Witness {
        let observer = self.clone();
        Arc::new(move |action, target, judgement| {
            let holds = !judgement.allowed && observer.policy.on_violation != OnViolation::Deny;
            let (released, held) = holds.then(io::pipe).and_then(Result::ok).unzip();
            observer.record(&actor, action, target.as_bytes(), judgement, held.map(OwnedFd::from));
            _ = released.map(|mut pipe| pipe.read(&mut [0]));
        })
    }

    pub async fn connect(
        self: Arc<Self>,
        actor: Actor,
        address: SocketAddr,
        client: Client,
        broker: OwnedFd,
        mut ended: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let (gateway, witness) = (&self.gateway, self.witness(actor));
        let destination = gateway.destination(address);
        let target = destination.to_string();
        let broker = readiness::channel(Channel::<i32, ()>::from(broker))?;
        let Ok(_place) = self.places.try_acquire() else {
            witness(
                Action::Connect,
                &target,
                Judgement::wall("the run has too many connections open"),
            );
            return broker.get_ref().send(&libc::ENOBUFS, &[]);
        };
        let mut dialling = Box::pin(async {
            let route = gateway.route(&destination, &client).await;
            witness(Action::Connect, &target, route.judgement.clone());
            if route.judgement.blocks(self.policy.audits()) {
                return Err(io::Error::from_raw_os_error(libc::EACCES));
            }
            let upstream = gateway.dial(&destination, &route).await.inspect_err(|error| {
                // The agent cannot be told of a proxy's refusal, so the user is.
                if error.kind() == io::ErrorKind::Other {
                    self.record(
                        &Actor::default(),
                        Action::Connect,
                        target.as_bytes(),
                        Judgement::wall(&error.to_string()),
                        None,
                    );
                }
            })?;
            Ok((
                Connection::new(
                    gateway.clone(),
                    destination.clone(),
                    client.clone(),
                    &route,
                    witness.clone(),
                ),
                upstream,
            ))
        });

        let grace = if gateway.is_local(&destination) { LOCAL_GRACE } else { REMOTE_GRACE };
        let early = match timeout(grace, &mut dialling).await {
            Ok(Err(error)) => {
                return broker
                    .get_ref()
                    .send(&error.raw_os_error().unwrap_or(libc::EHOSTUNREACH), &[]);
            }
            early => early.ok(),
        };
        // Whatever becomes of the agent's side, the attempt is judged and recorded below.
        _ = broker.get_ref().send(&0, &[]);
        let received = broker.async_io(Interest::READABLE, Channel::receive).await.ok().flatten();
        drop(broker);
        let dialled =
            async move { if let Some(early) = early { early } else { dialling.await } }.await;
        let Some(agent) = received.and_then(|((), mut fds)| fds.pop()) else { return Ok(()) };
        let agent = TcpStream::from_std(agent.into())?;
        let Ok((connection, upstream)) = dialled else { return agent.set_zero_linger() };
        connection.serve(agent, upstream, async { _ = ended.wait_for(|ended| *ended).await }).await
    }
}
