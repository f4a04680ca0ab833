//! Data keys, which seal frames, and the cluster key, which wraps data keys.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::SystemRandom;

use crate::{Error, Result};

/// Bytes from the kernel's generator.
pub(crate) fn random<const N: usize>() -> [u8; N]
where
    [u8; N]: ring::rand::RandomlyConstructable,
{
    ring::rand::generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose()
}

/// A key for one use of a long-lived secret, so that nonces need only be unique within that use.
pub(crate) fn derive(secret: &[u8; 32], salt: &[u8], purpose: &[&[u8]]) -> LessSafeKey {
    let extracted = Salt::new(HKDF_SHA256, salt).extract(secret);
    let key = extracted.expand(purpose, &AES_256_GCM).expect("HKDF can give 32 bytes");
    LessSafeKey::new(key.into())
}

/// The public name of a [`DataKey`]. It is written as 32 hex digits.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct KeyId([u8; 16]);

impl KeyId {
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyId({self})")
    }
}

impl FromStr for KeyId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = hex::FromHex::from_hex(text);
        bytes.map(Self).map_err(|_| Error::invalid("key id", "it is not 32 hex digits"))
    }
}

/// The key of one tenant's images, or of the platform's.
#[derive(Clone)]
pub struct DataKey {
    id: KeyId,
    secret: [u8; 32],
}

impl DataKey {
    pub fn generate() -> Self {
        Self::from_parts(KeyId(random()), random())
    }

    pub const fn from_parts(id: KeyId, secret: [u8; 32]) -> Self {
        Self { id, secret }
    }

    pub const fn id(&self) -> KeyId {
        self.id
    }

    pub const fn secret(&self) -> &[u8; 32] {
        &self.secret
    }
}

impl fmt::Debug for DataKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DataKey({}, ..)", self.id)
    }
}

/// The keys that an image may need. Clones are cheap.
#[derive(Clone, Debug, Default)]
pub struct Keyring(Arc<BTreeMap<KeyId, DataKey>>);

impl Keyring {
    pub fn insert(&mut self, key: DataKey) {
        Arc::make_mut(&mut self.0).insert(key.id, key);
    }

    pub fn iter(&self) -> impl Iterator<Item = &DataKey> {
        self.0.values()
    }

    pub(crate) fn get(&self, id: KeyId) -> Result<&DataKey> {
        self.0.get(&id).ok_or(Error::MissingKey(id))
    }
}

impl FromIterator<DataKey> for Keyring {
    fn from_iter<I: IntoIterator<Item = DataKey>>(keys: I) -> Self {
        Self(Arc::new(keys.into_iter().map(|key| (key.id, key)).collect()))
    }
}

/// The key that wraps data keys and seals secrets. It is never in the bucket or on a worker.
#[derive(Clone)]
pub struct ClusterKey([u8; 32]);

impl ClusterKey {
    const WRAP_VERSION: u8 = 1;
    const SEAL_VERSION: u8 = 1;

    pub fn generate() -> Self {
        Self(random())
    }

    pub const fn from_bytes(secret: [u8; 32]) -> Self {
        Self(secret)
    }

    pub const fn secret(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn wrap(&self, key: &DataKey) -> Vec<u8> {
        let salt: [u8; 16] = random();
        let (cipher, nonce) = self.cipher(key.id, &salt);
        let mut sealed = key.secret.to_vec();
        cipher.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).expect("a key is short");
        [&[Self::WRAP_VERSION][..], &key.id.0, &salt, &sealed].concat()
    }

    pub fn unwrap(&self, wrapped: &[u8]) -> Result<DataKey> {
        let Some((&Self::WRAP_VERSION, rest)) = wrapped.split_first() else {
            return Err(Error::invalid("wrapped key", "its version is unknown to this release"));
        };
        let open = || {
            let (&id, rest) = rest.split_first_chunk()?;
            let (salt, sealed) = rest.split_first_chunk()?;
            let (cipher, nonce) = self.cipher(KeyId(id), salt);
            let mut sealed = sealed.to_vec();
            let secret = &*cipher.open_in_place(nonce, Aad::empty(), &mut sealed).ok()?;
            Some(DataKey::from_parts(KeyId(id), secret.try_into().ok()?))
        };
        open().ok_or(Error::WrongClusterKey)
    }

    /// Encrypts a short value, which then opens only under the same `label`.
    pub fn seal(&self, label: &str, value: &[u8]) -> Vec<u8> {
        let salt: [u8; 16] = random();
        let (cipher, nonce) = self.value_cipher(label, &salt);
        let mut sealed = value.to_vec();
        cipher.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).expect("it is short");
        [&[Self::SEAL_VERSION][..], &salt, &sealed].concat()
    }

    pub fn open(&self, label: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        let Some((&Self::SEAL_VERSION, rest)) = sealed.split_first() else {
            return Err(Error::invalid("sealed value", "its version is unknown to this release"));
        };
        let open = || {
            let (salt, sealed) = rest.split_first_chunk()?;
            let (cipher, nonce) = self.value_cipher(label, salt);
            Some(cipher.open_in_place(nonce, Aad::empty(), &mut sealed.to_vec()).ok()?.to_vec())
        };
        open().ok_or(Error::WrongClusterKey)
    }

    fn value_cipher(&self, label: &str, salt: &[u8; 16]) -> (LessSafeKey, Nonce) {
        let key = derive(&self.0, salt, &[b"coppice seal 1", label.as_bytes()]);
        (key, Nonce::assume_unique_for_key([0; NONCE_LEN]))
    }

    /// Each salt gives a key that seals one message, so the nonce can be fixed.
    fn cipher(&self, id: KeyId, salt: &[u8; 16]) -> (LessSafeKey, Nonce) {
        let key = derive(&self.0, salt, &[b"coppice wrap 1", &id.0]);
        (key, Nonce::assume_unique_for_key([0; NONCE_LEN]))
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterKey(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_cluster_key_unwraps_a_key() {
        let (cluster, key) = (ClusterKey::generate(), DataKey::generate());
        let wrapped = cluster.wrap(&key);
        let unwrapped = cluster.unwrap(&wrapped).unwrap();
        assert_eq!((unwrapped.id(), unwrapped.secret()), (key.id(), key.secret()));
        assert!(matches!(ClusterKey::generate().unwrap(&wrapped), Err(Error::WrongClusterKey)));
    }

    #[test]
    fn a_wrapped_key_that_is_altered_or_cut_is_refused() {
        let cluster = ClusterKey::generate();
        let wrapped = cluster.wrap(&DataKey::generate());
        for at in 0..wrapped.len() {
            let mut altered = wrapped.clone();
            altered[at] ^= 1;
            assert!(cluster.unwrap(&altered).is_err(), "altered at {at}");
            assert!(cluster.unwrap(&wrapped[..at]).is_err(), "cut at {at}");
        }
    }

    #[test]
    fn a_sealed_value_opens_only_with_its_key_and_its_label() {
        let cluster = ClusterKey::generate();
        let sealed = cluster.seal("a", b"value");
        assert_eq!(cluster.open("a", &sealed).unwrap(), b"value");
        assert_ne!(cluster.seal("a", b"value"), sealed);
        assert!(cluster.open("b", &sealed).is_err());
        assert!(ClusterKey::generate().open("a", &sealed).is_err());
        assert!((0..sealed.len()).all(|len| cluster.open("a", &sealed[..len]).is_err()));
    }

    #[test]
    fn secrets_are_never_printed() {
        let key = DataKey::from_parts(KeyId([0; 16]), [77; 32]);
        let printed = format!("{:?}", (Keyring::from_iter([key]), ClusterKey([77; 32])));
        assert!(!printed.contains("77") && !printed.contains("4d"), "{printed}");
    }
}
