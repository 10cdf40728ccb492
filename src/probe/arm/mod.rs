//! Modules and triggers: which hooks are in the site table, and where.

mod arming;
mod guest_loaded;
mod hooks;
#[cfg(test)]
mod tests;

pub(crate) use self::arming::Arming;
pub(crate) use self::guest_loaded::Instance;
