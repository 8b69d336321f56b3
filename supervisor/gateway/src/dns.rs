//! The DNS stub. It answers from memory alone, so no query leaves the run.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use agent_run_policy::net::HostName;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::{Gateway, lock, serve_each};

const TIME_TO_LIVE: u32 = 3600;
const MAX_STREAMS: usize = 32;
const STREAM_LIFETIME: Duration = Duration::from_secs(10);

impl Gateway {
    pub async fn serve_dns_datagrams(self: Arc<Self>, socket: UdpSocket) {
        let mut query = [0; 1500];
        loop {
            // An error here is an earlier answer's bounce, from a client that stopped waiting.
            if let Ok((len, client)) = socket.recv_from(&mut query).await
                && let Some(answer) = self.latest().answer(&query[..len])
            {
                _ = socket.send_to(&answer, client).await;
            }
        }
    }

    pub async fn serve_dns_streams(self: Arc<Self>, listener: TcpListener) {
        let accept = || async { Ok(self.clone().serve_stream(listener.accept().await?.0)) };
        serve_each(MAX_STREAMS, STREAM_LIFETIME, accept).await
    }

    async fn serve_stream(self: Arc<Self>, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            let answer = self.latest().answer(&query).ok_or(io::ErrorKind::InvalidData)?;
            stream.write_all(&[&(answer.len() as u16).to_be_bytes()[..], &answer].concat()).await?;
        }
    }

    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Message::from_vec(query)
            .ok()
            .filter(|it| it.metadata.message_type == MessageType::Query)?;
        let mut answer = Message::response(query.metadata.id, query.metadata.op_code);
        answer.metadata.recursion_desired = query.metadata.recursion_desired;
        answer.metadata.recursion_available = true;
        match (query.metadata.op_code, query.queries.as_slice()) {
            (OpCode::Query, [question]) => {
                match self.resolve(question) {
                    Ok(data) => answer.answers.extend(data.map(|data| {
                        Record::from_rdata(question.name().clone(), TIME_TO_LIVE, data)
                    })),
                    Err(code) => answer.metadata.response_code = code,
                }
                answer.add_query(question.clone());
            }
            _ => answer.metadata.response_code = ResponseCode::NotImp,
        }
        answer.to_vec().ok()
    }

    /// Every name gets an address, so that a denial comes with the connection, when the port and the
    /// program are known too.
    fn resolve(&self, question: &Query) -> Result<Option<RData>, ResponseCode> {
        let name: HostName =
            question.name().to_ascii().parse().map_err(|_| ResponseCode::NXDomain)?;
        let local = name.is_localhost()
            || name.as_str().ends_with(".localhost") && self.policy.net.pinned(&name).is_none();
        let stand_ins =
            || lock(&self.run.stand_ins).addresses(name.clone()).ok_or(ResponseCode::ServFail);
        Ok(match question.query_type() {
            RecordType::A if local => Some(Ipv4Addr::LOCALHOST.into()),
            RecordType::AAAA if local => Some(Ipv6Addr::LOCALHOST.into()),
            RecordType::A => Some(stand_ins()?.0.into()),
            RecordType::AAAA => Some(stand_ins()?.1.into()),
            _ => None,
        })
    }
}
