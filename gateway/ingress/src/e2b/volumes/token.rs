//! The token that opens one volume's files.
//!
//! It is signed and not stored. Clients never renew one, so it has no expiry of its own. It names the
//! API key that obtained it, ends with that key, and allows only what that key's grant does.

use coppice_proto::Result;

use crate::service::{Binding, Caller, Signer};

pub fn sign(signer: &Signer, caller: &Caller, volume: &str) -> Result<String> {
    let (tenant, binding) = (caller.tenant(), Binding::without_sandbox(caller)?);
    Ok(format!("{tenant}-{}{binding}", signature(signer, tenant, volume, &binding)))
}

/// Returns the token's tenant and binding, if it was signed for the volume with this id.
pub fn verify<'a>(signer: &Signer, token: &'a str, volume: &str) -> Option<(&'a str, Binding)> {
    let (start, binding) = Binding::split(token)?;
    let (tenant, given) = start.rsplit_once('-')?;
    // `blake3::Hash` compares in constant time.
    let is_signed =
        blake3::Hash::from_hex(given).ok()? == signature(signer, tenant, volume, &binding);
    is_signed.then_some((tenant, binding))
}

fn signature(signer: &Signer, tenant: &str, volume: &str, binding: &Binding) -> blake3::Hash {
    signer.derive("volume", &format!("{}{binding}", serde_json::json!([tenant, volume])))
}
