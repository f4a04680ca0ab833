//! A layer that has been fetched.

use std::io::{self, Write};

use crate::{Budget, Digest, Result, archive::Slice, digest::Hasher, unpack};

#[derive(Debug)]
pub struct Layer {
    pub(super) name: String,
    pub(super) content: Slice,
    /// The digest of the uncompressed tar.
    pub(super) digest: Digest,
    pub(super) budget: Budget,
}

impl Layer {
    /// Writes the uncompressed tar. Its digest, which a step's key depends on, is verified only at
    /// the end. After an error, the caller must discard whatever it made from the bytes.
    pub fn write(self, out: impl Write) -> Result<()> {
        let mut out = Hashed { out, hasher: self.digest.hasher() };
        unpack::walk(self.content, &mut out, &self.budget, |_| Ok(()))
            .and_then(|()| self.digest.verify(out.hasher))
            .map_err(|error| error.with_context(self.name))
    }
}

struct Hashed<W> {
    out: W,
    hasher: Hasher,
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.out.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
