//! Identifiers. Protobuf carries them as plain values; the roles keep them apart by type.

use std::{borrow::Borrow, fmt, str::FromStr};

use crate::{Code, Error};

/// Leaves out the letters that read as digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
/// 90 random bits, so that any node can generate ids without checking for collisions.
const RANDOM_LEN: usize = 18;
const MAX_LEN: usize = 64;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $what:literal) => {
        $(#[$doc])*
        ///
        /// It matches `[a-z0-9]+`, so it is safe in a path, a host name or a header.
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            pub fn random() -> Self {
                Self(generate($prefix))
            }

            /// Whether `text` has the form that [`Self::random`] generates. Names may not have that
            /// form.
            pub fn could_be(text: &str) -> bool {
                is_generated($prefix, text)
            }

            /// Wraps an id from the scheduler's own records, which was checked before it was
            /// stored. Parse any text that a client or another node sent.
            pub fn from_stored(id: impl Into<String>) -> Self {
                Self(id.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                check(text, $what).map(|()| Self(text.to_owned()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }
    };
}

id!(
    /// Names a sandbox.
    SandboxId, "sb", "sandbox"
);
id!(
    /// Names a snapshot.
    SnapshotId, "sn", "snapshot"
);
id!(
    /// Names a command within its sandbox.
    CommandId, "cm", "command"
);
id!(
    /// Names a registered upload, and begins the names of its objects.
    UploadId, "up", "upload"
);
id!(
    /// Names a build, and the version of a template that it makes.
    BuildId, "bd", "build"
);
id!(
    /// Names the owner of sandboxes and snapshots.
    TenantId, "tn", "tenant"
);
id!(
    /// Names a webhook.
    WebhookId, "wh", "webhook"
);
id!(
    /// Names a volume.
    VolumeId, "vo", "volume"
);
id!(
    /// Ties a bucket and a worker's disk to one Raft group.
    ClusterId, "cl", "cluster"
);

impl SnapshotId {
    /// An id of the generated form, for the ledger, which has no randomness.
    pub fn from_digest(digest: &[u8; 32]) -> Self {
        Self(spell("sn", &digest[..RANDOM_LEN]))
    }
}

impl VolumeId {
    /// Like [`SnapshotId::from_digest`].
    pub fn from_digest(digest: &[u8; 32]) -> Self {
        Self(spell("vo", &digest[..RANDOM_LEN]))
    }
}

impl BuildId {
    /// The 90 bits of a generated id, for protocols that need a number.
    pub fn number(id: &str) -> Option<u128> {
        let digits = id.strip_prefix("bd").filter(|_| Self::could_be(id))?;
        digits.bytes().try_fold(0, |number, letter| {
            Some(number << 5 | ALPHABET.iter().position(|&it| it == letter)? as u128)
        })
    }

    /// Bits above the 90th are dropped.
    pub fn from_number(number: u128) -> Self {
        let digit = |place| char::from(ALPHABET[(number >> (5 * place) & 31) as usize]);
        Self("bd".chars().chain((0..RANDOM_LEN).rev().map(digit)).collect())
    }
}

fn generate(prefix: &str) -> String {
    spell(prefix, &rand::random::<[u8; RANDOM_LEN]>())
}

fn spell(prefix: &str, bytes: &[u8]) -> String {
    let letters = bytes.iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)]));
    prefix.chars().chain(letters).collect()
}

fn is_generated(prefix: &str, text: &str) -> bool {
    text.strip_prefix(prefix)
        .is_some_and(|rest| rest.len() == RANDOM_LEN && rest.bytes().all(|b| ALPHABET.contains(&b)))
}

fn check(text: &str, what: &str) -> Result<(), Error> {
    let plain = text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
    if plain && (1..=MAX_LEN).contains(&text.len()) {
        return Ok(());
    }
    Err(Code::InvalidRequest
        .because(format!("a {what} id is 1 to {MAX_LEN} lower-case letters and digits")))
}

/// Orders the placements of a sandbox. Whatever carries an earlier one is refused.
///
/// The top 16 bits are the cluster's incarnation, which restoring a backup raises, so that no
/// placement made after the backup was taken can outrank one made after it was restored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u64);

impl Epoch {
    /// The epoch of the next placement, made in the given incarnation.
    #[must_use]
    pub fn next(self, incarnation: u16) -> Self {
        Self(self.0.max(u64::from(incarnation) << 48) + 1)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_id_parses_and_is_told_from_a_name() {
        let id = SandboxId::random();
        assert_eq!(id.as_str().parse(), Ok(id.clone()));
        assert!(SandboxId::could_be(id.as_str()));
        assert!(!SnapshotId::could_be(id.as_str()));
        assert!(!SandboxId::could_be("sbuild"));
    }

    #[test]
    fn an_id_cannot_leave_its_folder() {
        for text in ["", "..", "a/b", "A", &"a".repeat(65)] {
            assert!(text.parse::<SandboxId>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_later_incarnation_outranks_every_earlier_epoch() {
        assert!(Epoch(3).next(1) > Epoch(1 << 40).next(0));
        assert_eq!(Epoch(3).next(0), Epoch(4));
    }
}
