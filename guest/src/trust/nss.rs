//! Makes NSS trust a certificate. Chromium reads added roots only from there, in a database in its
//! user's home.
//!
//! That database is never edited. The certificate is in a read-only one of the agent's, and the
//! user's list of PKCS #11 modules gets an entry that opens it as a further token.

use std::{
    fs::{self, DirBuilder},
    io,
    ops::RangeInclusive,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use sha1::{Digest, Sha1};

use super::{
    der,
    sqlite::{self, Field},
};
use crate::{files::replace_file, init::RUNTIME_DIR};

const LABEL: &str = "Coppice egress root";
const LIBRARIES: [&str; 3] =
    ["/usr/lib/x86_64-linux-gnu/libnss3.so", "/usr/lib64/libnss3.so", "/usr/lib/libnss3.so"];

/// The table has a column for each attribute that NSS may ask a certificate or its trust for.
const ATTRIBUTES: [RangeInclusive<u32>; 8] = [
    0x0..=0x12,
    0x80..=0x90,
    0x100..=0x111,
    0x160..=0x172,
    0x601..=0x635,
    0xce53_4351..=0xce53_4380,
    0xce53_6351..=0xce53_6360,
    0xce53_63b4..=0xce53_63b5,
];

/// The attributes that are set, by their names in PKCS #11 and NSS.
mod cka {
    pub const CLASS: u32 = 0x0;
    pub const TOKEN: u32 = 0x1;
    pub const PRIVATE: u32 = 0x2;
    pub const LABEL: u32 = 0x3;
    pub const VALUE: u32 = 0x11;
    pub const CERTIFICATE_TYPE: u32 = 0x80;
    pub const ISSUER: u32 = 0x81;
    pub const SERIAL_NUMBER: u32 = 0x82;
    pub const SUBJECT: u32 = 0x101;
    pub const ID: u32 = 0x102;
    pub const MODIFIABLE: u32 = 0x170;
    pub const TRUST_SERVER_AUTH: u32 = 0xce53_6358;
    pub const TRUST_CLIENT_AUTH: u32 = 0xce53_6359;
    pub const TRUST_CODE_SIGNING: u32 = 0xce53_635a;
    pub const TRUST_EMAIL_PROTECTION: u32 = 0xce53_635b;
    pub const TRUST_STEP_UP_APPROVED: u32 = 0xce53_6360;
    pub const CERT_SHA1_HASH: u32 = 0xce53_63b4;
}

// The database holds a boolean as one byte, and a number as four in network order.
const YES: &[u8] = &[1];
const NO: &[u8] = &[0];
const CKO_CERTIFICATE: &[u8] = &[0, 0, 0, 1];
const CKC_X_509: &[u8] = &[0, 0, 0, 0];
const CKO_NSS_TRUST: &[u8] = &[0xce, 0x53, 0x43, 0x53];
const CKT_NSS_TRUSTED_DELEGATOR: &[u8] = &[0xce, 0x53, 0x43, 0x52];
const CKT_NSS_MUST_VERIFY_TRUST: &[u8] = &[0xce, 0x53, 0x43, 0x53];

pub fn is_installed() -> bool {
    LIBRARIES.iter().any(|library| Path::new(library).exists())
}

/// Writes the agent's database, which is in memory.
pub fn write_database(certificate: &[u8]) -> io::Result<()> {
    let content = database(certificate).ok_or_else(|| io::Error::other("it is no certificate"))?;
    let dir = Path::new(RUNTIME_DIR).join("nssdb");
    fs::create_dir_all(&dir)?;
    replace_file(&dir.join("cert9.db"), &content, 0o644)
}

/// Adds the agent's database to those that NSS opens for this home, unless it is there.
pub fn register(home: &Path) -> io::Result<()> {
    let dir = home.join(".pki/nssdb");
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    // An empty line ends an entry.
    let entry = format!(
        "library=libsoftokn3.so\nname={LABEL}\nparameters=configdir='sql:{RUNTIME_DIR}/nssdb' \
         tokenDescription='{LABEL}' flags=readOnly,noKeyDB\n\n"
    );
    super::add(&dir.join("pkcs11.txt"), &entry)
}

fn database(certificate: &[u8]) -> Option<Vec<u8>> {
    let [whole] = der::exactly(certificate)?;
    let [signed, _algorithm, _signature] = der::exactly(whole.content)?;
    let ([_version, serial, _algorithm, issuer, _validity, subject], _) =
        der::leading(signed.content)?;
    let digest: [u8; 20] = Sha1::digest(certificate).into();

    let both: &[(u32, &[u8])] = &[
        (cka::TOKEN, YES),
        (cka::PRIVATE, NO),
        (cka::MODIFIABLE, NO),
        (cka::LABEL, LABEL.as_bytes()),
        (cka::ISSUER, issuer.whole),
        (cka::SERIAL_NUMBER, serial.whole),
    ];
    let of_certificate: &[(u32, &[u8])] = &[
        (cka::CLASS, CKO_CERTIFICATE),
        (cka::CERTIFICATE_TYPE, CKC_X_509),
        (cka::VALUE, certificate),
        (cka::SUBJECT, subject.whole),
        (cka::ID, &digest[..]),
    ];
    let of_trust: &[(u32, &[u8])] = &[
        (cka::CLASS, CKO_NSS_TRUST),
        (cka::CERT_SHA1_HASH, &digest[..]),
        (cka::TRUST_SERVER_AUTH, CKT_NSS_TRUSTED_DELEGATOR),
        (cka::TRUST_CLIENT_AUTH, CKT_NSS_MUST_VERIFY_TRUST),
        (cka::TRUST_CODE_SIGNING, CKT_NSS_MUST_VERIFY_TRUST),
        (cka::TRUST_EMAIL_PROTECTION, CKT_NSS_MUST_VERIFY_TRUST),
        (cka::TRUST_STEP_UP_APPROVED, NO),
    ];

    let attributes: Vec<u32> = ATTRIBUTES.into_iter().flatten().collect();
    let rows = [(1, of_certificate), (2, of_trust)].map(|(id, own)| {
        let mut row = vec![Field::Integer(id)];
        for attribute in &attributes {
            let found = both.iter().chain(own).find(|(name, _)| name == attribute);
            row.push(found.map_or(Field::Null, |&(_, value)| Field::Blob(value)));
        }
        row
    });
    let columns: Vec<_> = attributes.iter().map(|attribute| format!("a{attribute:x}")).collect();
    sqlite::database("nssPublic", &format!("id, {}", columns.join(", ")), &rows)
}

/// The system tests have a real Chromium read the database.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_database_holds_the_certificate_and_nothing_else_makes_one() {
        // The smallest is the most like an egress root.
        let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS;
        let root: &[u8] = roots.iter().min_by_key(|root| root.len()).unwrap();
        assert!(database(root).unwrap().windows(root.len()).any(|it| it == root));
        assert!((0..root.len()).all(|length| database(&root[..length]).is_none()));
    }

    #[test]
    fn a_users_own_modules_stay_and_the_agents_is_added_once() {
        let home = tempfile::tempdir().unwrap();
        let list = home.path().join(".pki/nssdb/pkcs11.txt");
        register(home.path()).unwrap();
        let entry = fs::read_to_string(&list).unwrap();
        fs::write(&list, "name=own\n\n").unwrap();
        register(home.path()).unwrap();
        register(home.path()).unwrap();
        assert_eq!(fs::read_to_string(&list).unwrap(), format!("name=own\n\n{entry}"));
    }
}
