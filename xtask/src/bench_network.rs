//! The gateway beside a direct connection and srt's proxy, with curl against a server on loopback.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

use crate::bench::{Bench, interleave};

const REQUESTS: u32 = 2000;
const GIB: usize = 1 << 30;

pub fn run(bench: &Bench, rounds: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    // curl makes one connection at a time.
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = serve(&stream)));

    let path = |name: &str| bench.home.join(name).display().to_string();
    let policy = format!(
        "version = 1\n[net]\nallow = ['localhost:{port}', 'plain.test:{port}', 'GET ruled.test:{port}/**']\n\
         hosts = {{ 'plain.test' = '127.0.0.1', 'ruled.test' = '127.0.0.1' }}"
    );
    std::fs::write(path("policy.toml"), policy)?;
    let settings = r#"{ "network": { "allowedDomains": ["127.0.0.1"], "deniedDomains": [] },
        "filesystem": { "denyRead": [], "allowWrite": ["."], "denyWrite": [] } }"#;
    std::fs::write(path("srt.json"), settings)?;
    let ours = vec![path("agent-run"), "-p".into(), path("policy.toml"), "--".into()];
    let srt = std::env::var("SRT")
        .ok()
        .map(|srt| vec![srt, "--settings".into(), path("srt.json"), "--".into()]);
    let contenders = [
        ("direct", Some(Vec::new()), "127.0.0.1"),
        ("agent-run, relayed", Some(ours.clone()), "127.0.0.1"),
        ("agent-run, Host checked", Some(ours.clone()), "plain.test"),
        ("agent-run, HTTP rule", Some(ours), "ruled.test"),
        ("srt", srt, "127.0.0.1"),
    ];
    let medians = |path: &str| {
        interleave::<5>(rounds, |at| {
            let (_, Some(prefix), host) = &contenders[at] else { return Ok(f64::NAN) };
            // srt exempts loopback from its own proxy, and would then reach nothing.
            bench.time(
                prefix,
                &["curl", "-fsS", "--noproxy", "none", &format!("http://{host}:{port}/{path}")],
            )
        })
    };
    let start = medians("keep")?;
    let [large, kept, fresh] =
        ["large".into(), format!("keep?[0-{REQUESTS}]"), format!("close?[0-{REQUESTS}]")]
            .map(|path| medians(&path));
    let (large, kept, fresh) = (large?, kept?, fresh?);

    println!(
        "{:26}{:>14}{:>22}{:>26}",
        "", "GiB a second", "requests a second", "ms for a new connection"
    );
    for (at, (name, ..)) in contenders.iter().enumerate().filter(|(_, it)| it.1.is_some()) {
        let [large, kept, fresh] = [large, kept, fresh].map(|seconds| seconds[at] - start[at]);
        let requests = f64::from(REQUESTS);
        println!(
            "{name:26}{:>14.2}{:>22.0}{:>26.3}",
            1.0 / large,
            requests / kept,
            fresh * 1e3 / requests
        );
    }
    println!("Medians, with start-up subtracted. To include srt, set SRT to its path.");
    Ok(())
}

fn serve(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut lines = BufReader::new(stream).lines().map_while(io::Result::ok);
    while let Some(request) = lines.next() {
        lines.find(String::is_empty);
        if request.contains("/close") {
            return stream
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok");
        } else if request.contains("/large") {
            stream.write_all(
                format!("HTTP/1.1 200 OK\r\ncontent-length: {GIB}\r\n\r\n").as_bytes(),
            )?;
            let piece = vec![0; 1 << 20];
            (0..GIB / piece.len()).try_for_each(|_| stream.write_all(&piece))?;
        } else {
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")?;
        }
    }
    Ok(())
}
