//! The limits on what a build may ask for.

use coppice_proto::{
    BuildId, Code, Result,
    cluster::{DEFAULT_TAG, DiskSpec, Setup, StartBuildRequest},
    limits,
};
use prost::Message;

use super::built_in;
use crate::leader::validate::{self, invalid, within};

const TAGS: usize = 32;
/// The length of a tag, or of a build file's name.
const LABEL_BYTES: usize = 128;
const CONTEXT_FILES: usize = 256;
const SECRETS: usize = 64;
/// The values of a build's secrets together.
const SECRET_BYTES: usize = 512 << 10;
/// An image's variables and commands, with the readiness check.
const SETUP_BYTES: usize = 160 << 10;

/// Runs the checks that do not need the ledger, and returns the new version's tags.
pub fn check(request: &StartBuildRequest) -> Result<Vec<String>> {
    name(&request.template)?;
    if !request.id.is_empty() && !BuildId::could_be(&request.id) {
        return Err(invalid(format!("{:.80?} is no build's id", request.id)));
    }
    within("timeout_s", request.timeout_s, limits::BUILD_S)?;
    if let Some(ready) = &request.ready {
        within("ready.timeout_s", ready.timeout_s, limits::BUILD_S)?;
        within("ready.port", ready.port.unwrap_or(1), 1..=u16::MAX.into())?;
    }
    let cmd = request.start.clone().unwrap_or_default().items;
    setup(&Setup { cmd, ready: request.ready.clone(), ..Setup::default() })?;
    request.disk_spec.iter().try_for_each(secrets)?;
    match request.disk_spec.as_ref().and_then(|disk_spec| disk_spec.source.as_ref()) {
        Some(source) if source.context().len() > CONTEXT_FILES => {
            Err(invalid(format!("context may name at most {CONTEXT_FILES} build files")))
        }
        Some(_) if request.tags.is_empty() => Ok(vec![DEFAULT_TAG.into()]),
        Some(_) => tags(request.tags.clone()),
        None => Err(invalid("a build needs something to build from".into())),
    }
}

/// Checks the name of a tenant's template.
pub fn name(name: &str) -> Result<()> {
    if built_in::find(name).is_some() {
        let message = format!("template {name} is built in, and cannot be changed; build on it");
        return Err(Code::Conflict.because(message));
    }
    validate::name(name)
}

pub fn tags(mut tags: Vec<String>) -> Result<Vec<String>> {
    tags.sort();
    tags.dedup();
    if tags.len() > TAGS {
        return Err(invalid(format!("a version may have at most {TAGS} tags")));
    }
    for tag in &tags {
        label("a tag", tag, "-_.")?;
        if BuildId::could_be(tag) {
            return Err(invalid(format!("the tag {tag} could be taken for a build's id")));
        }
    }
    Ok(tags)
}

pub fn file_name(name: &str) -> Result<()> {
    label("a build file's name", name, "-_.:")
}

pub fn setup(setup: &Setup) -> Result<()> {
    if setup.encoded_len() > SETUP_BYTES {
        let max = SETUP_BYTES >> 10;
        return Err(invalid(format!("the template's variables and commands exceed {max} KiB")));
    }
    Ok(())
}

fn secrets(DiskSpec { secrets, .. }: &DiskSpec) -> Result<()> {
    let bytes: usize = secrets.values().map(|secret| secret.value.len()).sum();
    if secrets.len() > SECRETS || bytes > SECRET_BYTES {
        let max = SECRET_BYTES >> 10;
        return Err(invalid(format!("a build may have {SECRETS} secrets, of {max} KiB together")));
    }
    secrets.keys().try_for_each(|id| label("a secret's id", id, "-_.:/@"))
}

fn label(what: &str, text: &str, signs: &str) -> Result<()> {
    let plain = text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it));
    if plain && (1..=LABEL_BYTES).contains(&text.len()) {
        return Ok(());
    }
    Err(invalid(format!(
        "{what} is 1 to {LABEL_BYTES} letters, digits and any of `{signs}`, unlike {text:.80?}"
    )))
}
