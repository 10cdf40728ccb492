//! Runs guests through the command line, as a user would, and reads back what was recorded.

mod debuggee;
mod guest;
mod host;
mod images;
mod process;
mod run;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

pub use debuggee::{Debuggee, Remote, gdb, installed};
pub use guest::Guest;
pub use host::{host, rig, scaled};
pub use images::{built, instructions, symbol};
use libtest_mimic::Completion;
pub use libtest_mimic::Trial;
pub use process::{Output, Process, guestflow, wait_until};
pub use run::{Run, number};

/// Lists functions as tests. `name[a, b]` makes one test for each argument.
macro_rules! tests {
    ($($test:ident $([$($argument:expr),+])?),* $(,)?) => {{
        let mut all = Vec::new();
        $(tests!(@add all, $test $($(, $argument)+)?);)*
        all
    }};
    (@add $all:ident, $test:ident) => {
        $all.extend([$crate::harness::test(tests!(@name $test), $test)])
    };
    (@add $all:ident, $test:ident $(, $argument:expr)+) => {
        $all.extend([$($argument),+].map(|argument| {
            $crate::harness::test(format!("{}::{argument}", tests!(@name $test)), move || $test(argument))
        }))
    };
    (@name $test:ident) => {
        concat!(module_path!(), "::", stringify!($test)).trim_start_matches("kvm::")
    };
}

/// Where a scenario runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Ring {
    Ring0 = 0,
    Ring3 = 3,
}

impl std::fmt::Display for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ring{}", *self as u8)
    }
}

thread_local! {
    /// For probes that name no mechanism: in the tests that are being listed, and then in the one that runs.
    static MECHANISM: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Each of the tests twice, with its name ending in `::by_trap` and in `::by_auto`.
pub fn by_each_mechanism(tests: fn() -> Vec<Trial>) -> Vec<Trial> {
    let all = ["trap", "auto"].map(|mechanism| {
        MECHANISM.set(Some(mechanism));
        tests()
    });
    MECHANISM.set(None);
    all.into_iter().flatten().collect()
}

struct Skipped(String);

/// Ends the test as ignored, with `reason` shown, unless the host `can` run it.
pub fn skip_unless(can: bool, reason: &str) {
    if !can {
        panic::resume_unwind(Box::new(Skipped(reason.into())));
    }
}

/// A test that fails by panicking, and is skipped on a host without KVM unless it boots nothing.
pub fn test(name: impl Into<String>, body: impl FnOnce() + Send + 'static) -> Trial {
    let mechanism = MECHANISM.get();
    let name = name.into() + &mechanism.map(|mechanism| format!("::by_{mechanism}")).unwrap_or_default();
    let needs_kvm = !name.starts_with("bad_input::") && rig().is_none();
    Trial::ignorable_test(name, move || {
        MECHANISM.set(mechanism);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            if needs_kvm {
                skip_unless(
                    std::env::var_os("GUESTFLOW_NO_KVM").is_none_or(|set| set != "1"),
                    "GUESTFLOW_NO_KVM is set",
                );
                skip_unless(host().kvm, "/dev/kvm is not usable; scripts/test runs this in a rig");
            }
            body();
        }));
        match outcome.map_err(|payload| payload.downcast::<Skipped>()) {
            Ok(()) => Ok(Completion::Completed),
            Err(Ok(skipped)) => Ok(Completion::ignored_with(skipped.0)),
            Err(Err(failure)) => panic::resume_unwind(failure),
        }
    })
}

/// Asserts that `text` has each of `parts` in it.
#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is missing from:\n{text}");
    }
}

/// `bytes` as they stand in a JSON record.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
