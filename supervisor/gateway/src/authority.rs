//! The run's own certificate authority. Its key lives in the supervisor's memory, and dies with it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use agent_run_policy::net::Host;
use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::ToSpan;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::lock;

const MAX_REMEMBERED: usize = 256;

/// The host's authorities and the run's, as PEM and as a Java key store.
pub struct Stores {
    pub pem: Vec<u8>,
    pub java: Vec<u8>,
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// The host's, and then ours.
    trusted: Vec<CertificateDer<'static>>,
    /// Verifies servers against the host's store.
    pub client: ClientConfig,
    servers: Mutex<HashMap<Host, ServerConfig>>,
}

impl Authority {
    pub fn new() -> Result<Authority> {
        let found = rustls_native_certs::load_native_certs();
        found
            .errors
            .iter()
            .for_each(|error| log::warn!("some of the host's authorities are left out: {error}"));
        let (mut trusted, mut roots) = (found.certs, RootCertStore::empty());
        roots.add_parsable_certificates(trusted.iter().cloned());

        let (key, mut params) = (new_key()?, parameters(&[], "agent-run, for one run")?);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        trusted.push(params.self_signed(&key)?.into());
        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Authority {
            issuer: Issuer::new(params, key),
            trusted,
            client,
            servers: Mutex::default(),
        })
    }

    /// What to answer the agent with as `host`, speaking `protocol` if it asked for one.
    pub fn impersonate(&self, host: &Host, protocol: Option<&[u8]>) -> Result<Arc<ServerConfig>> {
        let mut servers = lock(&self.servers);
        if servers.len() == MAX_REMEMBERED {
            servers.clear();
        }
        if !servers.contains_key(host) {
            let name = host.to_string();
            let names = match host.is_localhost_address() {
                true => &["localhost", "127.0.0.1", "::1"][..],
                false => &[name.as_str()],
            };
            let (key, mut params) = (new_key()?, parameters(names, "agent-run gateway")?);
            params.use_authority_key_identifier_extension = true;
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
            let config = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
            servers.insert(host.clone(), config);
        }
        let mut config = servers[host].clone();
        config.alpn_protocols.extend(protocol.map(Vec::from));
        Ok(Arc::new(config))
    }

    pub fn stores(&self) -> Stores {
        let mut pem = Vec::new();
        // JKS: a magic number, the version, and a count of entries.
        let mut java = [0xfeed_feed, 2, self.trusted.len() as u32].map(u32::to_be_bytes).concat();
        for (number, certificate) in self.trusted.iter().enumerate() {
            pem.extend(b"-----BEGIN CERTIFICATE-----\n");
            BASE64_STANDARD
                .encode(certificate)
                .as_bytes()
                .chunks(64)
                .for_each(|line| pem.extend([line, b"\n"].concat()));
            pem.extend(b"-----END CERTIFICATE-----\n");

            const TRUSTED_CERTIFICATE: [u8; 4] = 2_u32.to_be_bytes();
            let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
            let (date, len) = ([0; 8], (certificate.len() as u32).to_be_bytes());
            java.extend(
                [
                    &TRUSTED_CERTIFICATE[..],
                    &text(&number.to_string()),
                    &date,
                    &text("X.509"),
                    &len,
                    certificate,
                ]
                .concat(),
            );
        }
        // Its checksum, which is keyed by the password that every Java ships with.
        let password = "changeit".bytes().flat_map(|byte| [0, byte]).collect::<Vec<_>>();
        let checksum = ring::digest::digest(
            &ring::digest::SHA1_FOR_LEGACY_USE_ONLY,
            &[&password[..], b"Mighty Aphrodite", &java].concat(),
        );
        java.extend(checksum.as_ref());
        Stores { pem, java }
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, and builds in seconds with only a C compiler"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// P-256 signs many times faster than the default curve, and a leaf's key signs in every handshake.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

/// Valid from yesterday, for a year.
fn parameters(names: &[&str], subject: &str) -> Result<CertificateParams> {
    let mut params =
        CertificateParams::new(names.iter().map(|it| it.to_string()).collect::<Vec<_>>())?;
    params.distinguished_name.push(DnType::CommonName, subject);
    let today = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()).date();
    [params.not_before, params.not_after] = [today - 1.day(), today + 1.year()]
        .map(|it| rcgen::date_time_ymd(it.year().into(), it.month() as u8, it.day() as u8));
    Ok(params)
}
