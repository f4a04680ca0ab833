//! `--secret`, in the form that `docker build` takes.

use std::{env, fs::File, io::Read, os::unix::ffi::OsStringExt, path::PathBuf};

use anyhow::{Context, Result, ensure};

/// No request is larger, and a file such as `/dev/zero` has no end. The server's limit is lower.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub id: String,
    source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Source {
    File(PathBuf),
    Variable(String),
    /// The variable that is named as the secret is, or else the file.
    Id,
}

impl Secret {
    pub fn parse(text: &str) -> Result<Self, String> {
        let usage = || String::from("expected id=ID,src=FILE or id=ID,env=VARIABLE");
        let (mut id, mut kind, mut file, mut variable) = (None, None, None, None);
        for option in text.split(',') {
            match option.split_once('=').ok_or_else(usage)? {
                ("id", value) => id = Some(value),
                ("type", value @ ("file" | "env")) => kind = Some(value),
                ("src" | "source", value) => file = Some(value),
                ("env", value) => variable = Some(value),
                _ => return Err(usage()),
            }
        }
        let id = id.filter(|id| !id.is_empty()).ok_or_else(usage)?;
        let source = match (kind, file, variable) {
            (_, Some(_), Some(_)) => return Err(usage()),
            (_, None, Some(name)) => Source::Variable(name.into()),
            (Some("env"), name, None) => Source::Variable(name.unwrap_or(id).into()),
            (None, None, None) => Source::Id,
            (_, path, None) => Source::File(path.unwrap_or(id).into()),
        };
        Ok(Self { id: id.into(), source })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let id = &self.id;
        let path = match (&self.source, env::var_os(id)) {
            (Source::Variable(name), _) => {
                let value = env::var_os(name);
                let unset = || format!("the secret {id} is to come from ${name}, which is not set");
                return Ok(value.with_context(unset)?.into_vec());
            }
            (Source::Id, Some(value)) => return Ok(value.into_vec()),
            (Source::Id, None) => PathBuf::from(id),
            (Source::File(path), _) => path.clone(),
        };
        let mut value = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut value))
            .with_context(|| format!("cannot read the secret {id} from {}", path.display()))?;
        ensure!((value.len() as u64) < MAX_BYTES, "{} is too large for a secret", path.display());
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_named_as_docker_names_it() {
        for (text, source) in [
            ("id=a,src=b=c", Source::File("b=c".into())),
            ("env=B,id=a", Source::Variable("B".into())),
            ("type=env,id=a", Source::Variable("a".into())),
            ("type=file,id=a", Source::File("a".into())),
            ("id=a", Source::Id),
        ] {
            assert_eq!(Secret::parse(text), Ok(Secret { id: "a".into(), source }), "{text}");
        }
        for text in ["", "a", "src=b", "id=a,src=b,env=C", "id=a,type=ssh"] {
            assert!(Secret::parse(text).is_err(), "{text}");
        }
        let endless = Secret::parse("id=a,src=/dev/zero").unwrap().read().unwrap_err();
        assert_eq!(endless.to_string(), "/dev/zero is too large for a secret");
    }
}
