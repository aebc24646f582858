//! Reads the files of the host's own cron daemon or Task Scheduler. Never writes them.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use drover_schema::CrontabFile;

/// Debian's, SUSE's and Red Hat's.
const USER_FOLDERS: [&str; 3] = ["var/spool/cron/crontabs", "var/spool/cron/tabs", "var/spool/cron"];
/// Of all files together, which travel in one message.
const MAX_BYTES: u64 = 4 << 20;

/// A file, and whose it is.
type Found = (PathBuf, io::Result<Option<String>>);

/// Each is named as Task Scheduler shows it, by its folders and its own name.
fn tasks(root: &Path) -> Vec<CrontabFile> {
    let top = root.join("System32").join("Tasks");
    let (mut to_visit, mut files, mut room) = (vec![top.clone()], Vec::new(), MAX_BYTES);
    while let Some(path) = to_visit.pop() {
        let read = match path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            true => fs::read_dir(&path)
                .map(|entries| to_visit.extend(entries.flatten().map(|entry| entry.path())))
                .map(|()| None),
            false => contents(&path, &mut room).map(Some),
        };
        let (text, error) = match read {
            Ok(Some(text)) => (text, None),
            Err(error) if error.kind() != io::ErrorKind::NotFound => (Vec::new(), Some(error.to_string())),
            _ => continue,
        };
        let path = format!("\\{}", path.strip_prefix(&top).unwrap_or(&path).display());
        files.push(CrontabFile { path, user: None, text, error, is_task: Some(true) });
    }
    files.sort();
    files
}

pub fn read(root: &Path) -> Vec<CrontabFile> {
    if cfg!(windows) { tasks(root) } else { crontabs(root) }
}

fn crontabs(root: &Path) -> Vec<CrontabFile> {
    let is_leftover = |name: &str| {
        name.starts_with(['.', '#'])
            || name.contains(".dpkg-")
            || name.contains(".rpm")
            || name.ends_with('~')
    };
    let mut found: Vec<Found> = vec![(root.join("etc/crontab"), Ok(None))];
    found.extend(list(root.join("etc/cron.d"), |name| (!is_leftover(name)).then_some(None)).into_iter().map(|(path, user)| {
        let is_doubtful = path.is_file() && path.extension().is_some();
        let why = "its name has a dot, so cronie runs it and Debian's cron does not; if it is in use, import it as a file";
        (path, if is_doubtful { Err(io::Error::other(why)) } else { user })
    }));
    for folder in USER_FOLDERS {
        let is_user =
            |name: &str| !name.starts_with(['.', '#']) && !name.starts_with("tmp.") && !name.ends_with('~');
        found.extend(list(root.join(folder), |name| is_user(name).then(|| Some(name.into()))));
    }
    let mut room = MAX_BYTES;
    let files = found.into_iter().filter_map(|(path, user)| {
        let (user, text, error) = match user.and_then(|user| Ok((user, contents(&path, &mut room)?))) {
            Ok((user, text)) => (user, text, None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => (None, Vec::new(), Some(error.to_string())),
        };
        Some(CrontabFile {
            path: format!("/{}", path.strip_prefix(root).ok()?.display()),
            user,
            text,
            error,
            is_task: None,
        })
    });
    files.collect()
}

/// `owner` says of a file's name whether it counts, and whose it is.
fn list(folder: PathBuf, owner: impl Fn(&str) -> Option<Option<String>>) -> Vec<Found> {
    let mut paths: Vec<PathBuf> = match fs::read_dir(&folder) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect(),
        Err(error) => return vec![(folder, Err(error))],
    };
    paths.sort();
    paths
        .into_iter()
        .filter_map(|path| Some((path.clone(), Ok(owner(path.file_name()?.to_str()?)?))))
        .collect()
}

fn contents(path: &Path, room: &mut u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(*room + 1).read_to_end(&mut bytes)?;
    let left = room.checked_sub(bytes.len() as u64);
    *room =
        left.ok_or_else(|| io::Error::other(format!("the host's crontabs are over {MAX_BYTES} bytes")))?;
    Ok(bytes)
}
