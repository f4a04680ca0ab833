//! `COPY` and `ADD`. Each is one step, unless its sources are of different kinds.

use std::path::PathBuf;

use super::{Action, Files, Placement, Planner, stage::State};
use crate::{
    Result,
    archive::normalize,
    dockerfile::{Copy, Expander, Origin},
    error::invalid,
};

impl Planner<'_> {
    pub(super) fn copy(&mut self, state: &mut State, stage: usize, copy: &Copy) -> Result<()> {
        let parts = self.parts(state, stage, copy)?;
        let expander = self.expander(state);
        let destination = expander.word(&copy.destination)?;
        let is_folder = matches!(destination.rsplit('/').next(), Some("" | "." | ".."))
            || match &parts[..] {
                [Files::Context(paths)] => paths.len() > 1 || self.context.is_folder(&paths[0]),
                [Files::Inline { .. } | Files::Built { .. }] => false,
                _ => true,
            };
        let (owner, mode) = (owner(copy, expander)?, mode(copy, expander)?);
        let to = Placement { destination: state.absolute(&destination), is_folder, owner, mode };
        if parts.is_empty() {
            self.note("nothing in the context matches");
        }
        for files in parts {
            let content = match &files {
                Files::Context(paths) => Some(self.context.digest(paths, &self.cost)?),
                Files::Archive(path) => {
                    Some(self.context.digest(std::slice::from_ref(path), &self.cost)?)
                }
                _ => None,
            };
            self.place(state, files, to.clone(), content.as_ref().map_or("", |it| it.as_str()))?;
        }
        Ok(())
    }

    pub(super) fn place(
        &mut self,
        state: &mut State,
        files: Files,
        to: Placement,
        content: &str,
    ) -> Result<()> {
        self.cost.spend_retained(to.destination.len() + to.owner.len())?;
        state.disk = self.push(Some(&state.disk), Action::Copy { files, to }, content)?;
        Ok(())
    }

    fn parts(&mut self, state: &State, stage: usize, copy: &Copy) -> Result<Vec<Files>> {
        let copy_source = match &copy.from {
            Some(name) => Some(self.resolve(&self.recipe.copy_source(stage, name)?)?.0),
            None => None,
        };
        let (expander, mut parts) = (self.expander(state), Vec::new());
        for origin in &copy.sources {
            let source = match origin {
                Origin::Path(path) => expander.word(path)?,
                Origin::Heredoc { name, body, is_quoted } => {
                    let text = if *is_quoted { body.clone() } else { expander.body(body)? };
                    if name.contains('/') || name.trim_matches('.').is_empty() {
                        return Err(invalid!("`{name:.80}` cannot be a file's name"));
                    }
                    parts.push(Files::Inline { name: name.clone(), text });
                    continue;
                }
            };
            if source.contains("://") || source.starts_with("git@") {
                return Err(invalid!("only local files can be copied; fetch others with RUN"));
            } else if let Some(step) = copy_source.clone() {
                let pattern = format!("/{}", normalize(source.as_ref()).display());
                parts.push(Files::Built { step, pattern });
            } else {
                for path in self.context.matches(&source, &self.cost)? {
                    self.add_path(&mut parts, path, copy.is_add)?;
                }
            }
        }
        Ok(parts)
    }

    fn add_path(&self, parts: &mut Vec<Files>, path: PathBuf, unpacks: bool) -> Result<()> {
        if unpacks && self.context.is_tar(&path)? {
            parts.push(Files::Archive(path));
        } else if let Some(Files::Context(paths)) = parts.last_mut() {
            paths.push(path);
        } else {
            parts.push(Files::Context(vec![path]));
        }
        Ok(())
    }
}

/// A uid alone is the gid too.
fn owner(copy: &Copy, expander: Expander) -> Result<String> {
    let owner = expander.word(copy.chown.as_deref().unwrap_or_default())?;
    Ok(if owner.parse::<u32>().is_ok() { format!("{owner}:{owner}") } else { owner })
}

fn mode(copy: &Copy, expander: Expander) -> Result<Option<u32>> {
    let Some(written) = &copy.chmod else { return Ok(None) };
    let text = expander.word(written)?;
    match u32::from_str_radix(&text, 8) {
        Ok(mode @ ..=0o7777) if !text.starts_with('+') => Ok(Some(mode)),
        _ => Err(invalid!("--chmod takes an octal mode such as 755, not `{text:.40}`")),
    }
}
