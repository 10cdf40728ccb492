//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even after a panic elsewhere, so that the recording can still be closed.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
