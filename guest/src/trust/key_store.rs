//! The two formats of a JDK's trust store. A fuzz target includes this file and `der.rs`, so they
//! use nothing else of the agent.

use sha1::{Digest, Sha1};

use super::der::{self, BMP_STRING, OCTET_STRING, SEQUENCE, SET, TAGGED};

const ALIAS: &str = "coppice-egress";

const JKS_HEADER: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const JKS_TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
/// Every JDK ships its store with this password.
const JKS_PASSWORD: &str = "changeit";

/// Object identifiers, in DER.
mod oid {
    /// 1.2.840.113549.1.7.1
    pub const DATA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
    /// 1.2.840.113549.1.12.10.1.3
    pub const CERT_BAG: &[u8] = b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03";
    /// 1.2.840.113549.1.9.22.1
    pub const X509: &[u8] = b"\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01";
    /// 1.2.840.113549.1.9.20
    pub const FRIENDLY_NAME: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14";
    /// 2.16.840.1.113894.746875.1.1, with which Java marks a certificate as trusted.
    pub const TRUSTED_USAGE: &[u8] = b"\x06\x0c\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01";
    /// 2.5.29.37.0
    pub const ANY_USAGE: &[u8] = b"\x06\x04\x55\x1d\x25\x00";
}

/// The store with one more trusted certificate, unless its format or its password is unusual.
pub fn extend(store: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    extend_jks(store, certificate).or_else(|| extend_pkcs12(store, certificate))
}

/// The format of JDK 17 and earlier: a header, a count, the entries, and a digest of them all.
fn extend_jks(store: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    let (body, digest) = store.split_last_chunk::<20>()?;
    let (count, entries) = body.strip_prefix(&JKS_HEADER)?.split_first_chunk::<4>()?;
    if jks_digest(body) != *digest {
        return None;
    }
    let mut new = JKS_HEADER.to_vec();
    new.extend(u32::from_be_bytes(*count).checked_add(1)?.to_be_bytes());
    new.extend(entries);
    new.extend(JKS_TRUSTED_CERTIFICATE);
    new.extend(jks_text(ALIAS)?);
    // The entry's date is left at zero, so that the same build gives the same store.
    new.extend(0_u64.to_be_bytes());
    new.extend(jks_text("X.509")?);
    new.extend(u32::try_from(certificate.len()).ok()?.to_be_bytes());
    new.extend(certificate);
    let digest = jks_digest(&new);
    new.extend(digest);
    Some(new)
}

fn jks_text(text: &str) -> Option<Vec<u8>> {
    Some([&u16::try_from(text.len()).ok()?.to_be_bytes()[..], text.as_bytes()].concat())
}

pub fn jks_digest(body: &[u8]) -> [u8; 20] {
    let salted = Sha1::new().chain_update(utf16(JKS_PASSWORD)).chain_update("Mighty Aphrodite");
    salted.chain_update(body).finalize().into()
}

/// The format of later JDKs: PKCS #12 with no password. One with a password has a third field.
fn extend_pkcs12(store: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    let [top] = der::exactly(store)?;
    let [version, info] = der::exactly(top.content)?;
    let [kind, tagged] = der::exactly(info.content)?;
    let [octets] = der::exactly(tagged.content)?;
    let [safes] = der::exactly(octets.content)?;

    let typed =
        |kind: &[u8], value: &[u8]| der::encode(SEQUENCE, &[kind, &der::encode(TAGGED, &[value])]);
    let data = |items: &[&[u8]]| {
        typed(oid::DATA, &der::encode(OCTET_STRING, &[&der::encode(SEQUENCE, items)]))
    };
    let attribute =
        |kind: &[u8], value: &[u8]| der::encode(SEQUENCE, &[kind, &der::encode(SET, &[value])]);
    let name = attribute(oid::FRIENDLY_NAME, &der::encode(BMP_STRING, &[&utf16(ALIAS)]));
    let attributes = der::encode(SET, &[&name, &attribute(oid::TRUSTED_USAGE, oid::ANY_USAGE)]);
    let value = typed(oid::X509, &der::encode(OCTET_STRING, &[certificate]));
    let bag = der::encode(SEQUENCE, &[oid::CERT_BAG, &der::encode(TAGGED, &[&value]), &attributes]);
    let safe = data(&[bag.as_slice()]);
    let info = data(&[safes.content, safe.as_slice()]);
    (kind.whole == oid::DATA).then(|| der::encode(SEQUENCE, &[version.whole, &info]))
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

#[cfg(test)]
pub mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    pub fn empty_jks() -> Vec<u8> {
        let body = [&JKS_HEADER[..], &[0; 4]].concat();
        [&body[..], &jks_digest(&body)[..]].concat()
    }

    pub fn empty_pkcs12(mac: &[u8]) -> Vec<u8> {
        let safes = der::encode(OCTET_STRING, &[&der::encode(SEQUENCE, &[])]);
        let info = der::encode(SEQUENCE, &[oid::DATA, &der::encode(TAGGED, &[&safes])]);
        der::encode(SEQUENCE, &[b"\x02\x01\x03", &info, mac])
    }

    proptest! {
        #[test]
        fn a_damaged_store_is_refused_or_stays_extensible(
            changes in vec((0..24_usize, any::<u8>()), 1..4),
        ) {
            let mut store = empty_pkcs12(b"");
            for (at, byte) in changes {
                store[at] = byte;
            }
            prop_assert!(extend_jks(&store, b"ROOT").is_none());
            if let Some(new) = extend_pkcs12(&store, b"ROOT") {
                prop_assert!(extend_pkcs12(&new, b"MORE").is_some());
            }
        }
    }
}
