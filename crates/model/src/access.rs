//! Users, tokens, roles, grants and approval rules.

use std::collections::BTreeSet;

use crate::{Page, Timestamp};

words! {
    /// `view`, `run`, `approve` and `audit` can be limited to hosts, and `publish` to modules. The others hold only in a grant with no limits.
    pub enum Permission {
        View = "view",
        Run = "run",
        Approve = "approve",
        Audit = "audit",
        Publish = "publish",
        ManageModules = "manage_modules",
        ManageSecrets = "manage_secrets",
        ManageHosts = "manage_hosts",
        ManageQueues = "manage_queues",
        ManageAccess = "manage_access",
        ManageSettings = "manage_settings",
    }
}

words! {
    pub enum UserKind {
        Person = "person",
        Service = "service",
        Sso = "sso",
    }
}

words! {
    pub enum TokenKind {
        Api = "api",
        Session = "session",
        Link = "link",
    }
}

inputs! {
    /// Give a name and a password, or the code of a one-time link.
    pub struct Credentials {
        pub name: Option<String>,
        pub password: Option<String>,
        pub code: Option<String>,
        /// For browsers: put the session in an HttpOnly cookie instead of the reply.
        pub cookie: Option<bool>,
    }

    pub struct NewUser {
        pub name: String,
        /// Without one, the user has only tokens.
        pub password: Option<String>,
        /// A service account has no password and cannot approve.
        pub service: Option<bool>,
        pub groups: Option<BTreeSet<String>>,
    }

    pub struct UserChange {
        pub password: Option<String>,
        pub disabled: Option<bool>,
        /// Replaces the user's groups.
        pub groups: Option<BTreeSet<String>>,
    }

    pub struct PasswordChange {
        pub current_password: String,
        pub new_password: String,
    }

    /// Narrows a token: it can do only what both this and its user's grants allow.
    pub struct Scope {
        pub permissions: Option<BTreeSet<Permission>>,
        pub hosts: Option<String>,
        pub modules: Option<BTreeSet<String>>,
        pub queues: Option<BTreeSet<String>>,
        pub secrets: Option<BTreeSet<String>>,
        pub run_as: Option<BTreeSet<String>>,
    }

    pub struct NewToken {
        /// The default is you.
        pub user: Option<String>,
        /// What it is for.
        pub name: Option<String>,
        /// The default is 90 days.
        pub ttl_s: Option<u32>,
        pub scope: Option<Scope>,
    }

    pub struct RoleSpec {
        pub permissions: BTreeSet<Permission>,
    }

    /// Gives a role to either a user or a group.
    pub struct NewGrant {
        pub user: Option<String>,
        pub group: Option<String>,
        pub role: String,
        /// A target of names and labels. Required if the role can run, unless it is `admin`.
        pub hosts: Option<String>,
        /// The default is all.
        pub modules: Option<BTreeSet<String>>,
        /// Limits it to the latest versions of these saved queues, so that it gives no shell.
        pub queues: Option<BTreeSet<String>>,
        /// The secrets that it may use; `*` is any. The default is none, except for `admin`.
        pub secrets: Option<BTreeSet<String>>,
        /// The users that it may run as, the agent's own included; `*` is any. Without it, only `ping` may run.
        pub run_as: Option<BTreeSet<String>>,
    }

    /// Work that meets all of these conditions waits for a second person.
    pub struct ApprovalRuleSpec {
        /// A target of names and labels. The default is all.
        pub hosts: Option<String>,
        /// The default is all but `ping`.
        pub modules: Option<BTreeSet<String>>,
        /// How many of the work's hosts must match `hosts`. The default is 1.
        pub min_hosts: Option<u32>,
        /// The approver must be in one of these groups, besides having the `approve` permission.
        pub approver_groups: Option<BTreeSet<String>>,
    }
}

outputs! {
    pub struct Session {
        /// A JWT to send as the bearer token. Null when it went into a cookie.
        pub token: Option<String>,
        pub user: String,
        pub expires_at: Timestamp,
    }

    pub struct SignInMethods {
        /// Where a browser goes for single sign-on, if that is set up.
        pub sso_url: Option<String>,
    }

    pub struct User {
        pub id: String,
        pub name: String,
        pub kind: UserKind,
        pub disabled: bool,
        pub has_password: bool,
        pub groups: BTreeSet<String>,
        pub created_at: Timestamp,
    }

    /// Who you are, and what you may do.
    pub struct Me {
        pub user: User,
        pub token: Token,
        /// Yours and your groups'.
        pub grants: Vec<Grant>,
        /// Those that you have for at least something, and those that you have with no limit.
        pub permissions: BTreeSet<Permission>,
        pub unlimited_permissions: BTreeSet<Permission>,
    }

    pub struct Group {
        pub name: String,
        pub members: Vec<String>,
    }

    pub struct Token {
        pub id: String,
        /// Given once, when the token is made.
        pub token: Option<String>,
        pub kind: TokenKind,
        pub user: String,
        pub name: Option<String>,
        pub scope: Option<Scope>,
        pub created_by: String,
        pub created_at: Timestamp,
        pub expires_at: Option<Timestamp>,
    }

    pub struct Role {
        pub name: String,
        pub built_in: bool,
        pub permissions: BTreeSet<Permission>,
    }

    pub struct Grant {
        pub id: String,
        pub user: Option<String>,
        pub group: Option<String>,
        pub role: String,
        pub hosts: Option<String>,
        pub modules: Option<BTreeSet<String>>,
        pub queues: Option<BTreeSet<String>>,
        pub secrets: Option<BTreeSet<String>>,
        pub run_as: Option<BTreeSet<String>>,
        pub created_by: String,
        pub created_at: Timestamp,
    }

    pub struct ApprovalRule {
        pub name: String,
        pub hosts: Option<String>,
        pub modules: Option<BTreeSet<String>>,
        pub min_hosts: u32,
        pub approver_groups: Option<BTreeSet<String>>,
    }
}

operations! {
    /// Says how people can sign in. Needs no token.
    GetSignInMethods "signInMethods" Get "/sign-in" "session.methods" {} -> SignInMethods;

    /// Starts a session of 12 hours. Needs no token.
    SignIn "signIn" Post "/sign-in" "session.sign_in" { pub input: Credentials } -> Session;

    /// Ends the session that makes this call.
    SignOut "signOut" Post "/sign-out" "session.sign_out" {} -> Token;

    /// Shows who you are and what you may do.
    GetMe "me" Get "/me" "me.read" {} -> Me;

    /// Changes your own password, and ends your other sessions.
    ChangePassword "changePassword" Post "/me/password" "user.change_password" { pub input: PasswordChange } -> User;

    /// Adds a user or a service account. It can do nothing until it has a grant.
    CreateUser "createUser" Post "/users" "user.create" { pub input: NewUser } -> User;

    /// Lists users and service accounts.
    ListUsers "users" Get "/users" "user.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<User>;

    /// Changes a user. A new password ends their sessions.
    UpdateUser "updateUser" Patch "/users/{name}" "user.update" { pub name: String, pub input: UserChange } -> User;

    /// Removes a user, with their tokens and grants.
    RemoveUser "removeUser" Delete "/users/{name}" "user.remove" { pub name: String } -> User;

    /// Lists the groups that have a member or a grant.
    ListGroups "groups" Get "/groups" "group.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<Group>;

    /// Makes an API token.
    CreateToken "createToken" Post "/tokens" "token.create" { pub input: Option<NewToken> } -> Token;

    /// Lists tokens and sessions: your own, or everyone's if you manage access.
    ListTokens "tokens" Get "/tokens" "token.list" {
        pub user: Option<String>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Token>;

    /// Revokes a token or ends a session. Work that an API token started goes to no further host.
    RevokeToken "revokeToken" Delete "/tokens/{id}" "token.revoke" { pub id: String } -> Token;

    /// Lists the built-in and custom roles.
    ListRoles "roles" Get "/roles" "role.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<Role>;

    /// Makes or replaces a custom role.
    SetRole "setRole" Put "/roles/{name}" "role.set" { pub name: String, pub input: RoleSpec } -> Role;

    /// Removes a custom role that no grant uses.
    RemoveRole "removeRole" Delete "/roles/{name}" "role.remove" { pub name: String } -> Role;

    /// Gives a role to a user or a group.
    CreateGrant "createGrant" Post "/grants" "grant.create" { pub input: NewGrant } -> Grant;

    /// Lists grants.
    ListGrants "grants" Get "/grants" "grant.list" {
        /// Only those that this user has, directly or through a group.
        pub user: Option<String>,
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<Grant>;

    /// Takes a grant away.
    RemoveGrant "removeGrant" Delete "/grants/{id}" "grant.remove" { pub id: String } -> Grant;

    /// Lists the approval rules.
    ListApprovalRules "approvalRules" Get "/approval-rules" "approval_rule.list" {
        pub cursor: Option<String>,
        pub limit: Option<u32>,
    } -> Page<ApprovalRule>;

    /// Makes or replaces an approval rule.
    SetApprovalRule "setApprovalRule" Put "/approval-rules/{name}" "approval_rule.set" {
        pub name: String,
        pub input: ApprovalRuleSpec,
    } -> ApprovalRule;

    /// Removes an approval rule. Jobs that already wait go on waiting.
    RemoveApprovalRule "removeApprovalRule" Delete "/approval-rules/{name}" "approval_rule.remove" { pub name: String } -> ApprovalRule;
}
