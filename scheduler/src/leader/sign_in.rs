//! The sign-in codes that have not been used yet.
//!
//! They are kept in the leader's memory, so any gateway can redeem one, and only one gateway does.
//! Each holds an API key that only its code decrypts, and the code never comes here. A new leader
//! has none of them, which costs a user no more than asking for another.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Call, Code, Result,
    cluster::{SealedKey, SignInDeadline},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{ledger::after, raft::now_ms};

const LIFETIME_S: u32 = 120;
/// The most unused codes. A key has a limit of its own, so that it cannot use up its tenant's.
const MAX_PER_KEY: usize = 20;
const MAX_PER_TENANT: usize = 1000;

#[derive(Default)]
pub struct SignInCodes {
    by_digest: Mutex<HashMap<Bytes, PendingCode>>,
}

struct PendingCode {
    sealed: SealedKey,
    tenant: String,
    key: String,
    expires: Instant,
}

impl SignInCodes {
    pub fn put(&self, call: &Call, sealed: SealedKey) -> Result<SignInDeadline> {
        let (mut codes, now) = (self.by_digest.lock(), Instant::now());
        codes.retain(|_, code| code.expires > now);
        let of_tenant = || codes.values().filter(|code| code.tenant == call.tenant);
        let of_key = of_tenant().filter(|code| code.key == call.key);
        if of_key.count() >= MAX_PER_KEY || of_tenant().count() >= MAX_PER_TENANT {
            return Err(Code::LimitExceeded.because(format!(
                "a key may have {MAX_PER_KEY} unused sign-in codes, and a tenant {MAX_PER_TENANT}; \
                 each ends after {LIFETIME_S} s"
            )));
        }
        let expires = now + Duration::from_secs(LIFETIME_S.into());
        let (tenant, key) = (call.tenant.clone(), call.key.clone());
        codes.insert(sealed.code_digest.clone(), PendingCode { sealed, tenant, key, expires });
        Ok(SignInDeadline { expires_unix_ms: after(now_ms(), LIFETIME_S) })
    }

    pub fn take(&self, digest: &[u8]) -> Result<SealedKey> {
        let code = self.by_digest.lock().remove(digest);
        code.filter(|code| code.expires > Instant::now()).map(|code| code.sealed).ok_or_else(|| {
            Code::Unauthorized.because(
                "the sign-in code has been used or has expired; run `coppice console` again",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(codes: &SignInCodes, tenant: &str, key: &str) -> Result<Bytes, Code> {
        let call = Call { tenant: tenant.into(), key: key.into(), ..Call::default() };
        let code_digest = Bytes::from(rand::random::<[u8; 32]>().to_vec());
        let sealed = SealedKey { code_digest: code_digest.clone(), ciphertext: "key".into() };
        codes.put(&call, sealed).map(|_| code_digest).map_err(|error| error.code)
    }

    #[tokio::test(start_paused = true)]
    async fn a_sign_in_code_works_once_and_not_for_long() {
        let codes = SignInCodes::default();
        let [used, late] = [(); 2].map(|()| put(&codes, "t", "k").unwrap());
        assert_eq!(codes.take(&used).unwrap().ciphertext, "key");
        assert_eq!(codes.take(&used).unwrap_err().code, Code::Unauthorized);
        tokio::time::advance(Duration::from_secs(LIFETIME_S.into())).await;
        assert_eq!(codes.take(&late).unwrap_err().code, Code::Unauthorized);
    }

    #[tokio::test(start_paused = true)]
    async fn unused_sign_in_codes_are_limited_for_each_key_and_tenant() {
        let codes = SignInCodes::default();
        for key in 0..MAX_PER_TENANT / MAX_PER_KEY {
            let made = (0..=MAX_PER_KEY).filter_map(|_| put(&codes, "t", &key.to_string()).ok());
            assert_eq!(made.count(), MAX_PER_KEY);
        }
        assert_eq!(put(&codes, "t", "another"), Err(Code::LimitExceeded));
        assert!(put(&codes, "other", "k").is_ok());
        tokio::time::advance(Duration::from_secs(LIFETIME_S.into())).await;
        assert!(put(&codes, "t", "0").is_ok());
    }
}
