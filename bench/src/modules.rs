//! A warm call in each language, beside a shell's `true`.

use std::fs;

use drover_e2e::Api;
use serde_json::{Value, json};

use crate::Bench;
use crate::commands::run;
use crate::report::{Timings, row, seconds};

pub fn warm_calls(bench: &Bench) {
    let fleet = bench.fleet(1);
    row("shell `true`", Timings::of(2000, || run(&fleet.api, &Api::shell("h1", "true", Value::Null))));
    for (language, processor) in [
        ("shell", "processor.sh"),
        ("python", "processor.py"),
        ("java", "Processor.java"),
        ("csharp", "Processor.cs"),
    ] {
        let name = &format!("in-{language}");
        let (job, manifest) = (json!({"target": "h1", "module": name}), fleet.path(name).join("module.toml"));
        fleet.cli(&["module", "new", name, "--language", language]).ok();
        fleet.cli(&["module", "publish", name]).ok();
        run(&fleet.api, &job);
        let processed = Timings::of(500, || run(&fleet.api, &job));
        fs::remove_file(fleet.path(name).join(processor)).expect("the template has one");
        fs::write(&manifest, fs::read_to_string(&manifest).expect("it was made").replace("0.1.0", "0.2.0"))
            .expect("it is ours");
        fleet.cli(&["module", "publish", name]).ok();
        let (first_s, _) = seconds(|| run(&fleet.api, &job));
        let warm = Timings::of(2000, || run(&fleet.api, &job));
        row(
            &format!("a Worker in {language}"),
            format!(
                "{warm}; first call {:.0} ms; with its Processor {:.2} ms",
                first_s * 1000.0,
                processed.median()
            ),
        );
    }
}
