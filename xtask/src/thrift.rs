//! Generates the Rust types of the Thrift contract.

use std::fs;

use crate::shell::{command, root, run, target};
use crate::{Outcome, setup};

pub fn regenerate() -> Outcome {
    setup::program("thrift", "thrift-compiler")?;
    let scratch = target().join("thrift");
    fs::create_dir_all(&scratch)?;
    run(command("thrift", &["--gen", "rs", "-out"]).arg(&scratch).arg("schema/drover.thrift"))?;
    let generated = fs::read_to_string(scratch.join("drover.rs"))?;
    fs::write(root().join("schema/src/generated.rs"), mend(&generated)?)?;
    Ok(())
}

/// Keeps the types alone, since the generated clients and handlers block, and makes them safe on any input.
fn mend(generated: &str) -> Outcome<String> {
    let services = generated.find("//\n// AgentService service client").ok_or("no service in the output")?;
    let mut types = generated[..services]
        // Or a list header of eight bytes could reserve gigabytes.
        .replace("(list_ident.size as usize)", "(thrift::protocol::prealloc_size(list_ident.size))")
        .replace("#[derive(Clone, Debug,", "#[derive(Clone, Debug, Default,");
    // The generated `Default` fills optional fields, so an absent exit code would read as 0.
    while let Some(start) = types.find("impl Default for") {
        let length = types[start..].find("\n}\n").ok_or("an unclosed impl in the output")?;
        types.replace_range(start..start + length + 4, "");
    }
    if types.contains("\npub enum ") {
        return Err("a union's reader panics on an unknown field; use a struct".into());
    }
    let is_unwanted = |line: &&str| line.starts_with("#![") || line.starts_with("use thrift::server");
    let lines: Vec<&str> = types.trim_end().lines().filter(|line| !is_unwanted(line)).collect();
    Ok(lines.join("\n") + "\n")
}
