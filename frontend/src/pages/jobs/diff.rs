//! How an odd group's output differs from that of the largest.

use drover_display::log::Log;
use similar::{Algorithm, ChangeTag, capture_diff_slices, group_diff_ops};

use crate::pages::prelude::*;

const CONTEXT_LINES: usize = 2;
const MAX_LINES_SHOWN: usize = 200;
/// The time of a comparison grows with the square of this.
const MAX_LINES_COMPARED: usize = 1500;

/// `None` if one of them may not be read.
fn lines(streams: &[Option<String>; 2]) -> Option<Vec<String>> {
    let logs = [Log::of(streams[0].as_ref()?), Log::of(streams[1].as_ref()?)];
    let lines: Vec<String> = logs.iter().flat_map(|log| (0..log.lines()).map(|at| log.plain(at))).collect();
    Some(lines[lines.len().saturating_sub(MAX_LINES_COMPARED)..].into())
}

pub fn of_output(usual_hosts: usize, usual: &[Option<String>; 2], odd: &[Option<String>; 2]) -> Option<View> {
    let (usual, odd) = (lines(usual)?, lines(odd)?);
    let changes = capture_diff_slices(Algorithm::Myers, &usual, &odd);
    let has_something_in_common = changes.iter().any(|change| change.tag() == similar::DiffTag::Equal);
    let mut shown = Vec::new();
    for hunk in group_diff_ops(changes, CONTEXT_LINES) {
        shown.extend((!shown.is_empty()).then(|| ("line quiet", "⋯".into())));
        shown.extend(hunk.iter().flat_map(|change| change.iter_changes(&usual, &odd)).map(|change| {
            match change.tag() {
                ChangeTag::Delete => ("line removed", format!("- {}", change.value())),
                ChangeTag::Insert => ("line added", format!("+ {}", change.value())),
                ChangeTag::Equal => ("line", format!("  {}", change.value())),
            }
        }));
    }
    let more = shown
        .len()
        .checked_sub(MAX_LINES_SHOWN + 1)
        .map(|more| block("line quiet", parts![format!("and {} more", count(more + 1, "line"))]));
    let rows: Vec<View> = shown
        .into_iter()
        .take(MAX_LINES_SHOWN)
        .map(|(class, text)| block(class, parts![shorten(&text, 400)]))
        .collect();
    let summary = format!("Difference from the largest group ({})", count(usual_hosts, "host"));
    (!rows.is_empty()).then(|| {
        block(
            "difference",
            parts![fold(&summary, has_something_in_common, parts![block("diff", parts![rows, more])])],
        )
    })
}
