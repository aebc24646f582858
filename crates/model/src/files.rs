//! Files: uploading them, and the modules `put` and `get` that move them.

use std::collections::BTreeMap;

use crate::jobs::PUT;
use crate::names::shorten;
use crate::{Error, Result, Timestamp};

/// Files are stored and sent in pieces of this size.
pub const CHUNK_BYTES: usize = 256 << 10;
pub const MAX_FILE_BYTES: u64 = 16 << 30;
/// How the scheduler starts an error about a chunk that will not pass. After any other, the host tries again.
pub const REFUSED: &str = "refused: ";

inputs! {
    pub struct FileContent {
        pub base64: String,
    }
}

outputs! {
    pub struct File {
        /// SHA-256, in hex.
        pub digest: String,
        pub size: u64,
        pub uploaded_at: Timestamp,
    }

    /// Over REST the pieces come as one body of raw bytes.
    pub struct FileChunk {
        pub base64: String,
    }
}

pub fn mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777 && text.len() >= 3);
    mode.ok_or_else(|| {
        Error::invalid(format!("a mode is octal, such as 644, and `{}` is not", shorten(text, 80)))
    })
}

/// `C:\…`, `C:/…` or `\\server\…`.
fn is_of_windows(path: &str) -> bool {
    matches!(path.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z', b':', b'\\' | b'/', ..] | [b'\\', b'\\', ..])
}

fn is_absolute(path: &str) -> bool {
    path.starts_with('/') || is_of_windows(path)
}

/// What parts the folders of this path on its host.
pub fn separators(path: &str) -> &'static [char] {
    if is_of_windows(path) { &['/', '\\'] } else { &['/'] }
}

/// Checks the parameters of `put` or `get`.
pub fn validate(module: &str, params: &BTreeMap<String, String>) -> Result<()> {
    let known: &[&str] =
        if module == PUT { &["digest", "path", "mode", "new_mode", "owner"] } else { &["path"] };
    if let Some(unknown) = params.keys().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::invalid(format!(
            "`{module}` has no parameter `{}`; it has {}",
            shorten(unknown, 80),
            known.join(", ")
        )));
    }
    if !params.get("path").is_some_and(|path| is_absolute(path) && !path.ends_with(separators(path))) {
        return Err(Error::invalid(format!(
            "`{module}` needs `path`, the absolute path of a file on the host"
        )));
    }
    if module == PUT && !params.contains_key("digest") {
        return Err(Error::invalid("`put` needs `digest`, which an upload returns"));
    }
    ["mode", "new_mode"].iter().filter_map(|name| params.get(*name)).try_for_each(|text| mode(text).map(drop))
}

operations! {
    /// Stores a file for `put`, or a module's package. Over REST the body is its raw bytes.
    UploadFile "uploadFile" Post "/files" "file.upload" { pub input: Option<FileContent> } -> File;

    /// Shows a file that you have uploaded, so that you need not send it again.
    GetFile "file" Get "/files/{digest}" "file.read" { pub digest: String } -> File;

    /// Gives the file that `get` fetched from a host.
    DownloadFile "executionFile" Get "/jobs/{id}/files/{host}" "file.download" { pub id: String, pub host: String } -> FileChunk;
}
