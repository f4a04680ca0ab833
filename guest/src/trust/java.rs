//! Adds a certificate to a JDK's own trust store, which no variable can extend.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{FileUser, key_store};
use crate::files::{is_mount_point, open_regular, replace_file};

const MAX_STORE_BYTES: u64 = 8 << 20;

/// The directories in which packages, images and version managers keep their JDKs.
const PARENTS: [&str; 4] = ["/usr/lib/jvm", "/usr/java", "/opt", "/opt/java"];
const PARENTS_IN_HOME: [&str; 3] = [".sdkman/candidates/java", ".gradle/jdks", ".jdks"];
const MAX_PER_PARENT: usize = 32;
/// Where the store is in a JDK, and in one of version 8.
const STORES: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];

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
    let new = key_store::extend(&old, certificate);
    let new = new.ok_or_else(|| io::Error::other("it has an unusual format or password"))?;
    let _owner = FileUser::assume(found.uid(), found.gid());
    replace_file(&store, &new, found.mode())
}

/// The system tests have a real JDK read both formats.
#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::trust::key_store::tests::{empty_jks, empty_pkcs12};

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
}
