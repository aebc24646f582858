//! Output, in colour, following its end until the reader scrolls up.

use drover_display::log::{Log, Style};
use leptos::prelude::*;

use super::{Part, Scroller, View, block, span};

const LINE_PX: usize = 20;

/// What the address says about a log.
#[derive(Clone, Copy)]
pub struct Reading {
    /// Only the lines that hold this are shown.
    pub search: Memo<Option<String>>,
    /// From 1.
    pub line: Memo<Option<usize>>,
    pub href_of_line: Callback<usize, String>,
}

fn piece((Style { colour, is_bold }, text): (Style, String)) -> View {
    span(
        &format!(
            "{}{}",
            colour.map(|colour| format!("ansi-{colour}")).unwrap_or_default(),
            if is_bold { " strong" } else { "" }
        ),
        text,
    )
}

pub fn viewer(class: &'static str, label: String, log: ArcRwSignal<Log>, reading: Option<Reading>) -> View {
    let log = RwSignal::from(log);
    let found = Memo::new(move |_| reading?.search.get().map(|text| log.with(|log| log.find(&text))));
    let count =
        Memo::new(move |_| found.with(|found| found.as_ref().map_or_else(|| log.with(Log::lines), Vec::len)));
    let (scroller, marked) =
        (Scroller::new(LINE_PX, count.into()), move || reading?.line.get()?.checked_sub(1));
    let row_of_mark = Memo::new(move |_| {
        let line = marked().filter(|line| *line < log.with(Log::lines))?;
        found.with(|found| found.as_ref().map_or(Some(line), |found| found.binary_search(&line).ok()))
    });
    Effect::new(move || {
        scroller.go_to(row_of_mark.get().or(reading.and_then(|reading| reading.search.get()).map(|_| 0)))
    });
    let line = move |row: usize| {
        let at = found
            .with(|found| found.as_ref().map_or(row, |found| found.get(row).copied().unwrap_or_default()));
        // The style sheet shows the number, so that it is not copied with the text.
        let number = reading.map(|reading| {
            view! { <a href=reading.href_of_line.run(at + 1) data-line=at + 1 data-noscroll tabindex="-1" aria-label=format!("Line {}", at + 1) /> }.into_any()
        });
        let pieces: Vec<View> = log.with(|log| log.line(at)).into_iter().map(piece).collect();
        block(if marked() == Some(at) { "line marked" } else { "line" }, parts![number, pieces, "\n"])
    };
    let note = super::dynamic(move || {
        found
            .get()
            .map(|found| text!["log-note"; drover_model::names::count(found.len(), "matching line")])
            .view()
    });
    parts![note, scroller.show(class, "log", label, true, line)].view()
}
