//! Validates input that goes to a guest. Input that goes into a record is validated by the
//! scheduler.

use std::{fmt::Display, ops::RangeInclusive};

use base64::{Engine, prelude::BASE64_URL_SAFE};
use coppice_proto::{
    Code, Error, Result, agent,
    api::{GuestPath, Map, Signal, TerminalSize},
    limits::ENV_BYTES,
};

use crate::limits::{PATH_BYTES, USER_BYTES};

pub const SIGNALS: RangeInclusive<i32> = 1..=64;

/// Linux's signal names, from number 1. The guest is always Linux, whatever the client runs on.
const SIGNAL_NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

pub fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidRequest.because(message)
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(invalid(format!("`{field}` is {value}, but must be {} to {}", range.start(), range.end())))
}

/// Checks that the text is a valid C string of at most `limit` bytes.
pub fn text(field: &str, value: &str, limit: usize) -> Result<()> {
    if value.len() > limit {
        let size = value.len();
        return Err(invalid(format!("`{field}` has {size} bytes, and the limit is {limit}")));
    }
    if value.contains('\0') {
        return Err(invalid(format!("`{field}` holds a NUL character, which Linux cannot take")));
    }
    Ok(())
}

pub fn non_empty(field: &str, value: &str, limit: usize) -> Result<()> {
    if value.is_empty() {
        return Err(invalid(format!("`{field}` is empty")));
    }
    text(field, value, limit)
}

pub fn path(field: &str, value: String) -> Result<String> {
    non_empty(field, &value, PATH_BYTES).map(|()| value)
}

pub fn path_request(at: GuestPath) -> Result<agent::PathRequest> {
    if at.path_base64.is_some() {
        return Err(invalid("only a download, a listing or a `stat` takes `path_base64`"));
    }
    let (path, user) = (path("path", at.path)?, user(at.user)?);
    Ok(agent::PathRequest { path, user, ..agent::PathRequest::default() })
}

/// Like [`path_request`], for a read, whose path need not be UTF-8.
pub fn read_request(mut at: GuestPath) -> Result<agent::PathRequest> {
    let Some(encoded) = at.path_base64.take() else { return path_request(at) };
    let bytes = BASE64_URL_SAFE.decode(encoded);
    let bytes = bytes.map_err(|_| invalid("`path_base64` is not padded, URL-safe base64"))?;
    if bytes.is_empty() || bytes.len() > PATH_BYTES || bytes.contains(&0) {
        return Err(invalid(format!(
            "`path_base64` must hold 1 to {PATH_BYTES} bytes, and no NUL"
        )));
    }
    let path = String::from_utf8_lossy(&bytes).into_owned();
    Ok(agent::PathRequest { path, user: user(at.user)?, raw_path: bytes.into() })
}

pub fn foreign_cursor() -> Error {
    invalid("`cursor` is not from this list")
}

/// The agent takes the empty name to mean the default user.
pub fn user(user: Option<String>) -> Result<String> {
    let user = user.unwrap_or_default();
    text("user", &user, USER_BYTES).map(|()| user)
}

pub fn env(variables: &Map) -> Result<()> {
    let mut size = 0;
    for (name, value) in variables {
        size += name.len() + value.len();
        if size > ENV_BYTES {
            return Err(invalid(format!("`env` is over its limit of {ENV_BYTES} bytes")));
        }
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(invalid(format!(
                "`env` has the name {name:?}, but a name cannot be empty or hold `=` or NUL"
            )));
        }
        text(&format!("env.{name}"), value, ENV_BYTES)?;
    }
    Ok(())
}

pub fn terminal(size: TerminalSize) -> Result<agent::TerminalSize> {
    Ok(agent::TerminalSize {
        cols: within("cols", size.cols, 1..=u16::MAX)?.into(),
        rows: within("rows", size.rows, 1..=u16::MAX)?.into(),
    })
}

pub fn signal(signal: &Signal) -> Result<i32> {
    let number = match signal {
        Signal::Number(number) => *number,
        Signal::Name(given) => {
            let name = given.to_ascii_uppercase();
            let name = name.strip_prefix("SIG").unwrap_or(&name);
            let named = (1..).zip(SIGNAL_NAMES).find(|(_, known)| *known == name);
            named.map(|(number, _)| number).or(given.parse().ok()).ok_or_else(|| {
                invalid(format!("`signal` is {given:?}; give a number, or a name such as TERM"))
            })?
        }
    };
    within("signal", number, SIGNALS)
}
