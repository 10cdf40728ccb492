//! Finding the programs that the guest loads by itself, by the time that they run.
//!
//! Memory that has been written is searched for a few bytes from each program's start, and a page that has them is
//! closed. So whoever copies them on is seen doing so, and so is the first instruction that runs there. The whole
//! program is then compared with its file, which also shows where it lies.

mod candidates;
mod finder;
mod needle;
#[cfg(test)]
mod tests;
mod verify;

pub(crate) use self::finder::Finder;
