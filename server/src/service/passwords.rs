//! Hashing passwords, and limiting how fast they can be guessed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use argon2::{Argon2, PasswordHash, PasswordHasher, PasswordVerifier};
use drover_model::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::keys::random;

const LENGTHS: std::ops::RangeInclusive<usize> = 8..=1024;
const WINDOW: Duration = Duration::from_secs(300);
/// Failures in a window. The first stops a guesser without locking the user out from elsewhere.
const PER_NAME_AND_ADDRESS: u32 = 10;
const PER_ADDRESS: u32 = 50;
const PER_NAME: u32 = 100;
const MAX_COUNTERS: usize = 100_000;

/// Each hash takes 19 MiB and a core for some 20 ms.
static HASHING: Semaphore = Semaphore::const_new(2);

async fn with_argon2<T: Send + 'static>(work: impl FnOnce(Argon2) -> T + Send + 'static) -> Result<T> {
    let _turn = HASHING.acquire().await;
    tokio::task::spawn_blocking(|| work(Argon2::default()))
        .await
        .map_err(|error| Error::internal(error.to_string()))
}

fn hash_with(argon2: Argon2, password: &str) -> argon2::password_hash::Result<String> {
    Ok(argon2.hash_password_with_salt(password.as_bytes(), &random::<16>())?.to_string())
}

pub async fn hash(password: String) -> Result<String> {
    if !LENGTHS.contains(&password.chars().count()) {
        return Err(Error::invalid(format!(
            "a password has from {} to {} characters",
            LENGTHS.start(),
            LENGTHS.end()
        )));
    }
    with_argon2(move |argon2| hash_with(argon2, &password))
        .await?
        .map_err(|error| Error::internal(error.to_string()))
}

/// Takes as long without a hash as with one, so that its time does not show who is a user.
pub async fn matches(password: String, hash: Option<String>) -> Result<bool> {
    with_argon2(move |argon2| match hash.as_deref().map(PasswordHash::new) {
        Some(Ok(hash)) => argon2.verify_password(password.as_bytes(), &hash).is_ok(),
        _ => std::hint::black_box(hash_with(argon2, &password)).is_ok_and(|_| false),
    })
    .await
}

#[derive(Default)]
pub struct Attempts(Mutex<HashMap<String, (Instant, u32)>>);

impl Attempts {
    fn counters(name: &str, address: &str) -> [(String, u32); 3] {
        let name = drover_model::names::shorten(name, 256).to_lowercase();
        [
            (format!("{address} {name}"), PER_NAME_AND_ADDRESS),
            (address.into(), PER_ADDRESS),
            (format!(" {name}"), PER_NAME),
        ]
    }

    /// Counts an attempt as a failure before it is made, so that many at once gain nothing.
    pub fn begin(&self, name: &str, address: &str) -> Result<()> {
        let (mut failures, counters) = (self.0.lock(), Self::counters(name, address));
        if failures.len() >= MAX_COUNTERS {
            failures.retain(|_, (since, _)| since.elapsed() < WINDOW);
        }
        let is_spent = |(key, limit): &(String, u32)| {
            failures.get(key).is_some_and(|(since, count)| since.elapsed() < WINDOW && count >= limit)
        };
        if failures.len() >= MAX_COUNTERS || counters.iter().any(is_spent) {
            return Err(Error::too_many("too many failed sign-ins; try again in five minutes"));
        }
        for (key, _) in counters {
            let fresh = (Instant::now(), 0);
            let counter = failures.entry(key).or_insert(fresh);
            let (since, count) = if counter.0.elapsed() < WINDOW { *counter } else { fresh };
            *counter = (since, count + 1);
        }
        Ok(())
    }

    pub fn succeeded(&self, name: &str, address: &str) {
        let mut failures = self.0.lock();
        for (key, _) in Self::counters(name, address) {
            failures.entry(key).and_modify(|(_, count)| *count = count.saturating_sub(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stored_hash_is_read_as_the_reference_implementation_writes_it() {
        let stored = "$argon2id$v=19$m=65536,t=2,p=1$c29tZXNhbHQ$CTFhFdXPJO1aFaMaO6Mm5c8y7cJHAph8ArZWb2GRPPc";
        assert!(matches("password".into(), Some(stored.into())).await.unwrap());
        assert!(!matches("Password".into(), Some(stored.into())).await.unwrap());
    }
}
