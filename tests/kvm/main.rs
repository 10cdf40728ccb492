//! Tests that run guests, and so need KVM. docs/testing.md describes them.

#[macro_use]
mod harness;

mod endings;
mod vcpus;

fn main() {
    let tests = [endings::tests(), vcpus::tests()];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests.into_iter().flatten().collect()).exit();
}
