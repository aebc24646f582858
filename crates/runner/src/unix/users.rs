//! Users and groups by name. Any of these may ask a directory service, and so block.

pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: std::path::PathBuf,
}

pub use self::lookup::{group, groups_of, user};

#[cfg(not(target_env = "musl"))]
mod lookup {
    use std::ffi::CString;
    use std::io;

    use nix::unistd::{self, Gid};

    use super::User;

    pub fn user(name: &str) -> io::Result<Option<User>> {
        let found = unistd::User::from_name(name)?;
        Ok(found.map(|user| User {
            name: user.name,
            uid: user.uid.into(),
            gid: user.gid.into(),
            home: user.dir,
        }))
    }

    pub fn group(name: &str) -> io::Result<Option<u32>> {
        Ok(unistd::Group::from_name(name)?.map(|group| group.gid.into()))
    }

    pub fn groups_of(user: &User) -> io::Result<Vec<Gid>> {
        Ok(unistd::getgrouplist(&CString::new(&*user.name)?, user.gid.into())?)
    }
}

/// A static build cannot load the modules for LDAP or SSSD, so it asks the host's own programs.
#[cfg(target_env = "musl")]
mod lookup {
    use std::io;
    use std::process::Command;

    use nix::unistd::Gid;

    use super::User;

    fn ask(program: &str, what: &str, name: &str) -> io::Result<String> {
        let output = Command::new(program).args([what, name]).output();
        let output = output.map_err(|error| io::Error::new(error.kind(), format!("{program}: {error}")))?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    /// `getent` would take a number for an id, and a leading dash for an option.
    fn entry(database: &str, name: &str) -> io::Result<Vec<String>> {
        let is_name = !name.starts_with('-') && name.parse::<u64>().is_err();
        let line = if is_name { ask("getent", database, name)? } else { String::new() };
        Ok(line.split(':').map(Into::into).collect())
    }

    fn id(text: &str) -> io::Result<u32> {
        text.parse().map_err(io::Error::other)
    }

    pub fn user(name: &str) -> io::Result<Option<User>> {
        let [name, _, uid, gid, _, home, _] = &entry("passwd", name)?[..] else { return Ok(None) };
        Ok(Some(User { name: name.clone(), uid: id(uid)?, gid: id(gid)?, home: home.into() }))
    }

    pub fn group(name: &str) -> io::Result<Option<u32>> {
        entry("group", name)?.get(2).map(|gid| id(gid)).transpose()
    }

    pub fn groups_of(user: &User) -> io::Result<Vec<Gid>> {
        ask("id", "-G", &user.name)?.split(' ').map(|gid| id(gid).map(Gid::from)).collect()
    }
}
