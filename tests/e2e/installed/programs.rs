//! Compilers, debuggers, browsers and other runtimes.

use super::{directory_of, put_first_on_path};
use crate::support::{Lab, Server};

#[test]
fn a_c_program_compiles_runs_and_can_be_debugged_while_another_is_denied() {
    let lab = Lab::with_policy("exec.deny = ['uname']");
    lab.write(
        "t.c",
        "#include <stdio.h>\nint main(void) { int answer = 42; printf(\"%d\\n\", answer); }",
    );
    let shown = lab.works("cc -g t.c && ./a.out; no uname; gdb -q -batch -ex 'break printf' -ex run -ex up -ex 'print answer' ./a.out");
    assert!(shown.starts_with("42\n") && shown.ends_with("= 42\n"), "{shown}");
}

#[test]
fn headless_chromium_takes_a_screenshot() {
    let server = Server::http(|_, _| ("text/html", "<body style='background: green'>".into()));
    let lab = Lab::with_policy(&format!(
        "net.allow = ['site.test:{}']\nnet.hosts = {{ 'site.test' = '127.0.0.1' }}",
        server.port
    ));
    let quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
    lab.works(&format!(
        "chromium --headless --no-sandbox {quiet} --screenshot=shot.png http://site.test:{}/",
        server.port
    ));
    assert!(
        std::fs::read(lab.path("shot.png")).unwrap().starts_with(b"\x89PNG")
            && server.connections() > 0
    );
}

#[test]
fn node_and_java_reach_an_allowed_host_by_name() {
    let server = Server::saying("hello");
    let lab = Lab::with_policy(&format!(
        "net.allow = ['api.test:{}']\nnet.hosts = {{ 'api.test' = '127.0.0.1' }}",
        server.port
    ));
    put_first_on_path(&lab, &[&directory_of("node")]);
    let url = format!("http://api.test:{}/", server.port);
    lab.write("get.mjs", format!("process.stdout.write(await (await fetch('{url}')).text())"));
    let java = format!(
        "java.net.URI.create(\"{url}\").toURL().openStream().transferTo(System.out); System.out.flush();"
    );
    lab.write(
        "Get.java",
        format!(
            "class Get {{ public static void main(String[] args) throws Exception {{ {java} }} }}"
        ),
    );
    assert_eq!(lab.works("node get.mjs; java Get.java"), "hellohello");
}

#[test]
fn common_clients_trust_an_opened_connection_with_no_set_up() {
    let (lab, site) = crate::requests::site("net.allow = ['GET api.test:PORT/**']");
    put_first_on_path(&lab, &[&directory_of("node")]);
    lab.host("git init -q ~/work; git -C ~/work commit -q --allow-empty -m ok; git clone -q --bare ~/work ~/site/r.git; git -C ~/site/r.git update-server-info");
    let url = format!("https://api.test:{}", site.port);
    let java = format!(
        "System.out.print(java.net.http.HttpClient.newHttpClient().send(java.net.http.HttpRequest.newBuilder(java.net.URI.create(\"{url}\")).build(), java.net.http.HttpResponse.BodyHandlers.ofString()).body());"
    );
    lab.write(
        "Get.java",
        format!(
            "class Get {{ public static void main(String[] args) throws Exception {{ {java} }} }}"
        ),
    );
    let script = format!(
        "env -i /usr/bin/curl -sS {url}; git clone -q {url}/r.git; git -C r log --format=%s; java Get.java
        for library in requests httpx; do python3 -c \"import $library; print($library.get('{url}').text, end='')\"; done
        node -e \"fetch('{url}').then(it => it.text()).then(it => process.stdout.write(it))\""
    );
    assert_eq!(lab.works(&script), "ok\n".repeat(6));
}

#[test]
fn content_rules_see_through_every_common_encoding() {
    let (lab, _site) = crate::requests::site(crate::content::RULES);
    lab.python(
        "
import brotli, gzip, os, requests, zlib, zstandard
encoders = {'br': brotli.compress, 'deflate': zlib.compress, 'zstd': zstandard.compress,
            'gzip': lambda text: gzip.compress(text[:4]) + gzip.compress(text[4:]), 'deflate, gzip': lambda text: gzip.compress(zlib.compress(text))}
for name, encode in encoders.items():
    post = lambda text: requests.post('https://' + os.environ['API'], encode(text), headers={'Content-Encoding': name}).status_code
    assert (post(b'project-12'), post(b'project-1234')) == (200, 403), name
",
    );
}
