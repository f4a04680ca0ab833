//! Idempotency receipts, and the memory that each tenant's receipts take.

use coppice_proto::{Code, Error};
use prost::Message;

use super::{Ledger, Outcome, Ticket};
use crate::stored::{Idempotency, Receipt};

pub const RECEIPT_MS: u64 = 24 * 3_600_000;

pub fn receipt_key(tenant: &str, claim: &Idempotency) -> String {
    format!("{tenant}\0{}", claim.key)
}

impl Ledger {
    /// What became of the first call with this idempotency key, if there was one.
    pub fn find_original_call(
        &self,
        tenant: &str,
        claim: &Idempotency,
    ) -> Option<Result<Outcome, Error>> {
        let receipt = self.receipts.get(&receipt_key(tenant, claim))?;
        Some(match receipt.answer {
            _ if receipt.digest != claim.digest => Err(Code::IdempotencyMismatch.because(format!(
                "the idempotency key {:?} was used for a different request; use a new key",
                claim.key
            ))),
            Some(answer) => Ok(Outcome::Done(answer.into())),
            None => Ok(Outcome::Pending(Ticket(receipt.ticket))),
        })
    }

    pub fn receipt_bytes(&self, tenant: &str) -> usize {
        self.receipt_bytes.get(tenant).copied().unwrap_or_default()
    }

    pub(super) fn put_receipt(&mut self, receipt: &Receipt) {
        let old = self.receipts.put(receipt);
        self.count_receipt(old.as_ref(), Some(receipt));
    }

    pub(super) fn remove_receipt(&mut self, key: &str) {
        let old = self.receipts.remove(key);
        self.count_receipt(old.as_ref(), None);
    }

    pub(super) fn count_receipt(&mut self, old: Option<&Receipt>, new: Option<&Receipt>) {
        let Some((tenant, _)) = old.or(new).and_then(|it| it.key.split_once('\0')) else { return };
        let bytes = |receipt: Option<&Receipt>| receipt.map_or(0, Message::encoded_len);
        match self.receipt_bytes(tenant) + bytes(new) - bytes(old) {
            0 => self.receipt_bytes.remove(tenant),
            total => self.receipt_bytes.insert(tenant.to_owned(), total),
        };
    }
}
