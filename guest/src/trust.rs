//! Makes the guest's programs trust the egress root CA, whatever its root filesystem.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use coppice_proto::agent::{EGRESS_ROOT_FILE, TRUST_BUNDLE};

/// These variables are for programs that bring their own CAs, or look for them elsewhere.
pub const VARIABLES: [(&str, &str); 6] = [
    ("SSL_CERT_FILE", TRUST_BUNDLE),
    ("CURL_CA_BUNDLE", TRUST_BUNDLE),
    ("GIT_SSL_CAINFO", TRUST_BUNDLE),
    ("PIP_CERT", TRUST_BUNDLE),
    ("REQUESTS_CA_BUNDLE", TRUST_BUNDLE),
    ("NODE_EXTRA_CA_CERTS", EGRESS_ROOT_FILE),
];

/// Where Red Hat's, SUSE's and Alpine's programs look.
const OTHER_BUNDLES: [&str; 3] =
    ["etc/pki/tls/certs/ca-bundle.crt", "etc/ssl/ca-bundle.pem", "etc/ssl/cert.pem"];
/// What Red Hat's, SUSE's and Arch's tools rebuild their bundles from.
const OTHER_ANCHORS: [&str; 3] = [
    "etc/pki/ca-trust/source/anchors",
    "etc/pki/trust/anchors",
    "etc/ca-certificates/trust-source/anchors",
];

/// Adds a certificate to the filesystem at `top`. It writes nothing where that was done before.
pub fn install(top: &Path, pem: &str) -> io::Result<()> {
    let [anchor, bundle] = [EGRESS_ROOT_FILE, TRUST_BUNDLE].map(|path| top.join(&path[1..]));
    let others = OTHER_BUNDLES.map(|path| top.join(path));
    let others: Vec<_> = others.iter().filter(|path| path.is_file()).collect();
    if !bundle.is_file() {
        // The variables name this one, so it must also hold all that the system trusted before.
        let known = others.first().map(fs::read_to_string).transpose()?.unwrap_or_default();
        _ = fs::remove_file(&bundle);
        add(&bundle, &known)?;
    }
    let dirs = OTHER_ANCHORS.iter().map(|path| top.join(path)).filter(|path| path.is_dir());
    for dir in dirs {
        add(&dir.join(anchor.file_name().unwrap_or_default()), pem)?;
    }
    [&anchor, &bundle].into_iter().chain(others).try_for_each(|file| add(file, pem))
}

/// Appends, since rewriting a bundle would put all of it in the next snapshot.
fn add(path: &Path, pem: &str) -> io::Result<()> {
    let held = fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if held.as_ref().is_ok_and(|held| held.contains(pem)) {
        return Ok(());
    }
    let unended = held.is_ok_and(|held| !held.is_empty() && !held.ends_with('\n'));
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all([if unended { "\n" } else { "" }, pem].concat().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(top: &Path, path: &str) -> String {
        fs::read_to_string(top.join(path.trim_start_matches('/'))).unwrap()
    }

    #[test]
    fn a_filesystem_with_no_cas_gets_the_egress_ca_once() {
        let top = tempfile::tempdir().unwrap();
        install(top.path(), "ROOT\n").unwrap();
        install(top.path(), "ROOT\n").unwrap();
        for (_, file) in VARIABLES {
            assert_eq!(read(top.path(), file), "ROOT\n");
        }
    }

    #[test]
    fn existing_cas_stay_trusted_beside_the_egress_ca() {
        let top = tempfile::tempdir().unwrap();
        add(&top.path().join(OTHER_BUNDLES[0]), "OTHERS").unwrap();
        fs::create_dir_all(top.path().join(OTHER_ANCHORS[0])).unwrap();
        install(top.path(), "ROOT\n").unwrap();
        assert_eq!(read(top.path(), TRUST_BUNDLE), "OTHERS\nROOT\n");
        assert_eq!(read(top.path(), OTHER_BUNDLES[0]), "OTHERS\nROOT\n");
        assert_eq!(read(&top.path().join(OTHER_ANCHORS[0]), "coppice-egress.crt"), "ROOT\n");
    }
}
