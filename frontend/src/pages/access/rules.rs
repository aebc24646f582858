//! The rules that hold work for a second person.

use drover_model::Page;
use drover_model::access::{
    ApprovalRule, ApprovalRuleSpec, ListApprovalRules, RemoveApprovalRule, SetApprovalRule,
};

use super::{limit, managing, removal};
use crate::pages::prelude::*;

/// A new rule has no name yet.
fn set(label: &str, rule: ApprovalRule, rules: Remote<Page<ApprovalRule>>) -> Button {
    managing(label, move || {
        let (name, is_new) = (rule.name.clone(), rule.name.is_empty());
        let conditions = [
            Field::target("hosts", "On these hosts")
                .value(joined(&rule.hosts))
                .hint("The default is all hosts."),
            Field::line("modules", "For these modules")
                .value(joined(rule.modules.iter().flatten()))
                .hint("The default is all but ping."),
            Field::line("least", "On at least this many of them").value(rule.min_hosts.max(1)),
            Field::line("groups", "Approved by these groups")
                .value(joined(rule.approver_groups.iter().flatten()))
                .hint("The default is anyone who may approve there."),
        ];
        let fields = is_new.then(|| Field::line("name", "Name")).into_iter().chain(conditions).collect();
        let title = if is_new { "Add an approval rule".into() } else { format!("Edit {name}") };
        Dialog::new(&title, "Work that meets all of these waits for a second person.").fields(fields).submit(
            "Save the rule",
            move |values| {
                let new = || new_name(values, "a rule's name", rules.get(), |rule| &rule.name);
                let name = if is_new { new()? } else { name.clone() };
                let input = ApprovalRuleSpec {
                    hosts: values.optional("hosts"),
                    modules: values.names("modules"),
                    min_hosts: values.number("least")?,
                    approver_groups: values.names("groups"),
                };
                Ok(call(SetApprovalRule { name, input }))
            },
        )
    })
}

pub fn rules() -> View {
    let rules = load(live::CONFIG, || ListApprovalRules { cursor: None, limit: ALL });
    let row = move |rule: &ApprovalRule| {
        let remove = removal(
            format!("Remove the rule {}?", rule.name),
            "New work needs no approval under it. What already waits goes on waiting.",
            &rule.name,
            |name| call(RemoveApprovalRule { name }),
        );
        let hosts = code(rule.hosts.as_deref().unwrap_or("*"));
        parts![
            span("strong", &rule.name),
            hosts,
            limit(&rule.modules, "all but ping"),
            rule.min_hosts,
            limit(&rule.approver_groups, "any"),
            row![set("Edit", rule.clone(), rules), remove]
        ]
    };
    let none = || {
        empty(
            "No approval rules",
            "A rule makes work on chosen hosts wait for a second person.",
            None::<View>,
        )
    };
    let add = dynamic(move || set("Add a rule", ApprovalRule::default(), rules).view());
    card(
        "Approval rules",
        parts![add],
        rules.show(move |page| {
            list(page, &["Rule", "Hosts", "Modules", "From hosts", "Approver groups", ""], row, none)
        }),
    )
}
