//! One outgoing connection, from the broker's question to its last byte.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use agent_run_gateway::{Connection, Witness};
use agent_run_policy::after::Blocks;
use agent_run_policy::{Judgement, OnViolation};
use agent_run_recorder::{Action, Detail};
use agent_run_sandbox::{Actor, Channel, Executables};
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

/// Records what the gateway decides for one process.
struct Watcher(Arc<Observer>, Actor);

impl Witness for Watcher {
    /// A violation holds up the whole gateway until the run has been resumed or killed.
    fn saw(&self, action: Action, target: &str, judgement: Judgement, detail: Detail) {
        // A connection that a reload has closed is no attempt of the agent's.
        let holds = !judgement.allowed
            && action != Action::Close
            && self.0.policy().on_violation != OnViolation::Deny;
        let (released, held) = holds.then(io::pipe).and_then(Result::ok).unzip();
        self.0.record(
            &self.1,
            action,
            target.as_bytes(),
            judgement,
            detail,
            held.map(OwnedFd::from),
        );
        _ = released.map(|mut pipe| pipe.read(&mut [0]));
    }

    fn ask<'a>(
        &'a self,
        action: Action,
        target: &'a str,
        judgement: Judgement,
    ) -> Pin<Box<dyn Future<Output = bool> + Send + 'a>> {
        Box::pin(self.0.ask(&self.1, (action, None, target.into()), judgement))
    }

    fn trigger(&self, blocks: Blocks, action: Action, target: &str) {
        self.0.trigger(&self.1, blocks, action, target.as_bytes());
    }
}

impl Observer {
    pub fn witness(self: &Arc<Self>, actor: Actor) -> Arc<dyn Witness> {
        Arc::new(Watcher(self.clone(), actor))
    }

    pub async fn connect(
        self: Arc<Self>,
        actor: Actor,
        address: SocketAddr,
        executables: Executables,
        broker: OwnedFd,
        mut ended: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let (gateway, witness) = (self.gateway(), self.witness(actor));
        let destination = gateway.destination(address);
        let broker = readiness::channel(Channel::<i32, ()>::from(broker))?;
        let Ok(_place) = self.places.try_acquire() else {
            let judgement = Judgement::wall("the run has too many connections open");
            witness.saw(Action::Connect, &destination.to_string(), judgement, Detail::default());
            return broker.get_ref().send(&libc::ENOBUFS, &[]);
        };
        let grace = if gateway.is_local(&destination) { LOCAL_GRACE } else { REMOTE_GRACE };
        let mut dialling = Box::pin(Connection::dial(gateway, destination, executables, witness));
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
