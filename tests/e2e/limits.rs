//! `limits.requests` and `limits.upload`.

use std::io::{BufReader, Read};

use crate::requests::{STATUS, site};
use crate::support::{Lab, Server};

#[test]
fn past_a_total_of_requests_they_are_refused() {
    let (lab, site) = site("limits.requests = 3\nnet.allow = ['api.test:PORT']");
    let script = "curl -s -o /dev/null -w '%{http_code} ' https://$API/[1-2] http://$API/[3-4] | tr -dc '0-9 ' | cut -c-16";
    assert!(lab.works(script).starts_with("200 200 200 "));
    assert_eq!(site.seen().len(), 3);
    lab.assert_denied(&[("request", "/4", "policy.toml:2")]);
    assert_eq!(
        lab.works(&format!("{STATUS}; for n in 1 2 3 4; do status https://$API; done")),
        "200 200 200 403 "
    );
}

#[test]
fn past_a_rate_the_answer_is_429_and_a_restart_does_not_help() {
    let (lab, _site) = site("limits.requests = '3/hour'\nnet.allow = ['api.test:PORT']");
    let twice = format!(
        "{STATUS}; status https://$API; status -D head https://$API; grep -i retry-after head | cut -c14-16 || true"
    );
    assert_eq!(lab.works(&twice), "200 200 ");
    assert!(lab.works(&twice).starts_with("200 429 36"));
}

#[test]
fn no_more_than_the_upload_limit_leaves() {
    let (sender, received) = std::sync::mpsc::channel();
    let server = Server::raw(move |stream| {
        sender
            .send(BufReader::new(stream).bytes().map_while(Result::ok).count())
            .map_err(std::io::Error::other)
    });
    let lab = Lab::with_policy(&format!(
        "limits.upload = '100KiB'\nnet.allow = ['localhost:{}']",
        server.port
    ));
    let send =
        |size| format!("busybox head -c {size} /dev/zero | busybox nc localhost {}", server.port);
    lab.works(&format!("{}; {} || true", send(60_000), send(60_000)));
    let sizes: Vec<_> = received.iter().take(2).collect();
    assert!(sizes[0] == 60_000 && sizes[0] + sizes[1] <= 100 << 10, "{sizes:?}");
    lab.assert_denied(&[("connect", &server.port.to_string(), "policy.toml:2")]);

    let (lab, site) = site("limits.upload = '100KiB/day'\nnet.allow = ['POST api.test:PORT/**']");
    lab.write("data", vec![b'x'; 60_000]);
    assert_eq!(lab.works(&format!("{STATUS}; status -d @data https://$API; status -d @data https://$API; status -d small https://$API")), "200 429 200 ");
    assert_eq!(site.seen().len(), 2);
}
