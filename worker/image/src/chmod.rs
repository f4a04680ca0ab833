//! Symbolic modes such as `u=rwX,go=rX`, which change each file's own mode.

use std::{
    io::{self, Read, Write},
    str::FromStr,
};

use tar::{EntryType, Header};

use crate::{Error, Result, error::invalid, limits::MODE_BYTES, unpack::BLOCK};

const OPERATORS: [char; 3] = ['+', '-', '='];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SymbolicMode(String);

impl FromStr for SymbolicMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() <= MODE_BYTES && evaluate(text, 0, false).is_some() {
            return Ok(Self(text.into()));
        }
        Err(invalid!("--chmod takes a mode such as 755 or u+x, not `{text:.40}`"))
    }
}

impl SymbolicMode {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn apply(&self, mode: u32, is_dir: bool) -> u32 {
        evaluate(&self.0, mode, is_dir).unwrap_or(mode)
    }

    /// Copies a tar that a guest packed, and changes nothing in it but the modes. Unpacking and
    /// packing it again would lose binary attributes.
    pub fn apply_to_tar(&self, mut tar: impl Read, mut out: impl Write) -> io::Result<()> {
        let mut header = Header::new_old();
        loop {
            tar.read_exact(header.as_mut_bytes())?;
            if header.as_bytes().iter().all(|&byte| byte == 0) {
                return out.write_all(header.as_bytes());
            }
            use EntryType::{Block, Char, Directory, Fifo, Regular};
            if let kind @ (Regular | Directory | Char | Block | Fifo) = header.entry_type() {
                let mode = self.apply(header.mode()? & 0o7777, kind.is_dir());
                header.set_mode(mode);
                header.set_cksum();
            }
            out.write_all(header.as_bytes())?;
            let padded = header.entry_size()?.div_ceil(BLOCK).saturating_mul(BLOCK);
            io::copy(&mut tar.by_ref().take(padded), &mut out)?;
        }
    }
}

/// Returns `None` if the text is no mode. As in BuildKit, there is no umask, and `X` looks at the
/// mode that the file had at first.
fn evaluate(text: &str, original: u32, is_dir: bool) -> Option<u32> {
    let mut mode = original;
    for clause in text.split(',') {
        let (classes, mut actions) = clause.split_at(clause.find(OPERATORS)?);
        let mut mask = if classes.is_empty() { 0o7777 } else { 0 };
        for class in classes.chars() {
            mask |= match class {
                'u' => 0o4700,
                'g' => 0o2070,
                'o' => 0o1007,
                'a' => 0o7777,
                _ => return None,
            };
        }
        while let Some((operator, rest)) = actions.split_at_checked(1) {
            let (permissions, later) = rest.split_at(rest.find(OPERATORS).unwrap_or(rest.len()));
            let mut bits = 0;
            for permission in permissions.chars() {
                bits |= match permission {
                    'r' => 0o444,
                    'w' => 0o222,
                    'x' => 0o111,
                    'X' if is_dir || original & 0o111 != 0 => 0o111,
                    'X' => 0,
                    's' => 0o6000,
                    't' => 0o1000,
                    'u' => ((mode >> 6) & 7) * 0o111,
                    'g' => ((mode >> 3) & 7) * 0o111,
                    'o' => (mode & 7) * 0o111,
                    _ => return None,
                };
            }
            mode = match operator {
                "+" => mode | (bits & mask),
                "-" => mode & !(bits & mask),
                _ => (mode & !mask) | (bits & mask),
            };
            actions = later;
        }
    }
    Some(mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_changes_as_chmod_would_change_it() {
        for (text, before, is_dir, after) in [
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o700, false, 0o755),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u,o=", 0o754, false, 0o770),
            ("a-w+x,u+s,+t", 0o666, false, 0o5555),
        ] {
            let mode: SymbolicMode = text.parse().unwrap();
            assert_eq!(mode.apply(before, is_dir), after, "{text}");
        }
        for text in ["", "rwx", "u", "u+q", "u+x,", "é+x", "+é", "8", "+755"] {
            assert!(text.parse::<SymbolicMode>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_tar_keeps_all_but_its_modes() {
        let tar_with = |mode| {
            let (mut tar, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
            header.set_entry_type(EntryType::Regular);
            header.set_mode(mode);
            header.set_size(3);
            tar.append_pax_extensions([("SCHILY.xattr.user.a", &b"\n\0"[..])]).unwrap();
            tar.append_data(&mut header, "long".repeat(50), &b"abc"[..]).unwrap();
            tar.into_inner().unwrap()
        };
        let (mode, mut changed) = ("+x".parse::<SymbolicMode>().unwrap(), Vec::new());
        mode.apply_to_tar(&tar_with(0o600)[..], &mut changed).unwrap();
        assert_eq!([changed, vec![0; 512]].concat(), tar_with(0o711));
    }
}
