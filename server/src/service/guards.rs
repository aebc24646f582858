//! What the services remember between requests.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use drover_model::jobs::{Counts, JobState};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::passwords::Attempts;
use super::sso::ProviderCache;

const MAX_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct Guards {
    pub attempts: Attempts,
    pub provider: ProviderCache,
    keys_in_use: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    recorded_reads: Memo<Instant>,
    /// For callers who see only some hosts, whose share of the history is slow to count.
    pub counts: Memo<Counts>,
    pub hours: Memo<Vec<(JobState, u32)>>,
}

impl Guards {
    /// Makes requests with one idempotency key take turns.
    pub async fn hold_key(&self, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut in_use = self.keys_in_use.lock();
            in_use.retain(|_, lock| lock.strong_count() > 0);
            let lock = in_use.get(key).and_then(Weak::upgrade).unwrap_or_default();
            in_use.insert(key.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Whether `note_read` was called for this lately. A live view reads the same output again and again.
    pub fn was_read_lately(&self, key: &str) -> bool {
        self.recorded_reads.get(key).is_some_and(|at| at.elapsed() < Duration::from_secs(600))
    }

    pub fn note_read(&self, key: String) {
        self.recorded_reads.put(key, Instant::now());
    }
}

/// Forgets all when it is full.
pub struct Memo<T>(Mutex<HashMap<String, T>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Memo<T> {
    pub fn get(&self, key: &str) -> Option<T> {
        self.0.lock().get(key).cloned()
    }

    pub fn put(&self, key: String, value: T) {
        let mut known = self.0.lock();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        known.insert(key, value);
    }
}
