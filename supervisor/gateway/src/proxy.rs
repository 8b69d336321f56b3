//! Going out through the host's own proxy.

use std::ffi::OsStr;
use std::io;

use agent_run_policy::Context;
use agent_run_policy::net::Destination;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER: usize = 16 << 10;

pub struct Proxy(Matcher);

impl Proxy {
    pub fn new(context: &Context) -> anyhow::Result<Proxy> {
        let variable = |name: &str| {
            let spellings = [name.to_owned(), name.to_lowercase()];
            let value = spellings
                .iter()
                .filter_map(|name| context.env.get(OsStr::new(name)))
                .find(|it| !it.is_empty());
            value.map(|it| it.to_string_lossy().into_owned()).unwrap_or_default()
        };
        let matcher = Matcher::builder()
            .https(variable("HTTPS_PROXY"))
            .no(variable("NO_PROXY"))
            .build_strict();
        // Not quoted, since it may hold a password.
        matcher.map(Proxy).map_err(|_| {
            anyhow::anyhow!(
                "HTTPS_PROXY is not a proxy's URL, such as http://proxy.example.com:3128"
            )
        })
    }

    fn choose(&self, destination: &Destination) -> Option<Intercept> {
        self.0.intercept(&format!("https://{destination}").parse().ok()?)
    }

    pub fn serves(&self, destination: &Destination) -> bool {
        self.choose(destination).is_some()
    }

    /// An error has no errno, which would be taken for the destination's own answer.
    pub async fn tunnel(&self, destination: &Destination) -> io::Result<TcpStream> {
        let fail = |why: &dyn std::fmt::Display| {
            io::Error::other(format!("the proxy that HTTPS_PROXY names {why}"))
        };
        let proxy = self
            .choose(destination)
            .filter(|it| it.uri().scheme_str() == Some("http"))
            .ok_or_else(|| fail(&"is not an http:// one"))?;
        let address = (
            proxy.uri().host().unwrap_or_default().trim_matches(['[', ']']),
            proxy.uri().port_u16().unwrap_or(80),
        );
        let mut stream = TcpStream::connect(address)
            .await
            .map_err(|error| fail(&format!("cannot be reached: {error}")))?;
        let credentials = proxy
            .basic_auth()
            .and_then(|it| it.to_str().ok())
            .map(|it| format!("Proxy-Authorization: {it}\r\n"));
        let request = format!(
            "CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n{}\r\n",
            credentials.unwrap_or_default()
        );
        stream.write_all(request.as_bytes()).await?;

        // A byte at a time, since what follows the answer is the destination's.
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n") && answer.len() < MAX_ANSWER {
            answer.push(stream.read_u8().await.map_err(|_| fail(&"closed the connection"))?);
        }
        match answer.split(|byte| *byte == b' ').nth(1).and_then(|status| status.get(..3)) {
            Some([b'2', _, _]) if answer.len() < MAX_ANSWER => Ok(stream),
            status => Err(fail(&format!("answered {}", status.unwrap_or_default().escape_ascii()))),
        }
    }
}
