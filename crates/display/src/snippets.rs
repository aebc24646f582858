//! A job as a line for a shell.

use drover_model::API_ROOT;
use drover_model::jobs::{JobSpec, SHELL};
use serde_json::json;

fn line(words: &[String]) -> String {
    shlex::try_join(words.iter().map(String::as_str))
        .unwrap_or_else(|_| "# a shell cannot be given a NUL character".into())
}

pub fn as_cli(job: &JobSpec) -> String {
    let mut params = job.params.clone().unwrap_or_default();
    let command = if job.module == SHELL && params.len() == 1 { params.remove("command") } else { None };
    let mut words: Vec<String> =
        ["drover", if command.is_some() { "run" } else { "call" }, &job.target].map(Into::into).into();
    words.extend(command.is_none().then(|| job.module.clone()));
    words.extend(params.iter().map(|(name, value)| format!("{name}={value}")));
    let seconds = |seconds: Option<u32>| seconds.map(|seconds| format!("{seconds}s"));
    let options = [
        ("timeout", seconds(job.timeout_s)),
        ("deliver-within", seconds(job.deliver_within_s)),
        ("run-as", job.run_as.clone()),
        ("batch", job.batch.clone()),
        ("batch-wait", seconds(job.batch_wait_s)),
        ("max-failures", job.max_failures.clone()),
        ("reason", job.reason.clone()),
    ];
    let secrets =
        job.secrets.iter().flatten().map(|(variable, name)| ("secret", Some(format!("{variable}={name}"))));
    for (flag, value) in options.into_iter().chain(secrets).filter_map(|(flag, value)| Some((flag, value?))) {
        words.extend(if value.starts_with('-') {
            vec![format!("--{flag}={value}")]
        } else {
            vec![format!("--{flag}"), value]
        });
    }
    words.extend(command.into_iter().flat_map(|command| ["--".into(), command]));
    line(&words)
}

pub fn as_curl(origin: &str, job: &JobSpec) -> String {
    let mut body = json!(job);
    body.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    let rest = [format!("{origin}{API_ROOT}/jobs?wait=60"), "-d".into(), body.to_string()];
    format!("curl -H \"Authorization: Bearer $DROVER_TOKEN\" {}", line(&rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_the_very_words() {
        let command = "echo \"it's $HOME\" `id`\n! true";
        let params = Some([("command".into(), command.into())].into());
        let job = JobSpec {
            target: "web-* and env=prod".into(),
            module: SHELL.into(),
            params,
            timeout_s: Some(90),
            ..JobSpec::default()
        };
        assert_eq!(
            shlex::split(&as_cli(&job)).unwrap(),
            ["drover", "run", &job.target, "--timeout", "90s", "--", command]
        );
        let curl = shlex::split(&as_curl("https://drover.example", &job)).unwrap();
        assert_eq!(serde_json::from_str::<JobSpec>(&curl[5]).unwrap(), job);
        let call = JobSpec {
            module: "disk".into(),
            params: Some([("path".into(), "/a b".into())].into()),
            timeout_s: None,
            ..job
        };
        assert_eq!(shlex::split(&as_cli(&call)).unwrap()[1..], ["call", &call.target, "disk", "path=/a b"]);
    }
}
