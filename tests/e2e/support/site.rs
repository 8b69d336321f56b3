//! A mock web site: HTTP/1.1, HTTP/2, server-sent events and WebSocket, with TLS and without.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::Lab;

pub struct Site {
    pub port: u16,
    shared: Arc<Shared>,
}

struct Shared {
    /// Each whole request: its first line, headers and body. A WebSocket's messages too.
    seen: Mutex<Vec<String>>,
    released: tokio::sync::Notify,
    /// Where files are served from.
    root: PathBuf,
}

impl Site {
    /// Its authority is the host's only one, and is also in the workspace as `site.pem`. In scripts,
    /// `$API` and `$OTHER` are two names for the site, which are pinned and not yet allowed.
    pub fn start(lab: &Lab) -> Site {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "mock authority");
        lab.write("site.pem", params.self_signed(&key).unwrap().pem());
        lab.set_env("SSL_CERT_FILE", lab.path("site.pem"));
        let (issuer, key) = (Issuer::new(params, key), KeyPair::generate().unwrap());
        let leaf =
            CertificateParams::new(["api.test", "other.test", "localhost"].map(String::from))
                .unwrap()
                .signed_by(&key, &issuer)
                .unwrap();
        #[expect(deprecated, reason = "it is the provider that the gateway is built with")]
        let config = rustls::ServerConfig::builder().with_no_client_auth();
        let mut config = config
            .with_single_cert(vec![leaf.into()], key.serialize_der().try_into().unwrap())
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let shared = Arc::new(Shared {
            seen: Mutex::default(),
            released: Default::default(),
            root: lab.path("../site"),
        });
        let site = Site { port: listener.local_addr().unwrap().port(), shared: shared.clone() };
        let accept = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let (shared, acceptor, mut first) = (shared.clone(), acceptor.clone(), [0]);
                tokio::spawn(async move {
                    stream.peek(&mut first).await?;
                    if first == [0x16] {
                        shared.serve(acceptor.accept(stream).await?).await
                    } else {
                        shared.serve(stream).await
                    }
                });
            }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(accept)
        });
        site
    }

    /// Sets a policy in which `PORT` stands for the site's. `rules` begin on line 2.
    pub fn policy(&self, lab: &Lab, rules: &str) {
        let (keys, tables) = rules
            .split_once("\n[")
            .map_or((rules, String::new()), |(keys, tables)| (keys, format!("[{tables}")));
        let hosts = "net.hosts = { 'api.test' = '127.0.0.1', 'other.test' = '127.0.0.1', 'unknown.test' = '127.0.0.1' }";
        let names = "env.set = { API = 'api.test:PORT', OTHER = 'other.test:PORT' }";
        lab.policy(
            &format!("{keys}\n{hosts}\n{names}\n{tables}").replace("PORT", &self.port.to_string()),
        );
    }

    /// What has arrived since the last call.
    pub fn seen(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.seen.lock().unwrap())
    }

    pub fn first_lines(&self) -> Vec<String> {
        self.seen().iter().map(|request| request.lines().next().unwrap().into()).collect()
    }
}

impl Shared {
    async fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> std::io::Result<()> {
        let service = hyper::service::service_fn(move |request| self.clone().answer(request));
        let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await
            .map_err(std::io::Error::other)
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> hyper::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let headers: String = head
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()))
            .collect();
        let line =
            format!("{} {} {:?}", head.method, head.uri.path_and_query().unwrap(), head.version);
        self.seen
            .lock()
            .unwrap()
            .push(format!("{line}\n{headers}\n{}", String::from_utf8_lossy(&body)));

        let header =
            |name| head.headers.get(name).map_or_default(|it| it.to_str().unwrap().to_owned());
        let (credentials, query) =
            (header("authorization"), head.uri.query().unwrap_or_default().to_owned());
        let whole = |bytes: Vec<u8>| Full::new(bytes.into()).boxed_unsync();
        let response = Response::builder();
        let response = match head.uri.path() {
            "/echo" => response.header("x-echo", &credentials).body(whole(credentials.into())),
            "/echo-slowly" => {
                let bytes = stream::iter(credentials.into_bytes()).then(|byte| async move {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                    Ok(Frame::data(vec![byte].into()))
                });
                response.body(StreamBody::new(bytes).boxed_unsync())
            }
            "/redirect" => response.status(302).header("location", query).body(whole(vec![])),
            "/unauthorized" => response.status(401).body(whole(vec![])),
            "/events" => {
                let events = stream::iter(["data: first\n\n", "data: second\n\n"])
                    .enumerate()
                    .then(move |(number, event)| {
                        let shared = self.clone();
                        async move {
                            if number > 0 {
                                shared.released.notified().await;
                            }
                            Ok(Frame::data(event.into()))
                        }
                    });
                response
                    .header("content-type", "text/event-stream")
                    .body(StreamBody::new(events).boxed_unsync())
            }
            "/release" => {
                self.released.notify_one();
                response.body(whole(vec![]))
            }
            "/socket" => {
                tokio::spawn(async move {
                    let mut socket = WebSocketStream::from_raw_socket(
                        TokioIo::new(upgrade.await.unwrap()),
                        Role::Server,
                        None,
                    )
                    .await;
                    while let Some(Ok(message)) = socket.next().await {
                        self.seen.lock().unwrap().push(message.to_string());
                        _ = socket.send(format!("{credentials}{message}").into()).await;
                    }
                });
                let accept = derive_accept_key(header("sec-websocket-key").as_bytes());
                response
                    .status(101)
                    .header("upgrade", "websocket")
                    .header("connection", "upgrade")
                    .header("sec-websocket-accept", accept)
                    .body(whole(vec![]))
            }
            path => match std::fs::read(self.root.join(&path[1..])) {
                Ok(file) if query.starts_with("encoding=") => {
                    response.header("content-encoding", &query[9..]).body(whole(file))
                }
                Ok(file) => response.body(whole(file)),
                Err(_) if path.contains(".git/") => response.status(404).body(whole(vec![])),
                Err(_) => response.body(whole("ok\n".into())),
            },
        };
        Ok(response.unwrap())
    }
}
