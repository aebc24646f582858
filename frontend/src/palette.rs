//! Ctrl-K: reaches every page, host, cron and module by typing.

use drover_model::crons::ListCrons;
use drover_model::modules::ListModules;
use drover_model::overview::GetHostIndex;
use leptos::prelude::*;

use crate::address;
use crate::live::{self, ONCE};
use crate::pages::{SECTIONS, SHORTCUTS};
use crate::ui::{Part, View, dialog, dynamic, keyed, quiet, span};

const MAX_SHOWN: usize = 10;
const ID_LENGTH: usize = 36;

pub fn palette(is_open: RwSignal<bool>) -> View {
    let listener = window_event_listener(leptos::ev::keydown, move |event| {
        if (event.ctrl_key() || event.meta_key()) && event.key().eq_ignore_ascii_case("k") {
            event.prevent_default();
            is_open.update(|is_open| *is_open = !*is_open);
        }
    });
    on_cleanup(|| listener.remove());
    keyed(
        move || is_open.get().to_string(),
        move || {
            is_open
                .get()
                .then(|| dialog::modal("palette-title", finder(is_open), move || is_open.set(false)))
                .view()
        },
    )
}

fn finder(is_open: RwSignal<bool>) -> View {
    let (typed, chosen) = (RwSignal::new(String::new()), RwSignal::new(0));
    let hosts = live::load(ONCE, GetHostIndex::default);
    let crons = live::load(ONCE, || ListCrons { limit: Some(1000), ..ListCrons::default() });
    let modules = live::load(ONCE, || ListModules { cursor: None, limit: Some(1000) });
    // Each is a label, a kind and an address.
    let found = Memo::new(move |_| {
        let (typed, hosts, crons, modules) = (
            typed.get().trim().to_lowercase(),
            hosts.get().unwrap_or_default(),
            crons.get().unwrap_or_default(),
            modules.get().unwrap_or_default(),
        );
        let pages = SECTIONS
            .iter()
            .flat_map(|(_, pages)| *pages)
            .chain(SHORTCUTS)
            .map(|(label, href)| (*label, "Page", *href, ""));
        let all = pages
            .chain(hosts.names.iter().map(|name| (&**name, "Host", "/hosts/", &**name)))
            .chain(crons.items.iter().map(|cron| (&*cron.name, "Cron", "/crons/", &*cron.id)))
            .chain(modules.items.iter().map(|module| (&*module.name, "Module", "/modules/", &*module.name)))
            .chain(
                [("Job", "/jobs/"), ("Queue", "/queues/")]
                    .into_iter()
                    .filter(|_| typed.len() == ID_LENGTH)
                    .map(|(kind, path)| (&*typed, kind, path, &*typed)),
            );
        let mut fitting: Vec<_> =
            all.filter_map(|item| Some((item.0.to_lowercase().find(&typed)? > 0, item))).collect();
        fitting.sort_by_key(|(is_inside, _)| *is_inside);
        fitting
            .iter()
            .take(MAX_SHOWN)
            .map(|(_, (label, kind, path, id))| {
                (label.to_string(), *kind, format!("{path}{}", address::encode(id)))
            })
            .collect::<Vec<_>>()
    });
    let open = move |at: usize| {
        if let Some((.., href)) = found.get_untracked().get(at) {
            is_open.set(false);
            address::go(href);
        }
    };
    let press = move |event: leptos::ev::KeyboardEvent| {
        let count = found.read_untracked().len().max(1);
        match event.key().as_str() {
            "ArrowDown" => chosen.update(|at| *at = (*at + 1) % count),
            "ArrowUp" => chosen.update(|at| *at = (*at + count - 1) % count),
            "Enter" => open(chosen.get_untracked()),
            _ => return,
        }
        event.prevent_default();
    };
    let option = move |(at, (label, kind, _)): (usize, (String, &str, String))| {
        view! { <li id=format!("place-{at}") role="option" aria-selected=(chosen.get() == at).to_string() on:click=move |_| open(at)>{parts![span("grow", label), quiet(kind)]}</li> }.into_any()
    };
    view! {
        <div class="palette">
            <label id="palette-title" class="unseen" for="palette-input">"Go to"</label>
            <input id="palette-input" role="combobox" placeholder="A page, host, cron, module or id" autocomplete="off" spellcheck="false"
                aria-expanded="true" aria-controls="places" aria-activedescendant=move || format!("place-{}", chosen.get())
                on:input:target=move |event| { typed.set(event.target().value()); chosen.set(0); } on:keydown=press />
            <ul id="places" class="options" role="listbox" aria-label="Places">{dynamic(move || found.get().into_iter().enumerate().map(option).collect::<Vec<_>>().view())}</ul>
            {dynamic(move || found.read().is_empty().then(|| text!["quiet padded"; "Nothing matches."]).view())}
        </div>
    }
    .into_any()
}
