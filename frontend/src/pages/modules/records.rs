//! What a module's Processor has stored, as a table and as a chart of any number in it.

use drover_model::Page;
use drover_model::modules::{ListRecords, Record};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

use crate::pages::prelude::*;

const MAX_COLUMNS: usize = 8;

fn keys(page: &Page<Record>, is_wanted: fn(&Value) -> bool) -> Vec<String> {
    let fields = page.items.iter().filter_map(|record| record.data.as_object()).flatten();
    fields
        .filter(|(_, value)| is_wanted(value))
        .map(|(key, _)| key.clone())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

pub fn page(name: StoredValue<String>) -> View {
    let [host, since, field, cursor] = ["host", "since", "field", "cursor"].map(param);
    let records = load(live::JOBS, move || ListRecords {
        name: name.get_value(),
        host: host.get(),
        since: word(since),
        until: None,
        cursor: cursor.get(),
        limit: Some(200),
    });
    let chart = dynamic(move || records.get().and_then(|page| chart(&page, field.get())).view());
    let rows = records.show(move |page| {
        let keys = keys(page, |_| true);
        let keys = &keys[..keys.len().min(MAX_COLUMNS)];
        let row = |record: &Record| {
            let cells = keys.iter().map(|key| {
                record
                    .data
                    .get(key)
                    .map(|value| {
                        code(shorten(&value.as_str().map_or_else(|| value.to_string(), Into::into), 120))
                    })
                    .view()
            });
            let job = address::to(&format!("/jobs/{}", record.job_id), &[("host", &record.host)]);
            parts![link(&job, ago(record.at)), host_link(&record.host)].into_iter().chain(cells).collect()
        };
        let run = link_button("button", &address::to("/run", &[("module", &name.get_value())]), "Run it");
        let none = || {
            no_matches(&["host", "since"], || {
                empty("No records yet", "A module's Processor stores these from each result.", run)
            })
        };
        list(
            page,
            &["When", "Host"].into_iter().chain(keys.iter().map(String::as_str)).collect::<Vec<_>>(),
            row,
            none,
        )
    });
    stack![
        filter_bar(vec![Field::line("host", "Host"), Field::date("since", "Since (UTC)")]),
        chart,
        panel(rows)
    ]
}

fn chart(page: &Page<Record>, chosen: Option<String>) -> Option<View> {
    let numbers = keys(page, Value::is_number);
    let field = numbers.iter().find(|key| Some(*key) == chosen.as_ref()).or(numbers.first())?;
    let mut series = BTreeMap::<String, Vec<_>>::new();
    for (record, value) in
        page.items.iter().rev().filter_map(|record| Some((record, record.data.get(field)?.as_f64()?)))
    {
        series.entry(record.host.clone()).or_default().push((record.at, value));
    }
    let choices = numbers
        .iter()
        .filter(|_| numbers.len() > 1)
        .take(MAX_COLUMNS)
        .map(|key| anchor("tag", &address::with(&[("field", key)]), key == field, key.view()));
    Some(card(
        field,
        choices.collect(),
        padded(parts![charts::lines(&format!("{field} over time"), series.into_iter().collect())]),
    ))
}
