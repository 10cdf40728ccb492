//! Modules and triggers: which hooks are in the site table, and where.

mod arming;
mod hooks;
#[cfg(test)]
mod tests;

pub(crate) use self::arming::Arming;
