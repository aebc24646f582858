//! Who may do what. Everything is denied unless a grant allows it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::Result;
use crate::access::Permission::{self, *};
use crate::access::{ApprovalRule, Grant, Role, Scope};
use crate::jobs::PING;
use crate::target::{Candidate, Target};

pub const ADMIN: &str = "admin";
/// In a list of modules or users to run as.
pub const ANY: &str = "*";

pub fn built_in_roles() -> [Role; 5] {
    let roles = [
        ("viewer", &[View][..]),
        ("operator", &[View, Run, Approve]),
        ("auditor", &[View, Audit]),
        ("publisher", &[Publish]),
        (ADMIN, Permission::ALL),
    ];
    roles.map(|(name, permissions)| Role {
        name: name.into(),
        built_in: true,
        permissions: permissions.iter().copied().collect(),
    })
}

/// What kind of work something is, as grants see it.
#[derive(Clone, Copy)]
pub struct Kind<'a> {
    pub module: &'a str,
    /// The saved queue that it is a step of.
    pub queue: Option<&'a str>,
}

/// A module call on one host.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub host: Candidate<'a>,
    pub kind: Kind<'a>,
    /// `None` is whoever the agent is, which only the right to run as anyone covers.
    pub run_as: Option<&'a str>,
    /// Their names, in lower case.
    pub secrets: &'a BTreeSet<String>,
}

/// What one grant, or one token's scope, allows. `None` is no limit.
#[derive(Debug)]
pub struct Allowance {
    permissions: BTreeSet<Permission>,
    hosts: Option<Target>,
    modules: Option<BTreeSet<String>>,
    queues: Option<BTreeSet<String>>,
    secrets: Option<BTreeSet<String>>,
    run_as: Option<BTreeSet<String>>,
}

fn limit(names: &Option<BTreeSet<String>>) -> Option<BTreeSet<String>> {
    names.clone().filter(|names| !names.contains(ANY))
}

fn in_lower_case(names: BTreeSet<String>) -> BTreeSet<String> {
    names.iter().map(|name| name.to_lowercase()).collect()
}

impl Allowance {
    pub fn of_scope(scope: &Scope) -> Result<Self> {
        let hosts = scope.hosts.as_deref().map(Target::for_access).transpose()?;
        Ok(Self {
            permissions: scope
                .permissions
                .clone()
                .unwrap_or_else(|| Permission::ALL.iter().copied().collect()),
            hosts: hosts.filter(|target| !matches!(target, Target::All)),
            modules: limit(&scope.modules),
            queues: scope.queues.clone().map(in_lower_case),
            secrets: limit(&scope.secrets).map(in_lower_case),
            run_as: limit(&scope.run_as),
        })
    }

    pub fn of_grant(grant: &Grant, role: &Role) -> Result<Self> {
        let Grant { hosts, modules, queues, mut secrets, mut run_as, .. } = grant.clone();
        let mut permissions = role.permissions.clone();
        // Checked here as well as when the grant is made, since a role can gain `run` later.
        if role.name != ADMIN && permissions.contains(&Run) {
            run_as.get_or_insert_default();
            secrets.get_or_insert_default();
            if hosts.is_none() {
                permissions.remove(&Run);
            }
        }
        Self::of_scope(&Scope { permissions: Some(permissions), hosts, modules, queues, secrets, run_as })
    }

    fn covers(&self, host: Candidate) -> bool {
        self.hosts.as_ref().is_none_or(|target| target.matches(host))
    }

    fn covers_kind(&self, Kind { module, queue }: Kind) -> bool {
        self.modules.as_ref().is_none_or(|modules| modules.contains(module))
            && self.queues.as_ref().is_none_or(|queues| queue.is_some_and(|queue| queues.contains(queue)))
    }

    fn limits_kinds(&self) -> bool {
        self.modules.is_some() || self.queues.is_some()
    }

    /// Whoever may run or approve on a host must be able to see it.
    fn gives_sight(&self) -> bool {
        [View, Run, Approve].iter().any(|permission| self.permissions.contains(permission))
    }
}

/// The grants of a user, narrowed by the scope of the token in use.
#[derive(Clone, Debug, Default)]
pub struct Rights {
    pub grants: Vec<Arc<Allowance>>,
    pub scope: Option<Arc<Allowance>>,
}

impl Rights {
    /// One grant must allow the whole of it: the hosts of one never combine with the users of another.
    fn allow(&self, test: impl Fn(&Allowance) -> bool) -> bool {
        self.grants.iter().any(|grant| test(grant)) && self.scope.as_deref().is_none_or(test)
    }

    pub fn has_somewhere(&self, permission: Permission) -> bool {
        self.allow(|allowance| allowance.permissions.contains(&permission))
    }

    /// For what concerns the whole fleet. A limited grant never gives that, or its holder could lift the limit.
    pub fn has_everywhere(&self, permission: Permission) -> bool {
        self.allow(|allowance| {
            let is_unlimited = allowance.hosts.is_none() && !allowance.limits_kinds();
            let only_reads = matches!(permission, View | Audit);
            allowance.permissions.contains(&permission)
                && is_unlimited
                && (only_reads || (allowance.run_as.is_none() && allowance.secrets.is_none()))
        })
    }

    pub fn sees_something(&self) -> bool {
        self.allow(Allowance::gives_sight)
    }

    pub fn sees_every_host(&self) -> bool {
        self.allow(|allowance| allowance.gives_sight() && allowance.hosts.is_none())
    }

    pub fn sees(&self, host: Candidate) -> bool {
        self.allow(|allowance| allowance.gives_sight() && allowance.covers(host))
    }

    /// Whether the parameters and output of such work on the host may be read.
    pub fn reads(&self, host: Candidate, kind: Kind) -> bool {
        self.allow(|allowance| {
            allowance.gives_sight() && allowance.covers(host) && allowance.covers_kind(kind)
        })
    }

    pub fn reads_everywhere(&self, kind: Kind) -> bool {
        self.allow(|allowance| {
            allowance.gives_sight() && allowance.hosts.is_none() && allowance.covers_kind(kind)
        })
    }

    /// A Worker runs wherever it is called, so a limit on hosts or queues gives none.
    pub fn may_publish(&self, module: &str) -> bool {
        self.allow(|allowance| {
            allowance.permissions.contains(&Publish) && allowance.hosts.is_none() && allowance.covers_kind(Kind { module, queue: None })
                // Or an admin who is kept from root could get it through someone else's call.
                && (allowance.modules.is_some() || (allowance.run_as.is_none() && allowance.secrets.is_none()))
        })
    }

    /// Whether there is anything that they could do with an uploaded file.
    pub fn may_upload(&self) -> bool {
        self.allow(|allowance| {
            [Publish, ManageModules, ManageQueues, Permission::ManageSettings]
                .iter()
                .any(|permission| allowance.permissions.contains(permission))
                || (allowance.permissions.contains(&Run)
                    && allowance.covers_kind(Kind { module: crate::jobs::PUT, queue: None }))
        })
    }

    pub fn names_secret(&self, name: &str) -> bool {
        self.allow(|allowance| {
            allowance.permissions.contains(&Run)
                && allowance.secrets.as_ref().is_none_or(|secrets| secrets.contains(name))
        })
    }

    /// Whether a grant names this saved queue.
    pub fn names_queue(&self, name: &str) -> bool {
        let names = |allowance: &Allowance| allowance.queues.as_ref().map(|queues| queues.contains(name));
        self.grants.iter().any(|grant| grant.gives_sight() && names(grant) == Some(true))
            && self.scope.as_deref().is_none_or(|scope| scope.gives_sight() && names(scope) != Some(false))
    }

    pub fn limits_kinds(&self) -> bool {
        self.grants.iter().chain(&self.scope).any(|allowance| allowance.limits_kinds())
    }

    /// Audit entries hold commands of every module, so a limit on modules or queues gives none.
    pub fn audits(&self, host: Candidate) -> bool {
        self.allow(|allowance| {
            allowance.permissions.contains(&Audit) && allowance.covers(host) && !allowance.limits_kinds()
        })
    }

    /// `permission` is `Run` or `Approve`.
    pub fn may(&self, permission: Permission, work: Work) -> bool {
        self.allow(|allowance| {
            let is_user_allowed = allowance
                .run_as
                .as_ref()
                .is_none_or(|users| work.run_as.is_some_and(|user| users.contains(user)));
            allowance.permissions.contains(&permission)
                && allowance.covers(work.host)
                && allowance.covers_kind(work.kind)
                && allowance.secrets.as_ref().is_none_or(|secrets| secrets.is_superset(work.secrets))
                && (is_user_allowed || work.kind.module == PING)
        })
    }
}

pub struct Rule {
    pub rule: ApprovalRule,
    hosts: Target,
}

impl Rule {
    pub fn new(rule: ApprovalRule) -> Result<Self> {
        Ok(Self { hosts: Target::for_access(rule.hosts.as_deref().unwrap_or("*"))?, rule })
    }

    pub fn covers(&self, module: &str, host: Candidate) -> bool {
        let is_named = |modules: &BTreeSet<String>| modules.contains(module) || modules.contains(ANY);
        self.rule.modules.as_ref().map_or(module != PING, is_named) && self.hosts.matches(host)
    }

    pub fn holds<'a>(&self, module: &str, hosts: impl Iterator<Item = Candidate<'a>>) -> bool {
        hosts.filter(|host| self.covers(module, *host)).nth(self.rule.min_hosts as usize - 1).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    static NOTHING: BTreeMap<String, String> = BTreeMap::new();

    fn host(name: &str) -> Candidate<'_> {
        Candidate { name, labels: &NOTHING, facts: &NOTHING, addresses: &[], online: true }
    }

    fn rights(grants: &[(&str, Option<&str>, Option<&str>)]) -> Rights {
        let grants = grants.iter().map(|(role, hosts, run_as)| {
            let grant = Grant {
                hosts: hosts.map(Into::into),
                run_as: run_as.map(|user| [user.into()].into()),
                ..Grant::default()
            };
            Allowance::of_grant(&grant, built_in_roles().iter().find(|known| known.name == *role).unwrap())
                .unwrap()
                .into()
        });
        Rights { grants: grants.collect(), scope: None }
    }

    fn runs(rights: &Rights, name: &str, module: &str, run_as: Option<&str>) -> bool {
        rights.may(
            Run,
            Work { host: host(name), kind: Kind { module, queue: None }, run_as, secrets: &BTreeSet::new() },
        )
    }

    #[test]
    fn an_operator_runs_only_where_and_as_whom_one_grant_says() {
        let alice = rights(&[
            ("operator", Some("web-*"), Some("deploy")),
            ("operator", Some("db-*"), Some("postgres")),
        ]);
        assert!(runs(&alice, "web-1", "shell", Some("deploy")));
        assert!(!runs(&alice, "db-1", "shell", Some("deploy")));
        assert!(!runs(&alice, "web-1", "shell", None));
        assert!(!alice.sees(host("mail-1")));

        let unnamed_users = rights(&[("operator", Some("*"), None)]);
        assert!(
            runs(&unnamed_users, "web-1", "ping", None)
                && !runs(&unnamed_users, "web-1", "shell", Some("root"))
        );
        assert!(!runs(&rights(&[("operator", None, Some("*"))]), "web-1", "ping", None));
    }

    #[test]
    fn a_limit_on_a_grant_or_a_token_takes_away_fleet_wide_rights() {
        let mut admin = rights(&[("admin", Some("*"), None)]);
        assert!(admin.has_everywhere(ManageAccess) && runs(&admin, "db-1", "shell", None));
        assert!(!rights(&[("admin", Some("web-*"), None)]).has_everywhere(ManageHosts));
        assert!(!rights(&[("admin", None, Some("deploy"))]).has_everywhere(ManageAccess));

        admin.scope = Some(
            Allowance::of_scope(&Scope { hosts: Some("web-*".into()), ..Scope::default() }).unwrap().into(),
        );
        assert!(
            !admin.has_everywhere(ManageAccess)
                && !admin.sees(host("db-1"))
                && runs(&admin, "web-1", "shell", None)
        );
        assert!(!Rights { grants: vec![], ..admin }.sees(host("web-1")));
    }
}
