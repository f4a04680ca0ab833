//! What every token is bound to: the API key that obtained it, and its sandbox's token generation.
//!
//! A token spells its binding out, and its signature covers that. A gateway checks the signature,
//! and then redeems the binding against its own copy of the keys and routes, with no leader. The
//! [`Caller`] that results ends when the key does, or when the generation rises. It has the key's
//! grant, so a token never reaches further than its key.

use std::fmt;

use coppice_proto::{
    Result,
    cluster::{Sandbox, Scope},
};

use crate::service::caller::Caller;

/// The default value stands for the first release's tokens, which name no key and carry no binding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    pub generation: u32,
    /// The key's id.
    pub key: Option<String>,
}

impl Binding {
    /// The binding for a token that the caller obtains now.
    pub fn new(caller: &Caller, sandbox: &Sandbox) -> Result<Self> {
        caller.grant().require_scope(Scope::Use)?;
        Ok(Self::current(sandbox, caller.key()?.id.clone()))
    }

    /// The binding for a token that belongs to no sandbox, and so ends only with its key.
    pub fn without_sandbox(caller: &Caller) -> Result<Self> {
        Self::new(caller, &Sandbox::default())
    }

    /// Takes the binding off the end of a token.
    pub fn split(token: &str) -> Option<(&str, Self)> {
        let Some((start, binding)) = token.split_once('.') else {
            return Some((token, Self::default()));
        };
        let (generation, key) = binding.split_once('.')?;
        Some((start, Self { generation: generation.parse().ok()?, key: Some(key.into()) }))
    }

    /// The bindings of the keys that the sandbox's record lists as having obtained tokens. There
    /// are few.
    pub fn on_record(sandbox: &Sandbox) -> impl Iterator<Item = Self> {
        let keyed = sandbox.token_keys.iter().map(|key| Self::current(sandbox, key.clone()));
        keyed.chain((sandbox.token_generation == 0).then(Self::default))
    }

    pub(super) fn current(sandbox: &Sandbox, key: String) -> Self {
        Self { generation: sandbox.token_generation, key: Some(key) }
    }
}

/// The suffix that is appended to a token, and to the text that the token signs.
impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.as_ref().map_or(Ok(()), |key| write!(f, ".{}.{key}", self.generation))
    }
}
