//! Where clients look for the authorities that they trust.

use std::path::{Path, PathBuf};

use crate::Context;
use crate::exec::find_program;

/// The host's authorities and the run's own, in a form that some clients read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Pem,
    Java,
}

/// The run's own copy, for the clients that bring their own store and need to be told.
pub const BUNDLE: &str = "/dev/.authorities.pem";

pub(crate) const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

/// The stores that the run's replace, where they exist.
pub(super) fn host_stores(context: &Context) -> impl Iterator<Item = (PathBuf, Store)> {
    let system = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/cert.pem",
        "/etc/ssl/ca-bundle.pem",
    ];
    let on_path = find_program("java".as_ref(), context.search_path())
        .and_then(|java| Some(java.canonicalize().ok()?.parent()?.parent()?.to_owned()));
    let runtimes = on_path.into_iter().chain(context.var("JAVA_HOME").map(PathBuf::from));
    let java = runtimes.map(|home| (home.join("lib/security/cacerts"), Store::Java));
    system.map(|path| (Path::new(path).into(), Store::Pem)).into_iter().chain(java)
}
