//! Builds the dashboard for wasm and lists its files for `main.rs` to embed.
//! Without a toolchain that has the wasm target, the list is empty and all else still builds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;

const WASM: &str = "wasm32-unknown-unknown";

fn main() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("no workspace")?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for watched in ["frontend", "crates/display", "crates/model", "modules", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", root.join(watched).display());
    }
    let assets = if env::var_os("CLIPPY_ARGS").is_some() {
        Vec::new()
    } else if has_wasm_target()? {
        package(root, &out, &compile(root, &out)?)?
    } else {
        println!("cargo::warning=building without the dashboard; `rustup target add {WASM}` gets it");
        Vec::new()
    };
    Ok(fs::write(out.join("dashboard.rs"), format!("&[{}]", assets.join(",")))?)
}

fn has_wasm_target() -> Result<bool> {
    let printed =
        Command::new(env::var("RUSTC")?).args(["--print", "target-libdir", "--target", WASM]).output()?;
    let libraries = Path::new(str::from_utf8(&printed.stdout)?.trim());
    if !libraries.exists() {
        // While this is missing, cargo runs the script at every build, and so notices when it comes.
        println!("cargo::rerun-if-changed={}", libraries.display());
    }
    Ok(libraries.exists())
}

fn compile(root: &Path, out: &Path) -> Result<PathBuf> {
    let mut cargo = Command::new(env::var("CARGO")?);
    // The outer build holds the lock on its own target folder. Debug and release builds share this one.
    let target = out.ancestors().nth(5).context("an unexpected OUT_DIR")?.join("dashboard");
    cargo
        .current_dir(root)
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_BUILD_BUILD_DIR");
    cargo
        .args([
            "build",
            "--locked",
            "--package",
            "drover-frontend",
            "--profile",
            "dashboard",
            "--target",
            WASM,
            "--target-dir",
        ])
        .arg(&target);
    ensure!(cargo.status()?.success(), "the dashboard did not build");
    Ok(target.join(WASM).join("dashboard/drover_frontend.wasm"))
}

/// Returns each file as the source text of an `Asset`.
fn package(root: &Path, out: &Path, wasm: &Path) -> Result<Vec<String>> {
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    bindgen
        .input_path(wasm)
        .out_name("dashboard")
        .web(true)?
        .remove_name_section(true)
        .remove_producers_section(true)
        .generate(out)?;
    let public = root.join("frontend/public");
    let sources = [
        (out, "dashboard.js"),
        (out, "dashboard_bg.wasm"),
        (&public, "start.js"),
        (&public, "style.css"),
        (&public, "icon.svg"),
    ];
    let files = sources
        .iter()
        .map(|(folder, name)| Ok((*name, fs::read(folder.join(name))?)))
        .collect::<Result<Vec<_>>>()?;
    let mut digest = DefaultHasher::new();
    files.hash(&mut digest);
    let folder = format!("/assets/{:016x}", digest.finish());
    let index = fs::read_to_string(public.join("index.html"))?.replace("{assets}", &folder);
    let files = files
        .into_iter()
        .map(|(name, bytes)| (format!("{folder}/{name}"), bytes))
        .chain([("/index.html".into(), index.into_bytes())]);
    let embed = |(number, (path, bytes)): (usize, (String, Vec<u8>))| {
        let file = out.join(format!("asset-{number}.gz"));
        let mut encoder = GzEncoder::new(fs::File::create(&file)?, Compression::best());
        encoder.write_all(&bytes)?;
        encoder.finish()?;
        Ok(format!("Asset {{ path: {path:?}, bytes: include_bytes!({file:?}), is_gzipped: true }}"))
    };
    files.enumerate().map(embed).collect()
}
