//! Small charts. Each mark says its value when it is pointed at, and the whole has a text for screen readers.

use drover_model::Timestamp;
use leptos::prelude::*;

use super::{View, block, quiet, span, status, time};

const SERIES_COLOURS: usize = 6;

/// A mark whose place and size are shares of its track.
pub fn mark(class: String, title: String, left: f64, width: f64) -> View {
    view! { <span class=format!("mark {class}") title=title style:left=format!("{}%", (left * 1e4).round() as i64 as f64 / 100.0) style:width=format!("{}%", (width * 1e4).round() / 100.0) /> }.into_any()
}

pub fn figure(class: &'static str, label: String, parts: Vec<View>) -> View {
    view! { <div class=class role="img" aria-label=label>{parts}</div> }.into_any()
}

/// Shares of a whole, by state.
pub fn bar(shares: &[(&str, u32)]) -> View {
    let (total, mut before) = (f64::from(shares.iter().map(|(_, count)| count).sum::<u32>().max(1)), 0.0);
    let marks = shares.iter().map(|(state, count)| {
        before += f64::from(*count);
        mark(
            status::look(state).1.into(),
            format!("{count} {state}"),
            (before - f64::from(*count)) / total,
            f64::from(*count) / total,
        )
    });
    figure(
        "track bar",
        super::form::joined(shares.iter().map(|(state, count)| format!("{count} {state}"))),
        marks.collect(),
    )
}

pub struct Column {
    pub title: String,
    pub href: Option<String>,
    /// From the bottom: a state and an amount.
    pub stack: Vec<(&'static str, u64)>,
}

/// `scale` says what the tallest is, and `ticks` stand below at even steps.
pub fn columns(
    class: &'static str,
    label: &str,
    columns: Vec<Column>,
    scale: fn(u64) -> String,
    ticks: Vec<String>,
) -> View {
    let tallest = columns
        .iter()
        .map(|column| column.stack.iter().map(|(_, amount)| amount).sum())
        .max()
        .unwrap_or(0u64)
        .max(1);
    let has_links = columns.iter().any(|column| column.href.is_some());
    let column = |Column { title, href, stack }| {
        let part = |(state, amount): (&str, u64)| {
            view! { <span class=status::look(state).1 style:height=format!("{}%", amount * 100 / tallest) /> }
                .into_any()
        };
        let parts: Vec<View> = stack.into_iter().filter(|(_, amount)| *amount > 0).map(part).collect();
        view! { <a class="column" aria-label=href.as_ref().map(|_| title.clone()) title=title href=href>{parts}</a> }.into_any()
    };
    let columns: Vec<View> = columns.into_iter().map(column).collect();
    let plot = view! { <div class="columns" role=if has_links { "group" } else { "img" } aria-label=label.to_owned()>{columns}</div> }.into_any();
    block(class, parts![span("scale", scale(tallest)), plot, axis(ticks)])
}

pub fn axis(ticks: Vec<String>) -> View {
    block("axis", ticks.into_iter().map(quiet).collect())
}

/// A line over time for each of the first few names.
pub fn lines(label: &str, series: Vec<(String, Vec<(Timestamp, f64)>)>) -> View {
    let shown = &series[..series.len().min(SERIES_COLOURS)];
    let points = || shown.iter().flat_map(|(_, points)| points);
    let (first, last) = (
        points().map(|(at, _)| *at).min().unwrap_or_default(),
        points().map(|(at, _)| *at).max().unwrap_or_default(),
    );
    let (low, high) =
        points().fold((0.0_f64, 0.0_f64), |(low, high), (_, value)| (low.min(*value), high.max(*value)));
    let place = |(at, value): &(Timestamp, f64)| {
        format!(
            "{} {}",
            (at.0 - first.0) * 1000 / (last.0 - first.0).max(1),
            1000 - ((value - low) / (high - low).max(f64::MIN_POSITIVE) * 1000.0) as i64
        )
    };
    let line = |(at, (_, points)): (usize, &(String, Vec<_>))| {
        let places: Vec<String> = points.iter().map(place).collect();
        view! { <g class=format!("series-{at}")><path d=format!("M{}", places.join("L")) /><path class="dots" d=format!("M{}h0", places.join("h0M")) /></g> }.into_any()
    };
    let plot = view! { <svg viewBox="0 0 1000 1000" preserveAspectRatio="none">{shown.iter().enumerate().map(line).collect::<Vec<_>>()}</svg> }.into_any();
    let legend: Vec<View> =
        shown.iter().enumerate().map(|(at, (name, _))| span(&format!("key series-{at}"), name)).collect();
    let more = (series.len() > shown.len())
        .then(|| quiet(format!("and {} more; filter by host to see them", series.len() - shown.len())));
    let (scale, label) =
        (span("scale", format!("{low} to {high}")), format!("{label}, from {low} to {high}"));
    block(
        "chart",
        parts![
            scale,
            figure("lines", label, parts![plot]),
            block("axis", parts![time::ago(first), time::ago(last)]),
            row![legend, more]
        ],
    )
}
