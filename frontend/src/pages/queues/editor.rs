//! A queue's file and its graph side by side, checked as it is typed.

use drover_display::yaml;
use drover_model::queues::{
    CheckQueue, CreateQueue, GetQueue, GetQueueDefinition, QueueDefinition, QueueSpec, QueueText,
    RemoveQueueDefinition, SaveQueue,
};
use leptos::prelude::*;

use super::may_not_write;
use crate::pages::jobs::fields::param_field;
use crate::pages::prelude::*;
use crate::ui::View;

const LINE_PX: u32 = 20;
const EXAMPLE: &str = "\
name: deploy
steps:
  - id: check
    target: \"*\"
    run: df -h /
  - id: ship
    target: \"*\"
    run: echo shipping
    needs: [check]
    batch: \"1,25%\"
  - id: undo
    target: {step: ship}
    run: echo rolling back
    needs: [ship]
    when: failure
";

pub fn page(saved: Option<String>) -> View {
    let version = param("version");
    match (saved, param("from").get_untracked()) {
        // Read once for each address, since another person's save must not replace what is being typed.
        (Some(name), _) => keyed(
            move || joined(version.get()),
            move || {
                let asked = GetQueueDefinition { name: name.clone(), version: word(version) };
                load(live::ONCE, move || asked.clone()).once_loaded(|saved| {
                    editor(
                        saved.spec.as_ref().map(yaml::of_queue).unwrap_or_default(),
                        Some((*saved).clone()),
                    )
                })
            },
        ),
        (None, Some(id)) => load(live::ONCE, move || GetQueue { id: id.clone(), ..GetQueue::default() })
            .once_loaded(|queue| editor(queue.spec.as_ref().map(yaml::of_queue).unwrap_or_default(), None)),
        (None, None) => editor(EXAMPLE.into(), None),
    }
}

fn editor(first_text: String, saved: Option<QueueDefinition>) -> View {
    let (text, stored) =
        (RwSignal::new(first_text.clone()), saved.as_ref().and_then(|saved| saved.spec.clone()));
    let is_changed = Memo::new(move |_| text.with(|text| *text != first_text));
    let check = load_if(live::ONCE, move || {
        may_not_write().is_none().then(|| CheckQueue { input: QueueText { text: text.get() } })
    });
    let problem = Memo::new(move |_| {
        check.outcome()?.map_or_else(
            |error| Some((None, error.message)),
            |check| Some((check.line, check.problem.clone()?)),
        )
    });
    // The last that was sound, so that the graph stays while a line is half typed.
    let spec = Memo::new(move |before: Option<&Option<QueueSpec>>| {
        check.get().and_then(|check| check.spec.clone()).or(before.cloned().flatten()).or(stored.clone())
    });
    let (saved, why_not) =
        (StoredValue::new(saved), move || problem.get().map(|_| "The file has an error.".to_owned()));
    // What is saved or run is the text as it stands at the click, whichever check has come back.
    let checked = move |label: &str, next: fn(QueueSpec, Option<QueueDefinition>, bool) -> Dialog| {
        let ask = move || {
            let (saved, is_changed) = (saved.get_value(), is_changed.get_untracked());
            let open = move |check: drover_model::queues::QueueCheck| {
                check.spec.into_iter().for_each(|spec| next(spec, saved.clone(), is_changed).open())
            };
            call_then(CheckQueue { input: QueueText { text: text.get_untracked() } }, open).send(|outcome| {
                outcome.unwrap_or_else(|error| dialog::toast(&screens::sentence(&error.message)))
            });
        };
        button(label, ask)
    };
    let actions = dynamic(move || {
        let remove = saved.get_value().map(|saved| {
            asking("Remove", move || removal(saved.name.clone())).unless(lacks_all(Permission::ManageQueues))
        });
        let save = checked("Save", |spec, saved, _| saving(spec, saved))
            .unless(lacks_all(Permission::ManageQueues))
            .unless(why_not());
        parts![
            remove,
            save,
            checked("Run", running).class("primary").unless(lacks(Permission::Run)).unless(why_not())
        ]
        .view()
    });
    let title = saved.get_value().map_or("New queue".into(), |saved| saved.name);
    let about = saved.get_value().map(|saved| {
        let earlier = (saved.version > 1).then(|| parts![" · ", link(&address::to(&address::path(), &[("version", &(saved.version - 1).to_string())]), "the version before")]);
        text!["quiet"; format!("Version {}, saved by {} ", saved.version, saved.saved_by), ago(saved.saved_at), earlier]
    });
    let picture = move || {
        spec.get().filter(|spec| spec.steps.is_some()).map_or_else(
            || text!["quiet padded"; "The graph shows once the file has steps."],
            |spec| graph::graph(&spec, None),
        )
    };
    let shape = move || spec.with(|spec| serde_json::json!(spec.as_ref().map(QueueSpec::steps)).to_string());
    stack![
        heading(Some(("Queues", "/queues")), &title, "", parts![actions]),
        about,
        block(
            "pair",
            parts![
                card("File", parts![quiet("YAML or JSON")], source(text, problem)),
                card("Graph", Vec::new(), keyed(shape, picture))
            ]
        ),
    ]
}

/// The box grows with its text, so the line numbers and the mark of an error need not follow a scroll.
fn source(text: RwSignal<String>, problem: Memo<Option<(Option<u32>, String)>>) -> View {
    let lines = Memo::new(move |_| text.with(|text| text.split('\n').count()));
    let numbers = move || (1..=lines.get()).map(|line| format!("{line}\n")).collect::<String>();
    let marked = move || problem.get().and_then(|(line, _)| line);
    let editor = view! {
        <div class="editor">
            <pre aria-hidden="true">{numbers}</pre>
            <textarea aria-label="Queue file" aria-describedby="verdict" aria-invalid=move || problem.get().map(|_| "true") wrap="off" spellcheck="false" autocapitalize="off"
                rows=move || lines.get().max(18) + 1 bind:value=text />
            <span class="flaw" hidden=move || marked().is_none() style:translate=move || format!("0 {}px", (marked().unwrap_or(1).max(1) - 1) * LINE_PX) />
        </div>
    };
    let verdict = dynamic(move || {
        problem.get().map_or_else(
            || {
                may_not_write().map_or_else(
                    || status::labelled("ok", "No errors".into()),
                    |why| quiet(format!("Not checked. {why}")),
                )
            },
            |(_, message)| span("bad", screens::sentence(&message)),
        )
    });
    parts![editor.into_any(), view! { <p id="verdict" class="log-note verdict" role="status" aria-label="Check of the file">{verdict}</p> }.into_any()].view()
}

fn saving(spec: QueueSpec, saved: Option<QueueDefinition>) -> Dialog {
    let name = Field::line("name", "Name")
        .value(saved.map(|saved| saved.name).or(spec.name.clone()).unwrap_or_default());
    Dialog::new(
        "Save this queue",
        "It becomes the latest version of that name, which crons and grants that name it then run.",
    )
    .fields(vec![name])
    .submit("Save the queue", move |values| {
        drover_model::names::identifier("a saved queue's name", &values.text("name"))?;
        let open = |saved: QueueDefinition| {
            address::go(&address::to(
                &format!("/queues/saved/{}", address::encode(&saved.name)),
                &[("version", &saved.version.to_string())],
            ))
        };
        Ok(call_then(SaveQueue { name: values.text("name"), input: spec.clone() }, open))
    })
}

fn removal(name: String) -> Dialog {
    Dialog::new(&format!("Remove {name}?"), "It can no longer be run by name. Its past runs stay.")
        .submit("Remove the queue", move |_| {
            Ok(call_then(RemoveQueueDefinition { name: name.clone() }, |_| address::go("/queues?tab=saved")))
        })
        .dangerous()
}

fn running(spec: QueueSpec, saved: Option<QueueDefinition>, is_changed: bool) -> Dialog {
    let targets: Vec<String> = spec.targets().into_iter().cloned().collect();
    let all = targets.iter().map(|target| format!("({target})")).collect::<Vec<_>>().join(",");
    let batches: Vec<String> = spec
        .for_each
        .iter()
        .map(|each| format!("subjects: {}", each.batch.as_deref().unwrap_or("1")))
        .chain(spec.steps().iter().filter_map(|step| Some(format!("{}: {}", step.id, step.batch.as_ref()?))))
        .collect();
    let body = move || {
        let (all, batches) = (all.clone(), batches.clone());
        let hosts = load_if(live::ONCE, move || {
            (!all.is_empty()).then(|| drover_model::overview::GetHostIndex {
                target: Some(all.clone()),
                runnable: Some(true),
                brief: None,
            })
        });
        let matched = dynamic(move || {
            hosts
                .get()
                .map(|index| format!("{}: {}", count(index.names.len(), "host"), some_of(&index.names, 12)))
                .view()
        });
        facts(vec![
            ("Targets", some(tags(targets.iter().take(20)))),
            ("Hosts now", some(matched)),
            ("Batches", (!batches.is_empty()).then(|| tags(batches))),
        ])
    };
    let (names, key): (Vec<String>, _) =
        (spec.params.iter().flatten().map(|(name, _)| name.clone()).collect(), api::fresh_key());
    let fields = spec
        .params
        .iter()
        .flatten()
        .map(|(name, param)| param_field(&format!("value {name}"), name, param))
        .collect();
    let dialog = Dialog::new(
        &format!(
            "Run {} of {}?",
            count(spec.steps().len(), "step"),
            spec.name.as_deref().unwrap_or("this queue")
        ),
        "",
    );
    // By its name, so that a grant for just this queue covers it.
    let by_name = saved.filter(|_| !is_changed).map(|saved| QueueSpec {
        definition: Some(saved.name),
        version: Some(saved.version),
        ..QueueSpec::default()
    });
    let spec = by_name.unwrap_or(spec);
    dialog.body(body).fields(fields).submit("Run the queue", move |values| {
        let mut input = spec.clone();
        for (name, value) in names
            .iter()
            .map(|name| (name, values.exact(&format!("value {name}"))))
            .filter(|(_, value)| !value.is_empty())
        {
            input.values.get_or_insert_default().insert(name.clone(), value.into());
        }
        Ok(call_then(CreateQueue { input, wait: None, idempotency_key: key.clone() }, |queue| {
            address::go(&format!("/queues/{}", queue.id))
        }))
    })
}
