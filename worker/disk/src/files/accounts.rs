//! Users and groups, from the disk's `/etc/passwd` and `/etc/group`.

use std::collections::HashMap;

use crate::{
    Error, Result,
    error::{quoted, shortened},
};

const NAME_BYTES: usize = 64;

/// If two accounts share a name or an id, the first one counts.
#[derive(Default)]
pub struct Accounts {
    users: HashMap<u32, User>,
    homes_by_name: HashMap<String, String>,
    groups: HashMap<u32, String>,
    group_names: Vec<String>,
}

struct User {
    name: String,
    home: String,
}

impl Accounts {
    pub fn parse(passwd: &str, group: &str) -> Self {
        let mut accounts = Self::default();
        for [name, _, uid, gid, _, home, _] in passwd.lines().rev().filter_map(fields) {
            if let (Some(uid), Some(_)) = (parse_id(uid), parse_id(gid)) {
                let home = if home.starts_with('/') { home } else { "/" };
                accounts.homes_by_name.insert(name.into(), home.into());
                let user = User { name: shortened(name, NAME_BYTES), home: home.into() };
                accounts.users.insert(uid, user);
            }
        }
        for [name, _, gid, _] in group.lines().rev().filter_map(fields) {
            if let Some(gid) = parse_id(gid) {
                accounts.groups.insert(gid, shortened(name, NAME_BYTES));
                accounts.group_names.push(name.into());
            }
        }
        accounts
    }

    /// The home of a name, a uid, or either with `:group`. Empty means the template's user, or else
    /// root. So does `?NAME`, but with that account before root if there is one.
    pub fn home(&self, user: &str, template_user: &str) -> Result<&str> {
        match user.strip_prefix('?') {
            Some(preferred) if template_user.is_empty() => {
                self.find_home(preferred).or_else(|_| self.find_home(""))
            }
            None if !user.is_empty() => self.find_home(user),
            _ => self.find_home(template_user),
        }
    }

    /// An id without an account goes by its number.
    pub fn user_name(&self, uid: u32) -> String {
        self.users.get(&uid).map_or_else(|| uid.to_string(), |user| user.name.clone())
    }

    pub fn group_name(&self, gid: u32) -> String {
        self.groups.get(&gid).map_or_else(|| gid.to_string(), String::clone)
    }

    fn find_home(&self, user: &str) -> Result<&str> {
        let unknown = |kind: &str, name: &str, file: &str| {
            let name = quoted(name.as_bytes());
            Error::Invalid(format!("there is no {kind} {name} in the sandbox's {file}"))
        };
        let (name, group) = user.split_once(':').unwrap_or((user, ""));
        let uid = if matches!(name, "" | "root") { Some(0) } else { parse_id(name) };
        let home = match uid {
            Some(uid) => {
                let unlisted = if uid == 0 { "/root" } else { "/" };
                Some(self.users.get(&uid).map_or(unlisted, |user| user.home.as_str()))
            }
            None => self.homes_by_name.get(name).map(String::as_str),
        };
        let home = home.ok_or_else(|| unknown("user", name, "/etc/passwd"))?;
        let is_named = || self.group_names.iter().any(|known| known == group);
        if group.is_empty() || parse_id(group).is_some() || is_named() {
            Ok(home)
        } else {
            Err(unknown("group", group, "/etc/group"))
        }
    }
}

fn fields<const N: usize>(line: &str) -> Option<[&str; N]> {
    line.split(':').take(N).collect::<Vec<_>>().try_into().ok()
}

/// To the kernel the highest id means "no change", so no account has it.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}
