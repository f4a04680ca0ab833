//! Content digests.

use std::{fmt, io, str::FromStr};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::{Error, Result, error::invalid};

/// `sha256:` or `sha512:` and the hash in lower-case hex, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

const ALGORITHMS: [(&str, &Algorithm); 2] = [("sha256", &SHA256), ("sha512", &SHA512)];

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes);
        hasher.finish()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A hasher of the same kind.
    pub(crate) fn hasher(&self) -> Hasher {
        let (name, algorithm) = ALGORITHMS[usize::from(self.0.starts_with("sha512"))];
        Hasher(name, Context::new(algorithm))
    }

    pub(crate) fn verify(&self, content: Hasher) -> Result<()> {
        let found = content.finish();
        if found == *self { Ok(()) } else { Err(invalid!("its digest is {found}, not {self}")) }
    }

    pub(crate) fn verify_bytes(&self, content: &[u8]) -> Result<()> {
        let mut hasher = self.hasher();
        hasher.update(content);
        self.verify(hasher)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, hex) = text.split_once(':').unwrap_or_default();
        let fits = ALGORITHMS.iter().any(|it| it.0 == name && it.1.output_len() * 2 == hex.len());
        if fits && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
            Ok(Self(text.into()))
        } else {
            Err(invalid!("`{text:.140}` is not a SHA-256 or SHA-512 digest"))
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

pub struct Hasher(&'static str, Context);

impl Default for Hasher {
    fn default() -> Self {
        Self("sha256", Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.1.update(bytes);
    }

    /// Adds bytes with a length prefix, so that neighbouring fields cannot be confused.
    pub fn field(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.update(&(bytes.as_ref().len() as u64).to_le_bytes());
        self.update(bytes.as_ref());
        self
    }

    pub fn list<T: AsRef<[u8]>>(&mut self, items: impl IntoIterator<Item = T>) -> &mut Self {
        for item in items {
            self.update(&[1]);
            self.field(item);
        }
        self.update(&[0]);
        self
    }

    pub fn finish(self) -> Digest {
        Digest(format!("{}:{}", self.0, hex::encode(self.1.finish())))
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
