//! The gateway beside a direct connection and srt's proxy, with curl against a server on loopback.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

use super::{Bench, contenders, interleave};

const REQUESTS: u32 = 2000;
const GIB: usize = 1 << 30;

/// Is a TLS server, starts a run that holds connections to it, and writes down the supervisor's peak.
const HOLD: &str = r#"
import os, resource, socket, ssl, subprocess, sys
COUNT, (side, state, place) = 2000, sys.argv[1:4]
resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
def frame(kind, flags, stream, payload=b''):
    return len(payload).to_bytes(3, 'big') + bytes([kind, flags, 0, 0, 0, stream]) + payload
settings = frame(4, 0, 0)
exchanges = {
    'http/1.1': (b'GET /held HTTP/1.1\r\nHost: held.test\r\n\r\n',
                 b'HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\ndone' % (5 if state == 'streaming' else 4)),
    'h2': (b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n' + settings + frame(1, 5, 1, b'\x82\x87\x04\x05/held\x01\x09held.test'),
           settings + frame(4, 1, 0) + frame(1, 4, 1, b'\x88') + frame(0, 1, 1, b'done')),
}
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if side == 'server' else ssl._create_unverified_context()
context.set_ecdh_curve('prime256v1')
context.set_alpn_protocols({'h2': ['h2'], 'either': ['h2', 'http/1.1']}.get(state, ['http/1.1']))
def secure(plain, **how):
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.settimeout(30)
    return context.wrap_socket(plain, **how)
def expect(stream, *marks):
    seen = b''
    while not any(mark in seen for mark in marks):
        seen += stream.recv(4096) or sys.exit('a connection was closed')

if side == 'client':
    held = [secure(socket.create_connection(('held.test', place)), server_hostname='held.test') for _ in range(COUNT)]
    for stream in held:
        stream.sendall(exchanges[stream.selected_alpn_protocol()][0])
        expect(stream, b'done')
    print(flush=True)
    sys.exit(sys.stdin.read() or None)

context.load_cert_chain('held.pem', 'held.key')
listener = socket.create_server(('127.0.0.1', 0))
listener.settimeout(30)
port = str(listener.getsockname()[1])
entry = f'held.test:{port}' if state == 'relayed' else f'GET held.test:{port}/**'
with open('../held.toml', 'w') as policy:
    policy.write(f"version = 1\nnet.allow = ['{entry}']\nnet.hosts = {{ 'held.test' = '127.0.0.1' }}")
run = subprocess.Popen([place, '-p', '../held.toml', '--', 'python3', 'hold.py', 'client', state, port],
                       stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, 'SSL_CERT_FILE': os.path.abspath('held.pem')})
held = [secure(listener.accept()[0], server_side=True) for _ in range(COUNT)]
for stream in held:
    expect(stream, exchanges['http/1.1'][0], frame(1, 5, 1)[3:])
    stream.sendall(exchanges[stream.selected_alpn_protocol()][1])
assert run.stdout.readline()
with open(f'/proc/{run.pid}/status') as status, open('peak', 'w') as peak:
    peak.write(status.read().split('VmHWM:')[1].split()[0])
run.communicate()
"#;

pub fn run(bench: &Bench, rounds: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    // curl makes one connection at a time.
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = serve(&stream)));

    let policy = format!(
        "[net]\nallow = ['localhost:{port}', 'plain.test:{port}', 'GET ruled.test:{port}/**']\n\
         hosts = {{ 'plain.test' = '127.0.0.1', 'ruled.test' = '127.0.0.1' }}"
    );
    let settings = r#"{ "network": { "allowedDomains": ["127.0.0.1"], "deniedDomains": [] },
        "filesystem": { "denyRead": [], "allowWrite": ["."], "denyWrite": [] } }"#;
    let settings = bench.write("srt.json", settings)?;
    let ours = bench.confined("policy.toml", &policy)?;
    let srt =
        contenders::on_path("srt").map(|srt| vec![srt, "--settings".into(), settings, "--".into()]);
    let contenders = [
        ("direct", Some(Vec::new()), "127.0.0.1"),
        ("agent-run, relayed", Some(ours.clone()), "127.0.0.1"),
        ("agent-run, Host checked", Some(ours.clone()), "plain.test"),
        ("agent-run, HTTP rule", Some(ours), "ruled.test"),
        ("srt", srt, "127.0.0.1"),
    ];
    let medians = |path: &str| {
        interleave(contenders.len(), rounds, |at| {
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
        let [large, kept, fresh] = [&large, &kept, &fresh].map(|seconds| seconds[at] - start[at]);
        let requests = f64::from(REQUESTS);
        println!(
            "{name:26}{:>14.2}{:>22.0}{:>26.3}",
            1.0 / large,
            requests / kept,
            fresh * 1e3 / requests
        );
    }
    println!("Medians, with start-up subtracted. srt takes part if it is on PATH.");
    memory(bench)
}

fn memory(bench: &Bench) -> Result<()> {
    let workspace = &bench.workspace;
    std::fs::write(workspace.join("hold.py"), HOLD)?;
    let certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
        -keyout held.key -out held.pem -subj /CN=held.test -addext subjectAltName=DNS:held.test \
        -addext basicConstraints=CA:FALSE";
    bench.time(&[], &Vec::from_iter(certify.split(' ')))?;
    println!("\nThe supervisor's peak resident memory, with 2,000 TLS connections open:");
    let supervisor = bench.path("agent-run");
    for (name, state) in [
        ("relayed", "relayed"),
        ("opened, HTTP/1.1, after a request", "idle"),
        ("opened, either, after a request", "either"),
        ("opened, only HTTP/2, after a request", "h2"),
        ("opened, HTTP/1.1, within an answer", "streaming"),
    ] {
        bench.time(&[], &["python3", "hold.py", "server", state, &supervisor])?;
        let kibibytes: f64 = std::fs::read_to_string(workspace.join("peak"))?.parse()?;
        println!("{name:36}{:>6.0} MB", kibibytes * 1024.0 / 1e6);
    }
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
