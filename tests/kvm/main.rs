//! Tests that run guests, and so need KVM. docs/testing.md describes them.

#[macro_use]
mod harness;

mod bad_input;
mod boot;
mod calls;
mod captures;
mod changing_code;
mod control;
mod disk;
mod endings;
mod exceptions;
mod flow;
mod hostile;
mod instructions;
mod interruptions;
mod library;
mod linux;
mod modules;
mod paging;
mod saturation;
mod sites;
mod vcpus;
mod zlib;

fn main() {
    let tests = [
        bad_input::tests(),
        boot::tests(),
        calls::tests(),
        captures::tests(),
        changing_code::tests(),
        control::tests(),
        disk::tests(),
        endings::tests(),
        exceptions::tests(),
        flow::tests(),
        hostile::tests(),
        instructions::tests(),
        interruptions::tests(),
        library::tests(),
        linux::tests(),
        modules::tests(),
        paging::tests(),
        saturation::tests(),
        sites::tests(),
        vcpus::tests(),
        zlib::tests(),
    ];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests.into_iter().flatten().collect()).exit();
}
