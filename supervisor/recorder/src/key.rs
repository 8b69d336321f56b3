//! The record's Ed25519 key.

use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs};

use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::json;
use crate::{Result, anchor, at, open_private};

/// Bytes that are hexadecimal in text, and a blob in the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hex<const N: usize>(pub [u8; N]);

pub type Digest = Hex<32>;
pub type Signature = Hex<64>;
pub type PublicKey = Hex<32>;

pub struct Key(Ed25519KeyPair);

impl Key {
    /// Reads the key in `directory`, or makes it together with the first anchor.
    pub fn obtain(directory: &Path) -> Result<Key> {
        let path = directory.join("record.key");
        let from_seed = |seed: &[u8]| Ed25519KeyPair::from_seed_unchecked(seed).map(Key).ok();
        if let Some(key) = fs::read(&path).ok().and_then(|seed| from_seed(&seed)) {
            return Ok(key);
        }
        let make = || {
            // Several first runs may start together.
            let (mut file, mut seed) = (open_private(&path)?, Vec::new());
            file.lock()?;
            let is_new = file.read_to_end(&mut seed)? == 0;
            if is_new {
                seed = vec![0; 32];
                SystemRandom::new()
                    .fill(&mut seed)
                    .map_err(|_| io::Error::other("no randomness"))?;
            }
            let key = from_seed(&seed).ok_or(io::Error::other("it is not a key"))?;
            if is_new {
                anchor::create_head(directory, &key)?;
                file.write_all(&seed)?;
                file.sync_all()?;
            }
            Ok(key)
        };
        make().map_err(at(&path))
    }

    pub fn public(&self) -> PublicKey {
        Hex(std::array::from_fn(|index| self.0.public_key().as_ref()[index]))
    }

    pub fn sign(&self, claim: &impl Serialize) -> Signature {
        let signature = self.0.sign(json(claim).as_bytes());
        Hex(std::array::from_fn(|index| signature.as_ref()[index]))
    }
}

impl PublicKey {
    pub(crate) fn signed(&self, claim: &impl Serialize, signature: &Signature) -> bool {
        UnparsedPublicKey::new(&ED25519, self.0)
            .verify(json(claim).as_bytes(), &signature.0)
            .is_ok()
    }
}

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl<const N: usize> FromStr for Hex<N> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; N];
        let decoded = hex::decode_to_slice(text, &mut bytes);
        decoded.map(|()| Hex(bytes)).map_err(|_| format!("expected {} hexadecimal digits", 2 * N))
    }
}

impl<const N: usize> Serialize for Hex<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl<const N: usize> ToSql for Hex<N> {
    fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(to)
    }
}

impl<const N: usize> FromSql for Hex<N> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        FromSql::column_result(value).map(Hex)
    }
}
