//! Idempotency keys. Each is its owner's alone.

use drover_model::{Error, Result};
use drover_store::jobs::Once;
use tokio::sync::OwnedMutexGuard;

use crate::app::App;
use crate::caller::Caller;
use crate::keys::sha256;

const MAX_KEY_BYTES: usize = 256;

pub fn new(caller: &Caller, key: Option<String>, request: &impl serde::Serialize) -> Result<Option<Once>> {
    let Some(key) = key else { return Ok(None) };
    if key.is_empty() || key.len() > MAX_KEY_BYTES || key.contains(char::is_control) {
        return Err(Error::invalid(format!(
            "an idempotency key has from 1 to {MAX_KEY_BYTES} printable characters"
        )));
    }
    let key = format!("{} {key}", caller.identity()?.1.user_id);
    Ok(Some(Once { key, request_sha256: sha256(serde_json::json!(request).to_string()) }))
}

/// To be held from looking for earlier work until the new is committed.
pub async fn take_turn(app: &App, once: &Option<Once>) -> Option<OwnedMutexGuard<()>> {
    Some(app.guards.hold_key(&once.as_ref()?.key).await)
}

pub fn require_same(once: &Once, earlier: &Option<Once>) -> Result<()> {
    if earlier.as_ref() == Some(once) {
        return Ok(());
    }
    Err(Error::conflict("this idempotency key was used for a different request"))
}
