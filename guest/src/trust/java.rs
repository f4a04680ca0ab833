//! Adds a certificate to a JDK's own trust store, which no variable can extend.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sha1::{Digest, Sha1};

use super::{
    FileUser,
    der::{self, BMP_STRING, OCTET_STRING, SEQUENCE, SET, TAGGED},
};
use crate::files::{is_mount_point, open_regular, replace_file};

const ALIAS: &str = "coppice-egress";
const MAX_STORE_BYTES: u64 = 8 << 20;

/// The directories in which packages, images and version managers keep their JDKs.
const PARENTS: [&str; 4] = ["/usr/lib/jvm", "/usr/java", "/opt", "/opt/java"];
const PARENTS_IN_HOME: [&str; 3] = [".sdkman/candidates/java", ".gradle/jdks", ".jdks"];
const MAX_PER_PARENT: usize = 32;
/// Where the store is in a JDK, and in one of version 8.
const STORES: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];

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

/// Where a command with these variables may find a trust store. Most of the paths do not exist.
pub fn stores(env: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let in_home = env.get("HOME").map(|home| PARENTS_IN_HOME.map(|it| Path::new(home).join(it)));
    let parents = PARENTS.map(PathBuf::from).into_iter().chain(in_home.into_iter().flatten());
    // Mounts are left out, as the agent would stop answering while it waited for a remote one.
    let local = parents.filter(|parent| !is_mount_point(parent));
    let listed = local.filter_map(|parent| fs::read_dir(parent).ok());
    let listed = listed.flat_map(|dir| dir.flatten().take(MAX_PER_PARENT)).map(|it| it.path());
    let listed = listed.filter(|jdk| !is_mount_point(jdk));

    let dirs = env.get("PATH").into_iter().flat_map(|path| path.split(':'));
    let program = dirs.map(|dir| Path::new(dir).join("java")).find(|java| java.is_file());
    let program = program.and_then(|java| fs::canonicalize(java).ok());
    let on_path = program.and_then(|java| java.ancestors().nth(2).map(Path::to_owned));

    let jdks = listed.chain(on_path).chain(env.get("JAVA_HOME").map(PathBuf::from));
    jdks.flat_map(|jdk| STORES.map(|store| jdk.join(store))).collect()
}

/// It writes nothing if the store holds the certificate.
pub fn add(store: &Path, certificate: &[u8]) -> io::Result<()> {
    let store = fs::canonicalize(store)?;
    let (file, mut old) = (open_regular(&store)?, Vec::new());
    let found = file.metadata()?;
    file.take(MAX_STORE_BYTES).read_to_end(&mut old)?;
    if certificate.is_empty() || old.windows(certificate.len()).any(|it| it == certificate) {
        return Ok(());
    }
    let new = extend_jks(&old, certificate).or_else(|| extend_pkcs12(&old, certificate));
    let new = new.ok_or_else(|| io::Error::other("it has an unusual format or password"))?;
    let _owner = FileUser::assume(found.uid(), found.gid());
    replace_file(&store, &new, found.mode())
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

fn jks_digest(body: &[u8]) -> [u8; 20] {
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

/// The system tests have a real JDK read both formats.
#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn empty_jks() -> Vec<u8> {
        let body = [&JKS_HEADER[..], &[0; 4]].concat();
        [&body[..], &jks_digest(&body)[..]].concat()
    }

    fn empty_pkcs12(mac: &[u8]) -> Vec<u8> {
        let safes = der::encode(OCTET_STRING, &[&der::encode(SEQUENCE, &[])]);
        let info = der::encode(SEQUENCE, &[oid::DATA, &der::encode(TAGGED, &[&safes])]);
        der::encode(SEQUENCE, &[b"\x02\x01\x03", &info, mac])
    }

    #[test]
    fn a_store_of_either_format_gets_each_certificate_once() {
        for empty in [empty_jks(), empty_pkcs12(b"")] {
            let dir = tempfile::tempdir().unwrap();
            let (store, link) = (dir.path().join("store"), dir.path().join("link"));
            fs::write(&store, empty).unwrap();
            symlink(&store, &link).unwrap();
            for certificate in [b"FIRST", b"OTHER", b"FIRST"] {
                add(&link, certificate).unwrap();
            }
            let bytes = fs::read(&store).unwrap();
            for certificate in [b"FIRST", b"OTHER"] {
                assert_eq!(bytes.windows(5).filter(|it| *it == certificate).count(), 1);
            }
        }
    }

    #[test]
    fn a_store_with_a_password_of_its_own_is_left_alone() {
        let mut jks = empty_jks();
        *jks.last_mut().unwrap() ^= 1;
        for content in [jks, empty_pkcs12(b"\x30\x00"), Vec::new()] {
            let store = tempfile::NamedTempFile::new().unwrap();
            fs::write(&store, &content).unwrap();
            add(store.path(), b"ROOT").unwrap_err();
            assert_eq!(fs::read(&store).unwrap(), content);
        }
    }

    #[test]
    fn a_jdk_is_found_by_its_variable_and_through_a_link_on_the_path() {
        let dir = tempfile::tempdir().unwrap();
        let top = fs::canonicalize(&dir).unwrap();
        fs::create_dir_all(top.join("jdk/bin")).unwrap();
        fs::write(top.join("jdk/bin/java"), "").unwrap();
        symlink("jdk/bin/java", top.join("java")).unwrap();
        let env = [("PATH", format!("/absent:{}", top.display())), ("JAVA_HOME", "/own".into())];
        let found = stores(&env.map(|(name, value)| (name.to_owned(), value)).into());
        for jdk in [top.join("jdk"), "/own".into()] {
            assert!(found.contains(&jdk.join(STORES[0])), "{found:?}");
        }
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
