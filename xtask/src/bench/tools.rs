//! One MCP call on standard input and output, with and without `agent-run mcp` in between.

use anyhow::Result;

use super::{Bench, interleave};

/// Makes one call after another, each with other arguments, and writes down their median and mean.
const CLIENT: &str = r#"
import json, statistics, subprocess, sys, time
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
def call(number):
    params = {'name': 'refund', 'arguments': {'order': f'A-{number}', 'amount': number % 500, 'note': 'It came broken.'}}
    line = json.dumps({'jsonrpc': '2.0', 'id': number, 'method': 'tools/call', 'params': params}).encode() + b'\n'
    started = time.perf_counter()
    server.stdin.write(line)
    server.stdin.flush()
    answer = server.stdout.readline()
    took = time.perf_counter() - started
    assert b'refunded' in answer, answer
    return took
times = [call(number) for number in range(5500)][500:]
server.communicate()
with open('timed', 'w') as timed:
    print(statistics.median(times), statistics.mean(times), file=timed)
"#;

const SERVER: &str = r#"
import json, sys
for line in sys.stdin:
    result = {'content': [{'type': 'text', 'text': 'refunded'}]}
    print(json.dumps({'jsonrpc': '2.0', 'id': json.loads(line)['id'], 'result': result}), flush=True)
"#;

const POLICY: &str = r#"version = 1
limits.tool_calls = 1_000_000
[tools]
allow = ["read_*", "refund"]
deny = [{ tool = "refund", when_any = { amount = { gt = 500 }, note = { matches = "(?i)urgent" } } }]
"#;

pub fn run(bench: &Bench, rounds: usize) -> Result<()> {
    let (binary, policy) = (bench.path("agent-run"), bench.write("tools.toml", POLICY)?);
    let prefixes = [&[][..], &[&binary, "mcp", "-p", &policy, "--"]];
    println!("{:12}{:>12}{:>16}{:>12}", "us a call", "direct", "agent-run mcp", "added");
    for (field, name) in ["median", "mean"].into_iter().enumerate() {
        let times = interleave(prefixes.len(), rounds, |at| {
            let words = [&["python3", "-c", CLIENT], prefixes[at], &["python3", "-c", SERVER]];
            bench.time(&[], &words.concat())?;
            let timed = std::fs::read_to_string(bench.workspace.join("timed"))?;
            Ok(timed.split_whitespace().nth(field).unwrap_or_default().parse::<f64>()? * 1e6)
        })?;
        let (direct, judged) = (times[0], times[1]);
        println!("{name:12}{direct:>12.1}{judged:>16.1}{:>12.1}", judged - direct);
    }
    println!(
        "Of 5,000 calls in a row, each recorded. Each figure is the median of {rounds} rounds."
    );
    Ok(())
}
