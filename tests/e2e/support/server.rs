//! A mock HTTP server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub struct Server {
    pub port: u16,
    connections: Arc<AtomicUsize>,
}

impl Server {
    /// Hands each connection to `serve`.
    pub fn raw(serve: impl Fn(TcpStream) -> std::io::Result<()> + Send + Sync + 'static) -> Server {
        Server::at("127.0.0.1:0", serve)
    }

    /// Any address but loopback's is for a test's own network namespace.
    pub fn at(
        address: &str,
        serve: impl Fn(TcpStream) -> std::io::Result<()> + Send + Sync + 'static,
    ) -> Server {
        let listener = TcpListener::bind(address).unwrap();
        let server =
            Server { port: listener.local_addr().unwrap().port(), connections: Arc::default() };
        let (connections, serve) = (server.connections.clone(), Arc::new(serve));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                connections.fetch_add(1, SeqCst);
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream));
            }
        });
        server
    }

    /// `answer` gets a request's first line and body, and gives a content type and a body.
    pub fn http(
        answer: impl Fn(&str, &str) -> (&'static str, Vec<u8>) + Send + Sync + 'static,
    ) -> Server {
        Server::raw(move |stream| {
            let mut reader = BufReader::new(&stream);
            let head: Vec<_> = reader
                .by_ref()
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head.iter().find_map(|line| {
                line.to_lowercase().strip_prefix("content-length: ")?.parse().ok()
            });
            let mut body = String::new();
            reader.take(length.unwrap_or(0)).read_to_string(&mut body)?;
            let (kind, body) = answer(head.first().map_or("", String::as_str), &body);
            write!(
                &stream,
                "HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                body.len()
            )?;
            (&stream).write_all(&body)
        })
    }

    pub fn saying(text: &'static str) -> Server {
        Server::http(move |_, _| ("text/plain", text.into()))
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }
}
