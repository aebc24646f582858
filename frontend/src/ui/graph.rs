//! A queue's graph. It is laid out once, and only the state of each step is painted again.

use drover_display::layout::{Layout, NODE_HEIGHT, NODE_WIDTH, lay_out};
use drover_model::graph::Graph;
use drover_model::queues::{QueueSpec, When};
use leptos::html;
use leptos::prelude::*;

use super::{View, alert, block, button, dynamic, span, status};
use crate::address;

const ZOOMS: std::ops::RangeInclusive<f64> = 0.1..=2.0;
/// Smaller text cannot be read, so a graph that does not fit at this zoom opens at its chosen or failed step.
const LEAST_FIRST_ZOOM: f64 = 0.7;

/// A step's state, and a few words more on it.
pub type Paint = (&'static str, String);

/// With `paints`, one for each step, a step is a link to itself.
pub fn graph(spec: &QueueSpec, paints: Option<Memo<Vec<Paint>>>) -> View {
    let Layout { corners, edges, width, height } = match Graph::new(spec.steps()) {
        Ok(graph) => lay_out(&graph),
        Err(flaw) => return alert(&flaw.error.message),
    };
    let (chosen, path) = (address::param("step"), untrack(address::path));
    let node = |(at, (step, (x, y))): (usize, (&drover_model::queues::StepSpec, (u32, u32)))| {
        let about = match step.when.filter(|when| *when != When::Success) {
            Some(When::Failure) => "on failure",
            Some(_) => "always",
            None => step.run.as_deref().or(step.module()).unwrap_or("confirm"),
        };
        let (id, about, href) = (
            step.id.clone(),
            drover_model::names::shorten(about, 60),
            paints.map(|_| address::to(&path, &[("step", &step.id)])),
        );
        let paint = Memo::new(move |_| paints?.with(|paints| paints.get(at).cloned()));
        let line = dynamic(move || {
            paint.get().map_or_else(
                || span("code quiet", &about),
                |(state, more)| status::labelled(state, format!("{state} {more}")),
            )
        });
        let class =
            move || format!("node {}", paint.get().map_or("idle", |(state, _)| status::look(state).1));
        let (name, title) = (span("strong", &id), id.clone());
        view! {
            <a class=class href=href title=title data-noscroll aria-current=move || (chosen.read().as_ref() == Some(&id)).then_some("true")
                style:left=format!("{x}px") style:top=format!("{y}px")>{name}{line}</a>
        }
        .into_any()
    };
    let has_failed = |paint: &Paint| status::look(paint.0).1 == "bad";
    let notable = (spec.steps().iter().position(|step| Some(&step.id) == chosen.read_untracked().as_ref()))
        .or_else(|| paints?.with_untracked(|paints| paints.iter().position(has_failed)));
    let centre = notable.map(|at| (corners[at].0 + NODE_WIDTH / 2, corners[at].1 + NODE_HEIGHT / 2));
    let nodes: Vec<View> = spec.steps().iter().zip(corners).enumerate().map(node).collect();
    canvas(
        view! { <svg width=width height=height aria-hidden="true"><path d=edges /></svg>{nodes} }.into_any(),
        f64::from(width),
        f64::from(height),
        centre.unwrap_or_default(),
    )
}

/// Pans by dragging, scrolling and the arrow keys; zooms by its buttons, and by pinching or Ctrl and the wheel.
fn canvas(content: View, width: f64, height: f64, first_centre: (u32, u32)) -> View {
    let (frame, zoom) = (NodeRef::<html::Div>::new(), RwSignal::new(1.0));
    let fitting = move || {
        let room = |frame: web_sys::HtmlDivElement| {
            (f64::from(frame.client_width()) / width).min(f64::from(frame.client_height()) / height)
        };
        frame.get_untracked().map_or(1.0, room).clamp(*ZOOMS.start(), 1.0)
    };
    frame.on_load(move |frame| {
        let first = fitting().max(LEAST_FIRST_ZOOM);
        let offset = move |centre: u32, size: i32| f64::from(centre) * first - f64::from(size / 2);
        zoom.set(first);
        request_animation_frame(move || {
            frame.scroll_to_with_x_and_y(
                offset(first_centre.0, frame.client_width()),
                offset(first_centre.1, frame.client_height()),
            )
        });
    });
    // The middle of the view stays where it is.
    let zoom_by = move |factor: f64| {
        let (before, Some(frame)) = (zoom.get_untracked(), frame.get_untracked()) else { return };
        let after = (before * factor).clamp(*ZOOMS.start(), *ZOOMS.end());
        let moved =
            |offset: i32, size: i32| (f64::from(offset + size / 2) * after / before) - f64::from(size / 2);
        let (left, top) = (
            moved(frame.scroll_left(), frame.client_width()),
            moved(frame.scroll_top(), frame.client_height()),
        );
        zoom.set(after);
        request_animation_frame(move || frame.scroll_to_with_x_and_y(left, top));
    };
    let wheel = move |event: leptos::ev::WheelEvent| {
        if event.ctrl_key() {
            event.prevent_default();
            zoom_by(1.0 - (event.delta_y() / 200.0).clamp(-0.2, 0.2));
        }
    };
    let drag = move |event: leptos::ev::MouseEvent| {
        if let Some(frame) = frame.get_untracked().filter(|_| event.buttons() == 1) {
            frame.scroll_by_with_x_and_y(-f64::from(event.movement_x()), -f64::from(event.movement_y()));
        }
    };
    let scaled = move |length: f64| move || format!("{}px", (length * zoom.get()) as u32);
    let frame = view! {
        <div class="graph-frame" role="group" aria-label="Graph of steps" tabindex="0" node_ref=frame on:wheel=wheel on:mousemove=drag style:height=format!("{}px", height as u32 + 40)>
            <div style:width=scaled(width) style:height=scaled(height)>
                <div class="graph-sheet" style:scale=move || format!("{}%", (zoom.get() * 100.0) as u32)>{content}</div>
            </div>
        </div>
    };
    let buttons = parts![
        button("Zoom out", move || zoom_by(0.8)).class("small"),
        button("Zoom in", move || zoom_by(1.25)).class("small"),
        button("Fit", move || zoom.set(fitting())).class("small"),
    ];
    block("graph", parts![frame.into_any(), block("row graph-tools", buttons)])
}
