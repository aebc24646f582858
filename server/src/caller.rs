//! Who is asking, and through what. Every service function takes one of these.

use std::sync::Arc;

use drover_model::access::{Permission, TokenKind};
use drover_model::audit::Interface;
use drover_model::rights::Rights;
use drover_model::{Error, Operation, Result};
use drover_store::documents::TokenRecord;
use drover_store::jobs::Owner;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::audit::Entry;
use crate::directory::{Directory, Member};

pub const ANONYMOUS: &str = "@anonymous";
pub const SYSTEM: &str = "@system";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub interface: Interface,
    pub address: Option<String>,
    pub reason: Option<String>,
}

#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub rights: Rights,
    pub origin: Origin,
    identity: Option<(Arc<Member>, Arc<TokenRecord>)>,
}

impl Caller {
    /// Someone who is no user, and has no rights.
    pub fn outsider(name: &str, origin: Origin) -> Self {
        Self { name: name.into(), rights: Rights::default(), origin, identity: None }
    }

    pub fn system() -> Self {
        Self::outsider(SYSTEM, Origin { interface: Interface::System, ..Origin::default() })
    }

    pub fn of_token(directory: &Directory, token_id: &str, origin: Origin) -> Result<Self> {
        let unknown = || Error::unauthenticated("the token is not known, or has been revoked");
        let (token, scope) = directory.tokens.get(token_id).ok_or_else(unknown)?;
        let member = directory.members.get(&token.user_id).ok_or_else(unknown)?;
        if token.token.expires_at.is_some_and(|at| at <= crate::now()) {
            return Err(Error::unauthenticated("the token has expired"));
        }
        if member.user().disabled {
            return Err(Error::unauthenticated("this user is disabled"));
        }
        let rights = Rights { grants: member.allowances.clone(), scope: scope.clone() };
        Ok(Self {
            name: member.user().name.clone(),
            rights,
            origin,
            identity: Some((member.clone(), token.clone())),
        })
    }

    /// The same caller with today's rights, for a request that has been open for a while.
    pub fn refreshed(&self, directory: &Directory) -> Result<Self> {
        Self::of_token(directory, &self.identity()?.1.token.id, self.origin.clone())
    }

    pub fn identity(&self) -> Result<(&Member, &TokenRecord)> {
        let identity = self.identity.as_ref().map(|(member, token)| (&**member, &**token));
        identity.ok_or_else(|| Error::unauthenticated("sign in, or send `Authorization: Bearer TOKEN`"))
    }

    pub fn is_user(&self, user_id: &str) -> bool {
        self.identity.as_ref().is_some_and(|(_, token)| token.user_id == user_id)
    }

    /// Whether this is the owner, with all of their rights.
    pub fn is_whole(&self, owner: &Owner) -> bool {
        self.is_user(&owner.user_id) && self.rights.scope.is_none()
    }

    /// For what concerns the whole fleet.
    pub fn require(&self, permission: Permission) -> Result<()> {
        if self.rights.has_everywhere(permission) {
            return Ok(());
        }
        Err(Error::forbidden(format!(
            "this needs the `{permission}` permission, from a grant and a token with no limits"
        )))
    }

    pub fn require_somewhere(&self, permission: Permission) -> Result<()> {
        let has_it = if permission == Permission::View {
            self.rights.sees_something()
        } else {
            self.rights.has_somewhere(permission)
        };
        if has_it {
            Ok(())
        } else {
            Err(Error::forbidden(format!("this needs the `{permission}` permission")))
        }
    }

    /// Those who can only look are not shown parameters whose names say that they are secrets.
    pub fn shown<T: Serialize + DeserializeOwned>(&self, value: T) -> T {
        if self.rights.has_somewhere(Permission::Run) || self.rights.has_somewhere(Permission::Approve) {
            return value;
        }
        let mut json = serde_json::json!(value);
        crate::audit::remove_secrets(&mut json);
        serde_json::from_value(json).expect("text has been replaced by text")
    }

    pub fn as_owner(&self) -> Result<Owner> {
        let (_, record) = self.identity()?;
        Ok(Owner {
            name: self.name.clone(),
            user_id: record.user_id.clone(),
            token_id: (record.token.kind == TokenKind::Api).then(|| record.token.id.clone()),
            scope: record.token.scope.clone(),
            holders: record.holders.clone(),
        })
    }

    pub fn entry(&self, action: &str) -> Entry {
        let token = self.identity.as_ref().map(|(_, record)| record.token.id.clone());
        Entry::new(action, &self.name, token, self.origin.clone())
    }

    pub fn did<O: Operation>(&self, _operation: &O) -> Entry {
        self.entry(O::ROUTE.action)
    }
}
