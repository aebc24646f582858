//! A module's package: a gzipped tar file of plain files, with `module.toml` at its top.
//! Knows nothing of building or running one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use drover_model::modules::{Language, Manifest, WINDOWS_WORKER};
use drover_model::{Error, Result};
use drover_startup::files::{set_mode, sync_folder};
use flate2::read::GzDecoder;
use tar::{Archive, EntryType};

pub const MANIFEST: &str = "module.toml";
pub const MAX_PACKED_BYTES: u64 = 64 << 20;
const MAX_UNPACKED_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: usize = 10_000;
const MAX_MANIFEST_BYTES: u64 = 64 << 10;
const MAX_DEPTH: usize = 32;

fn refusal(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the package is refused: {why}"))
}

pub fn parse_manifest(text: &str) -> Result<Manifest> {
    let in_file = |why: String| Error::invalid(format!("{MANIFEST}: {}", why.trim_end()));
    let manifest: Manifest =
        toml::from_str(&text.replace("\r\n", "\n")).map_err(|error| in_file(error.to_string()))?;
    manifest.validate().map(|()| manifest).map_err(|error| in_file(error.message))
}

/// Passes each file to `take` with its path and whether it is a program, once that is known to be harmless.
fn walk(packed: impl Read, mut take: impl FnMut(&Path, bool, &mut dyn Read) -> io::Result<()>) -> Result<()> {
    // Headers count too, or one long name could fill the memory.
    let mut archive = Archive::new(GzDecoder::new(packed).take(MAX_UNPACKED_BYTES + (16 << 20)));
    let (mut bytes, mut seen) = (0u64, BTreeSet::new());
    let unreadable = |error| refusal(format!("it cannot be read as a gzipped tar file: {error}"));
    for (count, entry) in archive.entries().map_err(unreadable)?.enumerate() {
        let mut entry = entry.map_err(unreadable)?;
        let path: PathBuf = entry
            .path()
            .map_err(unreadable)?
            .components()
            .filter(|part| *part != Component::CurDir)
            .collect();
        let shown = drover_model::names::shorten(&path.to_string_lossy(), 200);
        bytes = bytes.saturating_add(entry.size());
        if count >= MAX_ENTRIES || bytes > MAX_UNPACKED_BYTES {
            return Err(Error::too_large(format!(
                "a package holds at most {MAX_ENTRIES} files and {MAX_UNPACKED_BYTES} bytes"
            )));
        }
        // A backslash or a colon would mean more on Windows.
        if !path.components().all(
            |part| matches!(part, Component::Normal(name) if !name.to_string_lossy().contains(['\\', ':'])),
        ) {
            return Err(refusal(format!("{shown:?} is not a plain path inside it")));
        }
        match entry.header().entry_type() {
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            EntryType::Regular if seen.insert(path.clone()) => {}
            EntryType::Regular => return Err(refusal(format!("{shown:?} is in it twice"))),
            _ => {
                return Err(refusal(format!(
                    "{shown:?} is a link or a device; `drover module publish` copies links that stay inside"
                )));
            }
        }
        let is_program = entry.header().mode().is_ok_and(|mode| mode & 0o100 != 0);
        take(&path, is_program, &mut entry).map_err(|error| refusal(format!("{shown:?}: {error}")))?;
    }
    Ok(())
}

/// Checks a package, and returns its manifest with `processor` filled in.
pub fn inspect(packed: &[u8]) -> Result<Manifest> {
    let (mut text, mut paths) = (None, BTreeSet::new());
    walk(packed, |path, _, content| {
        if path == Path::new(MANIFEST) {
            text = Some(io::read_to_string(content.take(MAX_MANIFEST_BYTES + 1))?);
        }
        paths.insert(path.to_owned());
        Ok(())
    })?;
    let text = text.filter(|text| text.len() as u64 <= MAX_MANIFEST_BYTES);
    let mut manifest = parse_manifest(&text.ok_or_else(|| {
        refusal(format!("it needs a {MANIFEST} of up to {MAX_MANIFEST_BYTES} bytes at its top"))
    })?)?;
    let (language, has) = (manifest.language, |name: &str| paths.contains(Path::new(name)));
    for name in ["Worker", "Processor", "Tasker"].map(|part| language.file_of(part)) {
        if let Some(path) =
            paths.iter().find(|path| !has(&name) && path.as_os_str().eq_ignore_ascii_case(&name))
        {
            return Err(refusal(format!("{} must be named {name}", path.display())));
        }
    }
    let has_processor = *manifest.processor.get_or_insert(has(&language.file_of("Processor")));
    if manifest.tasker.is_none() && has(&language.file_of("Tasker")) {
        return Err(refusal(format!(
            "it has {}, but {MANIFEST} gives no `rule` under [tasker]",
            language.file_of("Tasker")
        )));
    }
    let parts = [("Worker", true), ("Processor", has_processor), ("Tasker", manifest.tasker.is_some())];
    let sources = parts.iter().filter(|(_, is_there)| *is_there).map(|(part, _)| language.file_of(part));
    let missing = match language {
        Language::Shell => sources.skip(has(WINDOWS_WORKER).into()).find(|name| !has(name)),
        Language::Python => sources.chain(["drover.py".into()]).find(|name| !has(name)),
        Language::Java => paths.iter().all(|path| !path.starts_with("lib")).then(|| "jar in lib/".into()),
        Language::Csharp => Some("bin/module.dll".to_owned()).filter(|name| !has(name)),
    };
    missing.map_or(Ok(manifest), |name| Err(refusal(format!("it has no {name}"))))
}

/// Any user can read what is unpacked, and only its owner can change it. The folder appears whole or not at all.
pub fn unpack(packed: impl Read, folder: &Path) -> Result<()> {
    let failed =
        |error: io::Error| Error::internal(format!("cannot unpack into {}: {error}", folder.display()));
    let scratch = tempfile::tempdir_in(folder.parent().unwrap_or(Path::new("."))).map_err(failed)?;
    let mut folders = BTreeSet::from([scratch.path().to_owned()]);
    walk(packed, |path, is_program, content| {
        folders.extend(path.ancestors().skip(1).map(|parent| scratch.path().join(parent)));
        let path = scratch.path().join(path);
        fs::create_dir_all(path.parent().expect("it is inside the folder"))?;
        let mut file = File::create_new(&path)?;
        io::copy(content, &mut file)?;
        set_mode(path, if is_program { 0o755 } else { 0o644 })?;
        file.sync_all()
    })?;
    let finish = |folder: &PathBuf| set_mode(folder, 0o755).and_then(|()| sync_folder(folder));
    folders.iter().try_for_each(finish).and_then(|()| fs::rename(scratch.path(), folder)).map_err(failed)
}

/// The files under a folder, by relative path, without hidden ones and what tools leave behind.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let failed =
        |path: &Path, error: io::Error| Error::invalid(format!("cannot read {}: {error}", path.display()));
    let root = folder.canonicalize().map_err(|error| failed(folder, error))?;
    let (mut files, mut to_visit) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(relative) = to_visit.pop() {
        let real =
            root.join(&relative).canonicalize().map_err(|error| failed(&folder.join(&relative), error))?;
        if !real.starts_with(&root) {
            return Err(refusal(format!("{} is a link that leaves it", relative.display())));
        }
        if relative.components().count() > MAX_DEPTH || files.len() > MAX_ENTRIES {
            return Err(refusal(format!(
                "it has over {MAX_ENTRIES} files, or folders nested over {MAX_DEPTH} deep"
            )));
        }
        if real.is_file() {
            files.push(relative);
            continue;
        }
        for entry in fs::read_dir(&real).map_err(|error| failed(&real, error))? {
            let name = entry.map_err(|error| failed(&real, error))?.file_name();
            if !name.as_encoded_bytes().starts_with(b".")
                && name != "__pycache__"
                && relative.join(&name) != Path::new("obj")
            {
                to_visit.push(relative.join(name));
            }
        }
    }
    files.sort();
    Ok(files)
}

/// The same files always give the same bytes.
#[cfg(unix)]
pub fn pack(folder: &Path) -> Result<Vec<u8>> {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use flate2::Compression;
    use flate2::write::GzEncoder;
    use tar::{Builder, Header};

    let paths = files_in(folder)?;
    let write = || {
        let mut builder = Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        for path in &paths {
            let (file, mut header) = (File::open(folder.join(path))?, Header::new_gnu());
            let metadata = file.metadata()?;
            header.set_size(metadata.len());
            header.set_mode(if metadata.permissions().mode() & 0o100 != 0 { 0o755 } else { 0o644 });
            builder.append_data(&mut header, path, file)?;
        }
        let mut encoder = builder.into_inner()?;
        encoder.flush().and_then(|()| encoder.finish())
    };
    write().map_err(|error| Error::invalid(format!("cannot pack {}: {error}", folder.display())))
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;
    use tar::{Builder, Header};

    use super::*;

    const SHELL: &str = "\u{feff}name = 'm'\r\nversion = '1'\r\nlanguage = 'shell'\r\n";

    /// A sound package, with one more entry that no tar library would write.
    fn with_entry(name: &str, kind: EntryType, size: u64) -> Vec<u8> {
        let mut builder = Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        let entries = [
            ("./module.toml", EntryType::Regular, SHELL),
            ("worker.sh", EntryType::Regular, "true"),
            (name, kind, ""),
        ];
        for (name, kind, text) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_size(if text.is_empty() { size } else { text.len() as u64 });
            header.set_cksum();
            builder.append(&header, text.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn a_part_in_another_letter_case_is_not_left_out() {
        let error = inspect(&with_entry("Processor.sh", EntryType::Regular, 0)).unwrap_err();
        assert!(error.message.contains("Processor.sh must be named processor.sh"), "{error}");
    }

    #[test]
    fn a_package_that_reaches_outside_or_is_too_large_is_refused() {
        assert_eq!(
            inspect(&with_entry("processor.sh", EntryType::Regular, 0)).unwrap().processor,
            Some(true)
        );
        let folder = tempfile::tempdir().unwrap();
        for (name, kind, size, cause) in [
            ("a/../../out", EntryType::Regular, 0, "plain path"),
            ("/etc/out", EntryType::Regular, 0, "plain path"),
            ("..\\out", EntryType::Regular, 0, "plain path"),
            ("link", EntryType::Symlink, 0, "a link"),
            ("link", EntryType::Link, 0, "a link"),
            ("worker.sh", EntryType::Regular, 0, "twice"),
            ("huge", EntryType::Regular, 1 << 40, "at most"),
        ] {
            let packed = with_entry(name, kind, size);
            assert!(inspect(&packed).unwrap_err().message.contains(cause), "{name}");
            assert!(unpack(&packed[..], &folder.path().join("m")).is_err());
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn packing_copies_a_link_that_stays_inside_and_refuses_one_that_leaves() {
        let folder = tempfile::tempdir().unwrap();
        let (source, copy) = (folder.path().join("source"), folder.path().join("copy"));
        fs::create_dir(&source).unwrap();
        fs::write(source.join(MANIFEST), SHELL).unwrap();
        std::os::unix::fs::symlink(MANIFEST, source.join("worker.sh")).unwrap();
        unpack(&pack(&source).unwrap()[..], &copy).unwrap();
        assert_eq!(pack(&copy).unwrap(), pack(&source).unwrap());
        std::os::unix::fs::symlink("../copy", source.join("out")).unwrap();
        assert!(pack(&source).unwrap_err().message.contains("leaves it"));
    }
}
