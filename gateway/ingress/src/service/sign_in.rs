//! The codes that stand for an API key in a URL. A browser's history keeps every URL, so none may
//! hold a key.
//!
//! | Code | Stands for | Lasts |
//! |---|---|---|
//! | A sign-in code | The very key that made it | For one use, within minutes |
//! | A share link's | A key of its own, for one sandbox | Until that key expires or is revoked |
//!
//! A sign-in code encrypts the key's secret, and the leader keeps the ciphertext until it is taken.
//! Neither half is of use alone, so a code that has been used is worthless. A child key would not
//! serve instead: it is never an admin's, and the keys that it made would end with it.
//!
//! A share link's secret is derived from its code, so nothing is stored but its key's record.

use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::{
    ApiKey, Code, Result,
    api::{CreateChildKey, CreateShare, KeyScope, NewKey, NewShare, SignInCode, Timestamp},
    cluster::{CreateChildKeyRequest, SealedKey, SignInCodeRequest},
    limits::SHARE_S,
};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    auth::Auth,
    caller::Caller,
    check,
    ids::SandboxRef,
    leader::{Leader, RetryPolicy, call, scheduler_reply},
};
use crate::limits::{KEY_LOOKUPS, Limits};

const SIGN_IN_PREFIX: &str = "sig_";
const SHARE_PREFIX: &str = "shr_";
/// A code has as many random bits as a key.
const CODE_DIGITS: usize = 40;
const DEFAULT_SHARE_S: u32 = 86_400;

pub struct SignIns {
    leader: Leader,
    auth: Arc<Auth>,
    /// Anyone can send a code, so only so many are looked up at the leader at once.
    lookups: Semaphore,
    limits: Limits,
}

impl SignIns {
    pub(super) fn new(leader: Leader, auth: Arc<Auth>, limits: Limits) -> Self {
        Self { leader, auth, lookups: Semaphore::new(KEY_LOOKUPS), limits }
    }

    /// `secret` is that of the caller's own key.
    pub async fn create_code(&self, caller: &Caller, secret: &ApiKey) -> Result<SignInCode> {
        if caller.key()?.is_share {
            return Err(Code::Forbidden.because("a share link cannot make a sign-in code"));
        }
        let code = random_code(SIGN_IN_PREFIX);
        let sealed = SealedKey { code_digest: digest(&code), ciphertext: seal(&code, secret) };
        let put =
            call!(self.leader.scheduler().put_sign_in_code, caller, RetryPolicy::Always, sealed);
        Ok(SignInCode::new(code, put.await?.expires_unix_ms))
    }

    pub async fn create_share(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        share: CreateShare,
    ) -> Result<NewShare> {
        let scope = share.scope.unwrap_or(KeyScope::Read);
        if !matches!(scope, KeyScope::Read | KeyScope::Use) {
            return Err(check::invalid("a share link's `scope` must be `read` or `use`"));
        }
        let mut key = CreateChildKey::default().scopes([scope]).sandbox(sandbox.as_str());
        key.description = share.description;
        key.ttl_s = match share.ttl_s {
            Some(ttl_s) => Some(check::within("ttl_s", ttl_s, SHARE_S)?),
            None => default_share_ttl(caller.key()?.expires),
        };
        let code = random_code(SHARE_PREFIX);
        let request =
            CreateChildKeyRequest { is_share: true, ..key.into_request(&share_secret(&code))? };
        let key =
            call!(self.leader.scheduler().create_child_key, caller, RetryPolicy::Always, request);
        Ok(NewShare::new(key.await?, code))
    }

    pub async fn redeem(&self, code: &str) -> Result<NewKey> {
        let (secret, ended) = if has_form(SHARE_PREFIX, code) {
            (share_secret(code), "the share link has expired or been revoked")
        } else if has_form(SIGN_IN_PREFIX, code) {
            (self.take(code).await?, "the key that made the code has expired or been revoked")
        } else {
            return Err(
                Code::Unauthorized.because("the code is not valid; was the link cut short?")
            );
        };
        let key = self.auth.authenticate(&secret).await.and_then(|key| key.check().map(|()| key));
        let key = key.map_err(|error| match error.code {
            Code::Unauthorized => Code::Unauthorized.because(ended),
            _ => error,
        })?;
        Ok(NewKey::new(key.record(), &secret))
    }

    async fn take(&self, code: &str) -> Result<ApiKey> {
        let busy = |_| Code::RateLimited.because("too many sign-ins are under way; try again");
        let permit = timeout(self.limits.key_lookup_timeout, self.lookups.acquire());
        let _permit = permit.await.map_err(busy)?;
        let request = SignInCodeRequest { code_digest: digest(code) };
        let sealed = scheduler_reply(self.leader.scheduler().take_sign_in_code(request).await)?;
        unseal(code, &sealed.ciphertext)
    }
}

/// `None` makes the link expire with the caller's key. The margin covers the time until the
/// scheduler reads its own clock.
fn default_share_ttl(key_expires: Option<Timestamp>) -> Option<u32> {
    let latest = Timestamp::now().unix_ms() + u64::from(DEFAULT_SHARE_S + 60) * 1000;
    key_expires.is_none_or(|at| at.unix_ms() > latest).then_some(DEFAULT_SHARE_S)
}

fn random_code(prefix: &str) -> String {
    let digits = blake3::Hash::from(rand::random::<[u8; 32]>()).to_hex();
    format!("{prefix}{}", &digits[..CODE_DIGITS])
}

/// Whether the text has the form of a key's secret or of a code, and so must stay out of logs.
pub fn is_secret(text: &str) -> bool {
    ApiKey::new(text).is_well_formed()
        || [SIGN_IN_PREFIX, SHARE_PREFIX].iter().any(|prefix| has_form(prefix, text))
}

fn has_form(prefix: &str, code: &str) -> bool {
    code.strip_prefix(prefix).is_some_and(|digits| {
        digits.len() == CODE_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}

fn share_secret(code: &str) -> ApiKey {
    ApiKey::derive("coppice share link v1", code)
}

fn digest(code: &str) -> Bytes {
    blake3::derive_key("coppice sign-in digest v1", code.as_bytes()).to_vec().into()
}

/// A code encrypts a single message, so its nonce can be fixed.
fn cipher(code: &str) -> (LessSafeKey, Nonce) {
    let key = blake3::derive_key("coppice sign-in cipher v1", code.as_bytes());
    let key = UnboundKey::new(&CHACHA20_POLY1305, &key).expect("the key has 32 bytes");
    (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN]))
}

fn seal(code: &str, secret: &ApiKey) -> Bytes {
    let ((key, nonce), mut bytes) = (cipher(code), secret.expose().as_bytes().to_vec());
    key.seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes).expect("a secret is short");
    bytes.into()
}

fn unseal(code: &str, ciphertext: &[u8]) -> Result<ApiKey> {
    let ((key, nonce), mut bytes) = (cipher(code), ciphertext.to_vec());
    let secret = key.open_in_place(nonce, Aad::empty(), &mut bytes);
    let secret = secret.map_err(|_| Code::Internal.because("the sign-in code's key is corrupt"))?;
    Ok(ApiKey::new(String::from_utf8_lossy(secret)))
}
