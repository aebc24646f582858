//! Users, tokens, roles, grants and approval rules.

use clap::{Args, Subcommand};
use drover_model::access::{
    ApprovalRuleSpec, ChangePassword, CreateGrant, CreateToken, CreateUser, GetMe, Grant, ListApprovalRules,
    ListGrants, ListGroups, ListRoles, ListTokens, ListUsers, NewGrant, NewToken, NewUser, PasswordChange,
    Permission, RemoveApprovalRule, RemoveGrant, RemoveRole, RemoveUser, RevokeToken, RoleSpec, Scope,
    SetApprovalRule, SetRole, UpdateUser, UserChange,
};

use super::{seconds, set};
use crate::client::Client;
use crate::login::read_secret;
use crate::{Outcome, print};

#[derive(Subcommand)]
pub enum Command {
    /// Manage users and service accounts
    #[command(subcommand)]
    User(UserCommand),
    /// List groups and their members
    Groups,
    /// Make, list and revoke API tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Give a role to a user, or to group:NAME
    Grant {
        #[arg(value_name = "USER|group:NAME")]
        to: String,
        /// viewer, operator, auditor, admin or a custom role
        role: String,
        #[command(flatten)]
        limits: Limits,
    },
    /// List grants, or those that one user has
    Grants { user: Option<String> },
    /// Take a grant away
    Ungrant { id: String },
    /// Manage custom roles
    #[command(subcommand)]
    Role(RoleCommand),
    /// Manage the rules that make work wait for a second person
    #[command(subcommand)]
    ApprovalRule(RuleCommand),
    /// Show who you are and what you may do
    Whoami,
    /// Change your own password
    Passwd,
}

#[derive(Args)]
pub struct Limits {
    /// A target of names and labels
    #[arg(long, value_name = "TARGET")]
    hosts: Option<String>,
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modules: Option<Vec<String>>,
    /// Only these saved queues, and no shell
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    queues: Option<Vec<String>>,
    /// The secrets that it may use; '*' is any
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    secrets: Option<Vec<String>>,
    /// The users to run as, the agent's own included; '*' is any
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    run_as: Option<Vec<String>>,
}

#[derive(Args)]
pub struct UserDetails {
    name: String,
    /// Ask for a password, or read it from standard input
    #[arg(long)]
    password: bool,
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    groups: Option<Vec<String>>,
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Add a user, who can do nothing until they have a grant
    Add {
        #[command(flatten)]
        details: UserDetails,
        /// A service account: tokens only, and no approvals
        #[arg(long)]
        service: bool,
    },
    /// List users
    List,
    /// Set a user's password or groups, or disable them
    Edit {
        #[command(flatten)]
        details: UserDetails,
        #[arg(long, conflicts_with = "enable")]
        disable: bool,
        #[arg(long)]
        enable: bool,
    },
    /// Remove a user, with their tokens and grants
    Rm { name: String },
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token. Any of the limits narrows it
    Create {
        /// [default: you]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        /// [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        ttl: Option<u32>,
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        permissions: Option<Vec<Permission>>,
        #[command(flatten)]
        limits: Limits,
    },
    /// List tokens and sessions
    List {
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// Revoke a token or end a session
    Revoke { id: String },
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// List roles
    List,
    /// Make or replace a role
    Set {
        name: String,
        /// Of view, run, approve, audit, publish, manage_hosts, manage_access, manage_settings, manage_modules, manage_secrets and manage_queues
        #[arg(required = true, value_delimiter = ',')]
        permissions: Vec<Permission>,
    },
    /// Remove a role that no grant gives
    Rm { name: String },
}

#[derive(Subcommand)]
pub enum RuleCommand {
    /// List approval rules
    List,
    /// Make or replace a rule. Work that meets all of its conditions waits
    Set {
        name: String,
        /// [default: all]
        #[arg(long, value_name = "TARGET")]
        hosts: Option<String>,
        /// [default: all but ping]
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        modules: Option<Vec<String>>,
        /// Only work on at least this many of those hosts
        #[arg(long, value_name = "N")]
        min_hosts: Option<u32>,
        /// The approver must be in one of these
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        approver_groups: Option<Vec<String>>,
    },
    /// Remove a rule
    Rm { name: String },
}

fn grants_table(grants: &[Grant]) -> String {
    let row = |grant: &Grant| {
        let to = grant.user.clone().unwrap_or_else(|| format!("group:{}", print::joined(&grant.group)));
        let [modules, queues, secrets, run_as] =
            [&grant.modules, &grant.queues, &grant.secrets, &grant.run_as]
                .map(|names| print::joined(names.iter().flatten()));
        [
            grant.id.clone(),
            to,
            grant.role.clone(),
            print::joined(&grant.hosts),
            modules,
            queues,
            secrets,
            run_as,
        ]
    };
    print::table(
        ["id", "to", "role", "hosts", "modules", "queues", "secrets", "run as"],
        grants.iter().map(row),
    )
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        match self {
            Self::User(command) => command.run(client),
            Self::Token(command) => command.run(client),
            Self::Role(command) => command.run(client),
            Self::ApprovalRule(command) => command.run(client),
            Self::Groups => {
                let groups = client.all(|cursor, limit| ListGroups { cursor, limit })?;
                client.show_table(&groups, ["name", "members"], |group| {
                    [group.name.clone(), print::joined(&group.members)]
                })
            }
            Self::Grant { to, role, limits: Limits { hosts, modules, queues, secrets, run_as } } => {
                let group = to.strip_prefix("group:").map(String::from);
                let input = NewGrant {
                    user: group.is_none().then_some(to),
                    group,
                    role,
                    hosts,
                    modules: set(modules),
                    queues: set(queues),
                    secrets: set(secrets),
                    run_as: set(run_as),
                };
                let grant = client.call(&CreateGrant { input })?;
                if grant.role == "operator" && grant.run_as.is_none() {
                    print::note("Without --run-as, this grant can run only `ping`.");
                }
                client.show(&grant, |grant| grants_table(std::slice::from_ref(grant)))
            }
            Self::Grants { user } => client.show(
                &client.all(|cursor, limit| ListGrants { user: user.clone(), cursor, limit })?,
                |page| grants_table(&page.items),
            ),
            Self::Ungrant { id } => {
                client.call_and_show(RemoveGrant { id }, |grant| format!("Removed the grant {}", grant.id))
            }
            Self::Whoami => client.call_and_show(GetMe {}, |me| {
                let narrowed = if me.token.scope.is_some() { ", with a narrowed token" } else { "" };
                format!("{} at {}{narrowed}\n\n{}", me.user.name, client.url, grants_table(&me.grants))
            }),
            Self::Passwd => {
                let input = PasswordChange {
                    current_password: read_secret("Current password: ")?,
                    new_password: read_secret("New password: ")?,
                };
                client.call_and_show(ChangePassword { input }, |_| "Changed your password".into())
            }
        }
    }
}

impl UserCommand {
    fn run(self, client: &Client) -> Outcome {
        let ask = |is_wanted: bool| is_wanted.then(|| read_secret("Password: ")).transpose();
        match self {
            Self::Add { details: UserDetails { name, password, groups }, service } => {
                let input =
                    NewUser { name, password: ask(password)?, service: Some(service), groups: set(groups) };
                client.call_and_show(CreateUser { input }, |user| format!("Added {}", user.name))
            }
            Self::List => client.show_table(
                &client.all(|cursor, limit| ListUsers { cursor, limit })?,
                ["name", "kind", "groups", ""],
                |user| {
                    [
                        user.name.clone(),
                        user.kind.to_string(),
                        print::joined(&user.groups),
                        print::joined(user.disabled.then_some("disabled")),
                    ]
                },
            ),
            Self::Edit { details: UserDetails { name, password, groups }, disable, enable } => {
                let input = UserChange {
                    password: ask(password)?,
                    disabled: (disable || enable).then_some(disable),
                    groups: set(groups),
                };
                client.call_and_show(UpdateUser { name, input }, |user| format!("Changed {}", user.name))
            }
            Self::Rm { name } => {
                client.call_and_show(RemoveUser { name }, |user| format!("Removed {}", user.name))
            }
        }
    }
}

impl TokenCommand {
    fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Create {
                user,
                name,
                ttl,
                permissions,
                limits: Limits { hosts, modules, queues, secrets, run_as },
            } => {
                let scope = Scope {
                    permissions: permissions.map(FromIterator::from_iter),
                    hosts,
                    modules: set(modules),
                    queues: set(queues),
                    secrets: set(secrets),
                    run_as: set(run_as),
                };
                let input = NewToken {
                    user,
                    name,
                    ttl_s: ttl,
                    scope: Some(scope).filter(|scope| *scope != Scope::default()),
                };
                client.call_and_show(CreateToken { input: Some(input) }, |made| print::joined(&made.token))
            }
            Self::List { user } => {
                let tokens = client.all(|cursor, limit| ListTokens { user: user.clone(), cursor, limit })?;
                client.show_table(
                    &tokens,
                    ["id", "user", "kind", "name", "expires", "made by", ""],
                    |token| {
                        let (expires, narrowed) = (
                            token.expires_at.map_or("never".into(), print::time),
                            print::joined(token.scope.as_ref().map(|_| "narrowed")),
                        );
                        [
                            token.id.clone(),
                            token.user.clone(),
                            token.kind.to_string(),
                            print::joined(&token.name),
                            expires,
                            token.created_by.clone(),
                            narrowed,
                        ]
                    },
                )
            }
            Self::Revoke { id } => {
                client.call_and_show(RevokeToken { id }, |token| format!("Revoked {}", token.id))
            }
        }
    }
}

impl RoleCommand {
    fn run(self, client: &Client) -> Outcome {
        match self {
            Self::List => client.show_table(
                &client.all(|cursor, limit| ListRoles { cursor, limit })?,
                ["name", "permissions", ""],
                |role| {
                    [
                        role.name.clone(),
                        print::joined(&role.permissions),
                        print::joined(role.built_in.then_some("built in")),
                    ]
                },
            ),
            Self::Set { name, permissions } => {
                let input = RoleSpec { permissions: permissions.into_iter().collect() };
                client.call_and_show(SetRole { name, input }, |role| {
                    format!("{}: {}", role.name, print::joined(&role.permissions))
                })
            }
            Self::Rm { name } => {
                client.call_and_show(RemoveRole { name }, |role| format!("Removed {}", role.name))
            }
        }
    }
}

impl RuleCommand {
    fn run(self, client: &Client) -> Outcome {
        match self {
            Self::List => {
                let rules = client.all(|cursor, limit| ListApprovalRules { cursor, limit })?;
                client.show_table(
                    &rules,
                    ["name", "hosts", "modules", "min hosts", "approver groups"],
                    |rule| {
                        let [modules, groups] = [&rule.modules, &rule.approver_groups]
                            .map(|names| print::joined(names.iter().flatten()));
                        [
                            rule.name.clone(),
                            print::joined(&rule.hosts),
                            modules,
                            rule.min_hosts.to_string(),
                            groups,
                        ]
                    },
                )
            }
            Self::Set { name, hosts, modules, min_hosts, approver_groups } => {
                let input = ApprovalRuleSpec {
                    hosts,
                    modules: set(modules),
                    min_hosts,
                    approver_groups: set(approver_groups),
                };
                client.call_and_show(SetApprovalRule { name, input }, |rule| {
                    format!("Set the rule {}", rule.name)
                })
            }
            Self::Rm { name } => client
                .call_and_show(RemoveApprovalRule { name }, |rule| format!("Removed the rule {}", rule.name)),
        }
    }
}
