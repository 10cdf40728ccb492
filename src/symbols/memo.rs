//! Remembering answers that are costly to work out.

use std::hash::Hash;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::sync::lock;

pub(super) struct Memo<K, V>(Mutex<FxHashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone> Memo<K, V> {
    /// The guest chooses some of the keys.
    const LIMIT: usize = 1 << 18;

    pub fn known(&self, key: &K) -> Option<V> {
        lock(&self.0).get(key).cloned()
    }

    pub fn get(&self, key: K, compute: impl FnOnce() -> V) -> V {
        self.known(&key).unwrap_or_else(|| {
            let value = compute();
            let mut known = lock(&self.0);
            if known.len() >= Self::LIMIT {
                known.clear();
            }
            known.insert(key, value.clone());
            value
        })
    }
}
