//! Makes the guest's programs trust the egress root CA, whatever its root filesystem.

mod der;
pub mod java;
mod key_store;
pub mod nss;
mod sqlite;

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use coppice_proto::agent::{EGRESS_ROOT_FILE, TRUST_BUNDLE};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use webpki_root_certs::TLS_SERVER_ROOT_CERTS;

use crate::files::open_regular;

/// These variables are for programs that bring their own CAs, or look for them elsewhere.
pub const VARIABLES: [(&str, &str); 11] = [
    ("SSL_CERT_FILE", TRUST_BUNDLE),
    ("CURL_CA_BUNDLE", TRUST_BUNDLE),
    ("GIT_SSL_CAINFO", TRUST_BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", TRUST_BUNDLE),
    ("HEX_CACERTS_PATH", TRUST_BUNDLE),
    ("HTTPLIB2_CA_CERTS", TRUST_BUNDLE),
    ("NIX_SSL_CERT_FILE", TRUST_BUNDLE),
    ("PIP_CERT", TRUST_BUNDLE),
    ("REQUESTS_CA_BUNDLE", TRUST_BUNDLE),
    ("DENO_CERT", EGRESS_ROOT_FILE),
    ("NODE_EXTRA_CA_CERTS", EGRESS_ROOT_FILE),
];

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
/// How much of a bundle is read.
const MAX_TEXT_BYTES: u64 = 8 << 20;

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
    let with_other_cas =
        |path: &Path| read_text(path).ok().filter(|held| !held.replace(pem, "").trim().is_empty());
    if with_other_cas(&bundle).is_none() {
        // The variables name this one, so it must also hold all that programs trusted before. In an
        // image with no bundle, that is the public roots, which such programs bring with them.
        let known = others.iter().find_map(|path| with_other_cas(path));
        if !bundle.is_file() {
            _ = fs::remove_file(&bundle);
        }
        add(&bundle, &known.unwrap_or_else(public_roots))?;
    }
    let dirs = OTHER_ANCHORS.iter().map(|path| top.join(path)).filter(|path| path.is_dir());
    for dir in dirs {
        add(&dir.join(anchor.file_name().unwrap_or_default()), pem)?;
    }
    [&anchor, &bundle].into_iter().chain(others).try_for_each(|file| add(file, pem))
}

/// Adds the installed egress root to a further bundle.
pub fn add_to_bundle(bundle: &Path) -> io::Result<()> {
    add(bundle, &to_pem(&egress_root()?))
}

/// The egress root that was installed last, in DER.
pub fn egress_root() -> io::Result<Vec<u8>> {
    last_certificate(&read_text(EGRESS_ROOT_FILE.as_ref())?)
        .ok_or_else(|| io::Error::other(format!("{EGRESS_ROOT_FILE} holds no certificate")))
}

fn last_certificate(pem: &str) -> Option<Vec<u8>> {
    let (lines, _) = pem.rsplit_once(BEGIN)?.1.split_once(END)?;
    STANDARD.decode(lines.split_whitespace().collect::<String>()).ok()
}

fn to_pem(certificate: &[u8]) -> String {
    let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("{BEGIN}\n{lines}{END}\n")
}

/// Mozilla's list.
fn public_roots() -> String {
    TLS_SERVER_ROOT_CERTS.iter().map(|root| to_pem(root)).collect()
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    open_regular(path)?.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Appends, since rewriting a bundle would put all of it in the next snapshot.
fn add(path: &Path, text: &str) -> io::Result<()> {
    let held = match read_text(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        held => held?,
    };
    if held.contains(text) {
        return Ok(());
    }
    let unended = !held.is_empty() && !held.ends_with('\n');
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // The flag keeps the open from blocking, should the file have become a FIFO.
    let mut file =
        File::options().create(true).append(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    file.write_all([if unended { "\n" } else { "" }, text].concat().as_bytes())
}

/// Until it is dropped, this thread reaches files as another user. That user then owns what the
/// agent writes in their directories, and gains nothing by putting a symlink there.
pub struct FileUser(Uid, Gid);

impl FileUser {
    pub fn assume(uid: u32, gid: u32) -> Self {
        let gid = setfsgid(Gid::from_raw(gid));
        Self(setfsuid(Uid::from_raw(uid)), gid)
    }
}

impl Drop for FileUser {
    fn drop(&mut self) {
        setfsuid(self.0);
        setfsgid(self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(top: &Path, path: &str) -> String {
        fs::read_to_string(top.join(path.trim_start_matches('/'))).unwrap()
    }

    #[test]
    fn a_filesystem_with_no_cas_gets_the_public_roots_and_the_egress_ca_once() {
        let top = tempfile::tempdir().unwrap();
        install(top.path(), "ROOT\n").unwrap();
        install(top.path(), "ROOT\n").unwrap();
        assert_eq!(read(top.path(), EGRESS_ROOT_FILE), "ROOT\n");
        let bundle = read(top.path(), TRUST_BUNDLE);
        assert!(bundle.matches(BEGIN).count() > 100 && bundle == public_roots() + "ROOT\n");
        assert_eq!(
            last_certificate(&bundle).unwrap(),
            TLS_SERVER_ROOT_CERTS.last().unwrap().to_vec()
        );
    }

    #[test]
    fn a_bundle_of_the_egress_ca_alone_gets_the_public_roots() {
        let top = tempfile::tempdir().unwrap();
        add(&top.path().join(&TRUST_BUNDLE[1..]), "ROOT\n").unwrap();
        install(top.path(), "ROOT\n").unwrap();
        assert!(read(top.path(), TRUST_BUNDLE) == format!("ROOT\n{}", public_roots()));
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
