//! Locking.

use std::sync::PoisonError;
// What the protocol for pausing vCPUs is made of. Its test has a module like this one, with loom's in their place.
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, atomic::AtomicBool};
pub(crate) use std::{thread, time::Instant};

/// Locks `mutex` even after a panic elsewhere, so that the recording can still be closed.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
