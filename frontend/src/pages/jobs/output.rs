//! Output as it comes, and one host's whole log.

use drover_display::log::Log;
use drover_model::files::DownloadFile;
use drover_model::jobs::{ExecutionState, FollowOutput, Follower, GET, GetOutput, OutputChunk, Stream};
use drover_model::overview::Outcomes;
use leptos::prelude::{ArcRwSignal, Callback, UpdateValue};
use std::cell::RefCell;
use std::collections::HashMap;

use super::results;
use crate::pages::prelude::*;
use crate::ui::log::Reading;

/// Each stream has its own signal, so that one host's output repaints nothing else.
#[derive(Clone, Copy)]
pub struct Outputs {
    logs: StoredValue<HashMap<(String, Stream), ArcRwSignal<Log>>>,
    has_ended: RwSignal<bool>,
}

pub fn viewer_class(stream: Stream, is_whole: bool) -> &'static str {
    match (stream, is_whole) {
        (Stream::Stdout, true) => "log",
        (Stream::Stdout, false) => "log short",
        (Stream::Stderr, true) => "log stderr",
        (Stream::Stderr, false) => "log short stderr",
    }
}

impl Outputs {
    fn of(self, host: &str, stream: Stream) -> ArcRwSignal<Log> {
        self.logs
            .try_update_value(|logs| logs.entry((host.into(), stream)).or_default().clone())
            .unwrap_or_default()
    }

    pub fn follow(id: String, host: Option<String>) -> Self {
        let (outputs, follower) = (
            Self { logs: StoredValue::default(), has_ended: RwSignal::new(false) },
            RefCell::new(Follower::default()),
        );
        api::listen(&FollowOutput { id, host }, move |chunk: Option<OutputChunk>| {
            let Some(chunk) = chunk else { return true };
            outputs.of(&chunk.host, chunk.stream).update(|log| log.push(&follower.borrow_mut().take(&chunk)));
            chunk.ended.then(|| outputs.has_ended.try_set(true)).is_none()
        });
        outputs
    }

    /// It appears with its first line.
    fn viewer(self, host: &str, stream: Stream, reading: Option<Reading>) -> View {
        let (log, label) = (RwSignal::from(self.of(host, stream)), format!("{stream} of {host}"));
        let has_lines = Memo::new(move |_| log.with(|log| log.lines() > 0));
        keyed(
            move || has_lines.get().to_string(),
            move || {
                has_lines
                    .get()
                    .then(|| {
                        log::viewer(
                            viewer_class(stream, reading.is_some()),
                            label.clone(),
                            log.into(),
                            reading,
                        )
                    })
                    .view()
            },
        )
    }

    pub fn brief(self, host: &str) -> View {
        Stream::ALL.iter().map(|stream| self.viewer(host, *stream, None)).collect::<Vec<_>>().view()
    }
}

/// The address names a line of stdout as `line`, and one of stderr as `stderr-line`.
fn reading(stream: Stream) -> Reading {
    let [own, other] =
        if stream == Stream::Stdout { ["line", "stderr-line"] } else { ["stderr-line", "line"] };
    let line = param(own);
    Reading {
        search: param("find"),
        line: Memo::new(move |_| word(line)),
        href_of_line: Callback::new(move |line: usize| {
            address::with(&[(own, &line.to_string()), (other, ""), ("find", "")])
        }),
    }
}

pub fn of_host(id: String, host: String, module: &str, outcomes: Remote<Outcomes>) -> View {
    let (back, is_get, name) = (link(&format!("/jobs/{id}"), "All hosts"), module == GET, host.clone());
    let group = Memo::new(move |_| {
        outcomes
            .get()
            .map(|outcomes| outcomes.groups.iter().find(|group| group.hosts.contains(&name)).cloned())
    });
    let is_readable =
        Memo::new(move |_| group.with(|group| Some(group.as_ref()?.as_ref().map(|group| group.readable))));
    let render = move || match is_readable.get() {
        None => screens::loading(),
        Some(None) => panel(screens::failure(Error::not_found("the job has no such host"))),
        Some(Some(false)) => panel(screens::failure(Error::forbidden("you may not read this output"))),
        Some(Some(true)) => {
            whole_log(&id, &host, is_get, Memo::new(move |_| group.get().flatten().unwrap_or_default()))
        }
    };
    stack![row![back], keyed(move || format!("{:?}", is_readable.get()), render)]
}

fn whole_log(id: &str, host: &str, is_get: bool, group: Memo<drover_model::overview::OutcomeGroup>) -> View {
    let (outputs, id, host) = (Outputs::follow(id.into(), Some(host.into())), id.to_owned(), host.to_owned());
    let stream = |stream: &Stream| {
        let (log, href) = (
            outputs.of(&host, *stream),
            api::href(&GetOutput { id: id.clone(), host: host.clone(), stream: *stream }),
        );
        let size = dynamic(move || match (log.with(Log::lines), outputs.has_ended.get()) {
            (0, true) => "empty".view(),
            (0, false) => "nothing yet".view(),
            (lines, _) => count(lines, "line").view(),
        });
        let top = block(
            "row log-note",
            parts![
                span("strong", stream.as_str()),
                span("grow", size),
                download(href, format!("{host}.{stream}.log"), "Download")
            ],
        );
        parts![top, outputs.viewer(&host, *stream, Some(reading(*stream)))]
    };
    let streams: Vec<View> = Stream::ALL.iter().flat_map(stream).collect();
    let (title, file) = (host_link(&host), api::href(&DownloadFile { id, host: host.clone() }));
    let notes = dynamic(move || {
        let group = group.get();
        let fetched = (is_get && group.state == ExecutionState::Succeeded)
            .then(|| text!["log-note"; download(file.clone(), host.clone(), "Download the file")]);
        parts![group.error.map(|error| text!["log-note"; screens::sentence(&error)]), fetched].view()
    });
    // A group's duration is that of its slowest host.
    let outcome = dynamic(move || {
        group
            .with(|group| {
                results::outcome(&drover_model::overview::OutcomeGroup {
                    duration_ms: group.duration_ms.filter(|_| group.hosts.len() == 1),
                    state: group.state,
                    exit_code: group.exit_code,
                    ..Default::default()
                })
            })
            .view()
    });
    card(
        title,
        parts![outcome],
        parts![notes, padded(parts![filter_bar(vec![Field::line("find", "Search the log")])]), streams],
    )
}
