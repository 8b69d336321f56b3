//! Package managers, from local packages and from a mock registry.

use std::fs;

use serde_json::json;

use super::{directory_of, put_first_on_path, tools};
use crate::support::{Lab, Server};

/// Serves `~/registry`, under the name `registry.test`, which `mix_in` has to find in the user's settings.
fn registry(lab: &Lab, mix_in: &str) -> (Server, String) {
    let root = lab.path("../registry");
    let server = Server::http(move |request, _| {
        let path = root.join(request.split(' ').nth(1).unwrap_or_default().trim_matches('/'));
        let page = fs::read(path.join("index.html")).map(|page| ("text/html", page));
        page.unwrap_or_else(|_| ("application/json", fs::read(path).unwrap_or_default()))
    });
    let hosts = "net.hosts = { 'registry.test' = '127.0.0.1' }";
    lab.policy(&format!(
        "extends = ['{mix_in}']\napprovals.timeout = '1s'\n{hosts}\nfiles.read = ['{}']",
        tools().display()
    ));
    let url = format!("http://registry.test:{}", server.port);
    (server, url)
}

#[test]
fn cargo_builds_with_a_toolchain_in_home_and_reuses_its_cache() {
    let lab = Lab::new();
    let (_server, url) = registry(&lab, "rust");
    // The invoking user's toolchain, in the places where rustup puts it.
    let (cargo, rustup) = (
        directory_of("rustup"),
        std::env::var("RUSTUP_HOME")
            .unwrap_or_else(|_| format!("{}/.rustup", std::env::var("HOME").unwrap())),
    );
    lab.host(&format!(
        "mkdir ~/.cargo; ln -s {} ~/.cargo/bin; ln -s {rustup} ~/.rustup",
        cargo.display()
    ));
    lab.write("../.cargo/credentials.toml", "");
    put_first_on_path(&lab, &[&lab.path("../.cargo/bin")]);

    let manifest =
        |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    for (directory, name) in [("../dep-1.0.0", "dep"), ("local", "local")] {
        lab.write(&format!("{directory}/Cargo.toml"), manifest(name));
        lab.write(&format!("{directory}/src/lib.rs"), "pub const N: u8 = 21;");
    }
    let sum = lab.host("mkdir -p ~/registry/dep/1.0.0; cd ~; tar cz dep-1.0.0 | tee registry/dep/1.0.0/download | sha256sum | cut -c-64");
    lab.write("../registry/config.json", json!({ "dl": url }).to_string());
    lab.write(
        "../registry/3/d/dep",
        json!({ "name": "dep", "vers": "1.0.0", "deps": [], "cksum": sum.trim(), "features": {} })
            .to_string(),
    );
    lab.write("../.cargo/config.toml", format!("[registries.mock]\nindex = 'sparse+{url}/'"));
    lab.write(
        "Cargo.toml",
        manifest("app")
            + "[dependencies]\nlocal.path = 'local'\ndep = { version = '1', registry = 'mock' }",
    );
    lab.write("src/main.rs", "fn main() { print!(\"{}\", dep::N + local::N) }");

    assert_eq!(lab.works("no cat ~/.cargo/credentials.toml; cargo run -q"), "42");
    assert_eq!(lab.works("rm -r target; cargo run -q --offline"), "42");
    assert!(!lab.exists("../.cargo/registry"));
}

#[test]
fn npm_and_pnpm_install_reuse_their_caches_and_plant_no_hook() {
    let lab = Lab::new();
    let (_server, url) = registry(&lab, "node");
    put_first_on_path(&lab, &[&directory_of("node"), &tools().join("node_modules/.bin")]);
    lab.write("../package/package.json", json!({ "name": "dep", "version": "1.0.0" }).to_string());
    lab.write("../package/index.js", "module.exports = 42");
    let digest = "import base64, hashlib, sys; print(base64.b64encode(hashlib.sha512(sys.stdin.buffer.read()).digest()).decode())";
    let sum = lab.host(&format!(
        "git init -q; tar -C {}/node_modules -czf husky.tgz --transform s/^husky/package/ husky
        cd ~; mkdir registry package/.vscode; touch package/.env package/.vscode/tasks.json; tar cz package | tee registry/dep.tgz | python3 -c '{digest}'",
        tools().display()
    ));
    let version = json!({ "name": "dep", "version": "1.0.0", "dist": { "tarball": format!("{url}/dep.tgz"), "integrity": format!("sha512-{}", sum.trim()) } });
    let document = json!({ "name": "dep", "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": version }, "time": { "1.0.0": "2020-01-01T00:00:00Z" } });
    lab.write("../registry/dep", document.to_string());
    lab.write("../.npmrc", format!("registry={url}/"));
    lab.write(".npmrc", "audit=false");
    let dependencies = json!({ "dep": "1", "husky": "file:husky.tgz" });
    lab.write(
        "package.json",
        json!({ "name": "app", "scripts": { "prepare": "husky" }, "dependencies": dependencies })
            .to_string(),
    );

    for manager in ["npm", "pnpm"] {
        for flags in ["", "--offline"] {
            let script = format!(
                "rm -rf node_modules; {manager} install {flags} >&2; test -e node_modules/dep/.env; node -p 'require(\"dep\")'"
            );
            assert_eq!(lab.works(&script), "42\n");
        }
    }
    lab.host("no git config core.hooksPath; no test -e .husky/_/pre-commit; no test -e ~/.npm");
}

#[test]
fn pip_and_uv_install_and_reuse_their_caches() {
    let lab = Lab::new();
    let (_server, url) = registry(&lab, "python");
    lab.host(&format!(
        "mkdir -p ~/.local/bin; cp {}/python/bin/uv ~/.local/bin",
        tools().display()
    ));
    put_first_on_path(&lab, &[&lab.path("../.local/bin")]);
    let wheel = "dep-1.0-py3-none-any.whl";
    lab.write("../dep.py", "N = 42");
    lab.write("../dep-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n");
    lab.write(
        "../dep-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    lab.write("../dep-1.0.dist-info/RECORD", "dep.py,,\n");
    lab.write("../registry/dep/index.html", format!("<a href='/{wheel}'>{wheel}</a>"));
    lab.host(&format!("cd ~; python3 -m zipfile -c registry/{wheel} dep.py dep-1.0.dist-info; cp registry/{wheel} project"));

    lab.write(
        "../.config/pip/pip.conf",
        format!("[global]\nindex-url = {url}\ntrusted-host = registry.test"),
    );
    lab.set_env("UV_DEFAULT_INDEX", &url);

    let check = "venv/bin/python -c 'import dep; print(dep.N)'";
    let pip = "venv/bin/pip -q --disable-pip-version-check";
    let script = format!(
        "python3 -m venv venv; {pip} install ./{wheel}; {check}; {pip} uninstall -y dep
        {pip} install dep; {check}"
    );
    assert_eq!(lab.works(&script), "42\n42\n");
    for flags in ["", "--offline"] {
        assert_eq!(
            lab.works(&format!(
                "rm -r venv; uv -q venv venv; uv -q pip install {flags} -p venv dep; {check}"
            )),
            "42\n"
        );
    }
    assert!(!lab.exists("../.cache/uv") && !lab.exists("../.cache/pip"));
}

#[test]
fn a_private_registry_works_with_a_placeholder_for_its_token() {
    let (lab, site) = crate::requests::site(
        "net.allow = ['api.test:PORT']\nsecrets.NPM_TOKEN = { from = 'command:echo dummy-token', hosts = ['api.test'] }",
    );
    put_first_on_path(&lab, &[&directory_of("node")]);
    let url = format!("//api.test:{}/", site.port);
    lab.write("../package/package.json", json!({ "name": "dep", "version": "1.0.0" }).to_string());
    let version = json!({ "name": "dep", "version": "1.0.0", "dist": { "tarball": format!("https:{url}dep.tgz") } });
    lab.write("../site/dep", json!({ "name": "dep", "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": version } }).to_string());
    lab.host("cd ~; tar czf site/dep.tgz package; echo {} > project/package.json");
    lab.write(".npmrc", format!("registry=https:{url}\n{url}:_authToken=${{NPM_TOKEN}}\naudit=false\nupdate-notifier=false"));
    lab.works("npm install dep; test -e node_modules/dep/package.json");
    let seen = site.seen();
    assert!(
        seen.len() >= 2
            && seen.iter().all(|request| request.contains("authorization: Bearer dummy-token\n")),
        "{seen:?}"
    );
}
