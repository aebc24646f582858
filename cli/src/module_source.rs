//! A module's folder on a developer's machine: making one, building it into a package, and trying it.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io};

use drover_model::jobs::DEFAULT_TIMEOUT_S;
use drover_model::modules::{Judgement, Language, both_errors};
use drover_model::{Error, Result, names, queue_file};
use drover_package::MANIFEST;
use drover_runner::{Account, End, Installed, Limits, Output, Part, Pools};
use drover_schema::{Instruct, Reinstruct};
use include_dir::{Dir, DirEntry, include_dir};

use crate::commands::read_text;
use crate::{Outcome, print};

static SDKS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../modules/sdk");
static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../modules/templates");
static BUNDLED: Dir = include_dir!("$CARGO_MANIFEST_DIR/../modules/bundled");
/// The one file of an SDK that a module may change.
const PROJECT: &str = "module.csproj";

fn failed(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::invalid(format!("in {}: {error}", folder.display()))
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("it is in a folder")).and_then(|()| fs::write(path, content))
}

fn extract(from: &Dir, into: &Path) -> io::Result<()> {
    from.entries().iter().try_for_each(|entry| {
        let path = into.join(entry.path().file_name().expect("it has a name"));
        match entry {
            DirEntry::Dir(inner) => extract(inner, &path),
            DirEntry::File(_) if path.ends_with(PROJECT) && path.exists() => Ok(()),
            DirEntry::File(file) => write(&path, file.contents()),
        }
    })
}

fn add_sdk(folder: &Path) -> Result<Language> {
    let text = read_text(&folder.join(MANIFEST))?;
    let language = drover_package::parse_manifest(&text)?.language;
    extract(SDKS.get_dir(language.as_str()).expect("each language has one"), folder)
        .map_err(failed(folder))
        .map(|()| language)
}

/// Makes ./NAME from a language's template or, with none, from the bundled module of that name.
pub fn create(name: &str, language: Option<Language>) -> Result<()> {
    names::module(name)?;
    let source = language.map_or(BUNDLED.get_dir(name), |language| TEMPLATES.get_dir(language.as_str()));
    let bundled = || print::joined(BUNDLED.dirs().map(|dir| dir.path().display()));
    let source = source.ok_or_else(|| {
        Error::invalid(format!("no bundled module is named `{name}`; there are {}", bundled()))
    })?;
    let manifest = source
        .get_file(source.path().join(MANIFEST))
        .and_then(|file| file.contents_utf8())
        .expect("each has one");
    let (manifest, folder) = (manifest.replacen("\"NAME\"", &format!("\"{name}\""), 1), Path::new(name));
    drover_package::parse_manifest(&manifest)?;
    fs::create_dir(folder)
        .and_then(|()| extract(source, folder))
        .and_then(|()| fs::write(folder.join(MANIFEST), manifest))
        .map_err(failed(folder))?;
    add_sdk(folder).map(drop)
}

fn run_tool(folder: &Path, tool: &mut Command) -> Result<()> {
    let name = tool.get_program().display().to_string();
    let output = tool
        .current_dir(folder)
        .output()
        .map_err(|error| Error::invalid(format!("building this module needs `{name}`: {error}")))?;
    if output.status.success() {
        return Ok(());
    }
    let said = without(folder, &String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    Err(Error::invalid(format!("{name} failed:\n{}", said.trim_end())))
}

/// The copy is gone by the time that a message is read.
fn without(copy: &Path, message: &str) -> String {
    message.replace(&format!("{}/", copy.display()), "")
}

/// In a copy, so that the developer's folder gains nothing.
pub fn build(source: &Path) -> Result<Vec<u8>> {
    // First, so that a wrong folder is not copied.
    read_text(&source.join(MANIFEST))?;
    let scratch = tempfile::tempdir().map_err(failed(&std::env::temp_dir()))?;
    let folder = scratch.path();
    for path in drover_package::files_in(source)? {
        let copy = folder.join(&path);
        fs::create_dir_all(copy.parent().expect("it is in the folder"))
            .and_then(|()| fs::copy(source.join(&path), copy))
            .map_err(failed(source))?;
    }
    let language = add_sdk(folder)?;
    let with_ending = |ending: &str| {
        Ok::<Vec<_>, Error>(
            drover_package::files_in(folder)?
                .into_iter()
                .filter(|path| path.extension() == Some(ending.as_ref()))
                .collect(),
        )
    };
    match language {
        Language::Shell => {
            // A shell takes a carriage return or a byte order mark for part of a command.
            for path in with_ending("sh")? {
                let text = read_text(&folder.join(&path))
                    .map_err(|error| Error::invalid(without(folder, &error.message)))?;
                drover_model::names::line_ends(&path.to_string_lossy(), &text)?;
                fs::write(folder.join(path), text.replace("\r\n", "\n")).map_err(failed(source))?;
            }
        }
        Language::Python => {}
        Language::Java => {
            let options = ["--release", "11", "-encoding", "UTF-8", "-cp", "lib/*", "-d", ".classes"];
            run_tool(folder, Command::new("javac").args(options).args(with_ending("java")?))?;
            fs::create_dir_all(folder.join("lib")).map_err(failed(folder))?;
            // In one order and of one date, so that the same source gives the same package.
            let (folder, date) = (&folder.join(".classes"), UNIX_EPOCH + Duration::from_secs(1 << 30));
            let classes = drover_package::files_in(folder)?;
            classes
                .iter()
                .try_for_each(|class| fs::File::open(folder.join(class))?.set_modified(date))
                .map_err(failed(folder))?;
            run_tool(
                folder,
                Command::new("jar").args(["cfM", "../lib/module.jar"]).args(classes).env("TZ", "UTC"),
            )?;
        }
        Language::Csharp => {
            // Or the name of this copy would be in the package.
            let paths = format!("-p:PathMap={}=.", folder.display());
            let options = [
                "build",
                PROJECT,
                "-c",
                "Release",
                "-o",
                "bin",
                "--nologo",
                "-v",
                "quiet",
                "--disable-build-servers",
                &paths,
            ];
            run_tool(folder, Command::new("dotnet").args(options).env("DOTNET_CLI_TELEMETRY_OPTOUT", "1"))?;
        }
    }
    let packed = drover_package::pack(folder)?;
    drover_package::inspect(&packed).map(|_| packed)
}

/// Runs the Worker and then the Processor, or else the Tasker alone, as this user and with no sandbox.
pub fn try_out(source: &Path, params: BTreeMap<String, String>, is_tasker: bool) -> Outcome {
    let (packed, scratch) = (build(source)?, tempfile::tempdir().map_err(failed(&std::env::temp_dir()))?);
    let manifest = drover_package::inspect(&packed)?;
    let (module, pools) = (Installed::new(&manifest, scratch.path().join("module")), Pools::default());
    drover_package::unpack(&packed[..], &module.folder)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed(source))?;
    if is_tasker {
        manifest.tasker.as_ref().ok_or_else(|| Error::invalid("this module has no Tasker"))?;
        let answer = runtime
            .block_on(pools.ask(&module, Part::Tasker, None))
            .map_err(failed(source))?
            .map_err(|why| Error::internal(format!("the Tasker failed: {why}")))?;
        if answer.trim().is_empty() {
            print::note("The Tasker found nothing to do.")
        } else {
            print::json(&queue_file::parse(&answer)?)
        }
        return Ok(true);
    }
    let call = Instruct {
        instruct: Some(manifest.name.clone()),
        id: Some("test.0".into()),
        param: Some(manifest.fill(&params)?),
        ..Instruct::default()
    };
    let (stdout, began) = (std::sync::Mutex::new(Vec::new()), tokio::time::Instant::now());
    let limits = Limits {
        account: Account::current(),
        sandbox: None,
        deadline: began + Duration::from_secs(DEFAULT_TIMEOUT_S.into()),
    };
    let sink = |stream: Output, bytes: &[u8]| match stream {
        Output::Stdout => stdout.lock().expect("never poisoned").extend(bytes),
        Output::Stderr => print::output(bytes, true),
    };
    let called = runtime.block_on(async {
        pools.call(&module, Part::Worker(&call), limits, drover_startup::os::stop_signal(), sink).await
    });
    let (called, stdout) = (
        called.map_err(|error| Error::internal(error.to_string()))?,
        stdout.into_inner().expect("never poisoned"),
    );
    let memo = String::from_utf8_lossy_owned(stdout);
    print::line(memo.trim_end_matches('\n'));
    let exit_code = if let End::Exited(code) = called.end { Some(code) } else { None };
    let mut failure = (exit_code != Some(0)).then(|| {
        called
            .error
            .clone()
            .or(exit_code.map(|code| format!("exit {code}")))
            .unwrap_or("it was stopped".into())
    });
    if manifest.has_processor() && exit_code.is_some() {
        let (ip, costtime) = (Some(drover_startup::host_name()), Some(began.elapsed().as_millis() as i32));
        let result = Reinstruct {
            ins: Some(call),
            ip,
            costtime,
            memo: Some(memo),
            exit_code,
            error: called.error,
            ..Reinstruct::default()
        };
        let judgement = Judgement::of(
            runtime.block_on(pools.ask(&module, Part::Processor(&result), None)).map_err(failed(source))?,
        );
        judgement.records.iter().for_each(|record| print::note(&format!("record: {record}")));
        failure = both_errors(failure, judgement.failure);
    }
    Ok(failure.inspect(|why| print::note(&format!("failed: {why}"))).is_none())
}
