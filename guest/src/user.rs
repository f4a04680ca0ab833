//! Users and groups, from the guest's own files: a static binary has no NSS.

use std::{
    collections::HashMap,
    io::Read,
    path::{Path, PathBuf},
};

use coppice_proto::{Code, Result};

use crate::{
    defaults,
    failure::{quoted, shortened},
    files::open_regular,
};

/// How much of `/etc/passwd` or `/etc/group` is read.
const TABLE_BYTES: u64 = 1 << 20;
const NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// Supplementary groups, the primary one first.
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: String,
    /// The template's working directory. Without one, relative paths start at home.
    pub workdir: Option<PathBuf>,
}

impl User {
    /// Looks up a name, a uid, or either with `:group`. Empty means the template's user, or else
    /// root. So does `?NAME`, but with that account before root if there is one.
    pub fn find(spec: &str) -> Result<Self> {
        let (defaults, passwd, group) =
            (defaults::current(), read_table("/etc/passwd"), read_table("/etc/group"));
        let find = |spec| Self::find_in(spec, &passwd, &group);
        let user = match spec.strip_prefix('?') {
            Some(preferred) if defaults.user.is_empty() => find(preferred).or_else(|_| find("")),
            None if !spec.is_empty() => find(spec),
            _ => find(&defaults.user),
        };
        Ok(Self {
            workdir: (!defaults.workdir.is_empty()).then(|| defaults.workdir.clone().into()),
            ..user?
        })
    }

    fn find_in(spec: &str, passwd: &str, group: &str) -> Result<Self> {
        let unknown = |kind, name, file| {
            Code::InvalidRequest
                .because(format!("there is no {kind} {} in the sandbox's {file}", quoted(name)))
        };
        let (name, primary) = spec.split_once(':').unwrap_or((spec, ""));
        let uid = if matches!(name, "" | "root") { Some(0) } else { parse_id(name) };
        let mut user = passwd
            .lines()
            .filter_map(Self::parse)
            .find(|user| uid.map_or(user.name == name, |uid| user.uid == uid))
            .or_else(|| uid.map(Self::unlisted))
            .ok_or_else(|| unknown("user", name, "/etc/passwd"))?;

        let groups = || group.lines().filter_map(Group::parse);
        if !primary.is_empty() {
            user.gid = parse_id(primary)
                .or_else(|| groups().find(|group| group.name == primary).map(|group| group.gid))
                .ok_or_else(|| unknown("group", primary, "/etc/group"))?;
        }
        let joined = groups().filter(|group| group.gid != user.gid && group.has(&user.name));
        user.groups = std::iter::once(user.gid).chain(joined.map(|group| group.gid)).collect();
        Ok(user)
    }

    fn parse(line: &str) -> Option<Self> {
        let [name, _, uid, gid, _, home, shell] = fields(line)?;
        Some(Self {
            name: name.to_owned(),
            uid: parse_id(uid)?,
            gid: parse_id(gid)?,
            groups: Vec::new(),
            home: if home.starts_with('/') { home } else { "/" }.into(),
            shell: if shell.is_empty() { "/bin/sh" } else { shell }.to_owned(),
            workdir: None,
        })
    }

    /// Images may name a uid that has no account, or have no accounts at all.
    fn unlisted(uid: u32) -> Self {
        let (name, home) = if uid == 0 { ("root".into(), "/root") } else { (uid.to_string(), "/") };
        let (home, shell) = (home.into(), "/bin/sh".into());
        Self { name, uid, gid: 0, groups: Vec::new(), home, shell, workdir: None }
    }

    /// A relative path starts at the working directory, and one that begins with `~` at home.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let whole = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => self.workdir.as_ref().unwrap_or(&self.home).join(path),
        };
        whole.components().collect()
    }
}

/// What users and groups are called. One without an account goes by its number.
pub struct AccountNames {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl AccountNames {
    /// If two accounts share an id, the first one's name is used.
    pub fn read() -> Self {
        let (passwd, group) = (read_table("/etc/passwd"), read_table("/etc/group"));
        let users = passwd.lines().rev().filter_map(User::parse);
        let groups = group.lines().rev().filter_map(Group::parse);
        Self {
            users: users.map(|user| (user.uid, shortened(&user.name, NAME_BYTES))).collect(),
            groups: groups.map(|group| (group.gid, shortened(group.name, NAME_BYTES))).collect(),
        }
    }

    pub fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub fn group(&self, gid: u32) -> String {
        self.groups.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

struct Group<'a> {
    name: &'a str,
    gid: u32,
    members: &'a str,
}

impl<'a> Group<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let [name, _, gid, members] = fields(line)?;
        Some(Self { name, gid: parse_id(gid)?, members })
    }

    fn has(&self, user: &str) -> bool {
        self.members.split(',').any(|member| member == user)
    }
}

fn fields<const N: usize>(line: &str) -> Option<[&str; N]> {
    let mut fields = [""; N];
    let mut found = line.split(':');
    for field in &mut fields {
        *field = found.next()?;
    }
    Some(fields)
}

/// To the kernel the highest id means "no change", which would leave a command as root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// A table that cannot be read is empty, so that root can still run commands to repair it.
fn read_table(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    let _ = open_regular(path.as_ref()).and_then(|f| f.take(TABLE_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<User> {
        let passwd = "# accounts\nroot:x:0:0::/root:/bin/bash\nada:x:1000:1001::/home/ada:\n";
        User::find_in(spec, passwd, "ada:x:1001:\nsudo:x:27:bob,ada\nstaff:x:50:adam\n")
    }

    #[test]
    fn a_user_is_found_by_name_or_uid_with_their_groups() {
        let ada = find("ada").unwrap();
        assert_eq!((ada.uid, ada.gid, &ada.groups[..]), (1000, 1001, &[1001, 27][..]));
        assert_eq!(find("1000").unwrap(), ada);
        assert_eq!(find("ada:staff").unwrap().groups, [50, 27]);
        assert_eq!(find("ada:27").unwrap().groups, [27]);
    }

    #[test]
    fn root_and_uids_need_no_account() {
        assert_eq!(User::find_in("", "", "").unwrap().home, Path::new("/root"));
        assert_eq!(find("4242").unwrap().uid, 4242);
    }

    #[test]
    fn an_unknown_name_is_refused_by_name() {
        for (spec, name) in [("eve", "`eve`"), ("ada:ops", "`ops`"), ("4294967295", "`4294967295`")]
        {
            let error = find(spec).unwrap_err();
            assert_eq!(error.code, Code::InvalidRequest);
            assert!(error.message.contains(name), "{error}");
        }
    }

    #[test]
    fn relative_paths_start_at_home_unless_the_template_has_a_workdir() {
        let ada = find("ada").unwrap();
        for (path, expected) in
            [("~", "/home/ada"), ("~/a", "/home/ada/a"), ("a/", "/home/ada/a"), ("/a", "/a")]
        {
            assert_eq!(ada.resolve(path).as_os_str(), expected);
        }
        let ada = User { workdir: Some("/app".into()), ..ada };
        assert_eq!(
            [ada.resolve("a"), ada.resolve("~/a")],
            ["/app/a", "/home/ada/a"].map(Path::new)
        );
    }
}
