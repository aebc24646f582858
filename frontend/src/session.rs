//! Who is signed in, and why an action is not theirs to take. The scheduler still checks each call.

use std::cell::OnceCell;
use std::sync::Arc;

use drover_model::access::{GetMe, Me, Permission};

use crate::live::{self, Remote};

thread_local! {
    static ME: OnceCell<Remote<Me>> = const { OnceCell::new() };
}

pub fn start() -> Remote<Me> {
    ME.with(|me| *me.get_or_init(|| live::load(live::CONFIG, || GetMe {})))
}

pub fn me() -> Arc<Me> {
    ME.with(|me| me.get()?.get()).unwrap_or_default()
}

/// `None` if the user has it for at least something.
pub fn lacks(permission: Permission) -> Option<String> {
    (!me().permissions.contains(&permission)).then(|| format!("This needs the {permission} permission."))
}

/// For what concerns the whole fleet.
pub fn lacks_all(permission: Permission) -> Option<String> {
    let is_limited = !me().unlimited_permissions.contains(&permission);
    lacks(permission).or_else(|| {
        is_limited.then(|| format!("This needs the {permission} permission, from a grant with no limits."))
    })
}
