//! Limits on a query, checked before the library validates it: nested fragments take it exponential time.

use async_graphql::parser::types::{ExecutableDocument, Selection, SelectionSet};
use async_graphql::{Request, Value, Variables};
use drover_model::{Error, Result};

/// Room for GraphiQL's introspection query.
const MAX_DEPTH: usize = 20;
const MAX_BRACKET_DEPTH: usize = 48;
/// Fields and spreads, with every fragment written out where it is used.
const MAX_SELECTIONS: usize = 2000;
/// Fields in the answer, if every page is full.
const MAX_COST: u64 = 200_000;
const DEFAULT_PAGE: u64 = 100;

pub fn check(request: &mut Request) -> Result<()> {
    if bracket_depth(&request.query) > MAX_BRACKET_DEPTH {
        return Err(Error::too_large(format!("the query nests brackets more than {MAX_BRACKET_DEPTH} deep")));
    }
    let variables = request.variables.clone();
    // The library reports a query that does not parse.
    let Ok(document) = request.parsed_query() else { return Ok(()) };
    let mut walk = Walk { document, variables: &variables, selections: 0 };
    // Validation visits fragments that nothing uses, too.
    let fragments = document.fragments.values().map(|fragment| &fragment.node.selection_set.node);
    for selections in
        document.operations.iter().map(|(_, operation)| &operation.node.selection_set.node).chain(fragments)
    {
        if walk.cost(selections, 0, DEFAULT_PAGE)? > MAX_COST {
            return Err(Error::too_large(format!(
                "the query is too complex: it could return over {MAX_COST} fields; lower `first`"
            )));
        }
    }
    Ok(())
}

/// The parser recurses for each bracket, and must not be led off the end of its stack.
fn bracket_depth(query: &str) -> usize {
    let (mut depth, mut deepest, mut rest) = (0usize, 0, query.as_bytes());
    let after = |mut text: &'_ [u8],
                 is_end: &dyn Fn(&[u8]) -> Option<usize>,
                 is_escape: &dyn Fn(&[u8]) -> Option<usize>| loop {
        match (is_escape(text), is_end(text)) {
            _ if text.is_empty() => return 0,
            (None, Some(length)) => return text.len() - length,
            (skip, _) => text = text.get(skip.unwrap_or(1)..).unwrap_or_default(),
        }
    };
    let starts = |mark: &'static [u8]| move |text: &[u8]| text.starts_with(mark).then_some(mark.len());
    while let Some((first, tail)) = rest.split_first() {
        let left = match first {
            b'"' if tail.starts_with(b"\"\"") => after(&tail[2..], &starts(b"\"\"\""), &starts(b"\\\"\"\"")),
            b'"' => after(tail, &starts(b"\""), &|text| text.starts_with(b"\\").then_some(2)),
            b'#' => after(tail, &|text| matches!(text.first(), Some(b'\n' | b'\r')).then_some(1), &|_| None),
            _ => tail.len(),
        };
        match first {
            b'{' | b'[' | b'(' => depth += 1,
            b'}' | b']' | b')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        // An unclosed block string is read by the parser as other tokens, which may then be brackets.
        let unread = if left == 0 && *first == b'"' {
            tail.iter().filter(|byte| b"{[(".contains(byte)).count()
        } else {
            0
        };
        (deepest, rest) = (deepest.max(depth + unread), &rest[rest.len() - left..]);
    }
    deepest
}

struct Walk<'a> {
    document: &'a ExecutableDocument,
    variables: &'a Variables,
    selections: usize,
}

impl Walk<'_> {
    /// `page` is the `first` of the field that these are selected on.
    fn cost(&mut self, selections: &SelectionSet, depth: usize, page: u64) -> Result<u64> {
        if depth > MAX_DEPTH {
            return Err(Error::too_large(format!("the query is more than {MAX_DEPTH} deep")));
        }
        let mut total = 0u64;
        for selection in &selections.items {
            self.selections += 1;
            if self.selections > MAX_SELECTIONS {
                return Err(Error::too_large(format!(
                    "the query has over {MAX_SELECTIONS} selections once its fragments are written out"
                )));
            }
            let cost = match &selection.node {
                Selection::Field(field) => {
                    let first =
                        field.node.get_argument("first").map(|first| self.page_size(first.node.clone()));
                    let times =
                        if matches!(field.node.name.node.as_str(), "nodes" | "edges") { page } else { 1 };
                    let inner = &field.node.selection_set.node;
                    let each = if inner.items.is_empty() {
                        0
                    } else {
                        self.cost(inner, depth + 1, first.unwrap_or(DEFAULT_PAGE))?
                    };
                    // A connection is a query of its own, however little is taken from it.
                    let lookup =
                        if matches!(field.node.name.node.as_str(), "jobs" | "executions") { 100 } else { 1 };
                    each.saturating_mul(times).saturating_add(lookup)
                }
                Selection::InlineFragment(fragment) => {
                    self.cost(&fragment.node.selection_set.node, depth + 1, page)?
                }
                Selection::FragmentSpread(spread) => {
                    match self.document.fragments.get(&spread.node.fragment_name.node) {
                        Some(fragment) => self.cost(&fragment.node.selection_set.node, depth + 1, page)?,
                        None => 0,
                    }
                }
            };
            total = total.saturating_add(cost);
        }
        Ok(total)
    }

    /// A variable that is left to its default counts as the largest page.
    fn page_size(&self, first: async_graphql_value::Value) -> u64 {
        match first.into_const_with(|name| self.variables.get(&name).cloned().ok_or(())) {
            Ok(Value::Number(number)) => number.as_u64().unwrap_or_default().min(1000),
            Ok(_) => DEFAULT_PAGE,
            Err(()) => 1000,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costly_queries_are_refused_and_ordinary_ones_are_not() {
        let bomb: String =
            (0..15).map(|n| format!("fragment f{n} on Query {{ ...f{0} ...f{0} }}", n + 1)).collect();
        let cases = [
            (format!("{{ me }} {bomb}"), "selections"),
            ("{ ...a } fragment a on Query { ...a }".into(), "deep"),
            ("{a".repeat(100_000), "brackets"),
            (format!("{{a(b:[\"\"\"x\" {}", "[".repeat(100_000)), "brackets"),
            (
                "{ jobs(first: 1000) { nodes { executions(first: 1000) { nodes { host } } } } }".into(),
                "too complex",
            ),
        ];
        for (query, cause) in cases {
            assert!(check(&mut Request::new(query)).unwrap_err().message.contains(cause), "{cause}");
        }
        let braces = "{".repeat(100);
        let ordinary = format!(
            "# {braces}\n{{ a(b: \"\\\"{braces}\", c: \"\"\"\\\"\"\"{braces}\"\"\") jobs {{ nodes {{ executions {{ nodes {{ host }} }} }} }} }}"
        );
        assert_eq!(check(&mut Request::new(ordinary)), Ok(()));
    }
}
