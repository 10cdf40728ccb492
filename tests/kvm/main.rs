//! Tests that run guests, and so need KVM. docs/testing.md describes them.

#[macro_use]
mod harness;
// Not all of it is needed here.
#[allow(dead_code)]
#[path = "../branch_traces/readers.rs"]
mod readers;

mod bad_input;
mod boot;
mod branch_traces;
mod calls;
mod captures;
mod changing_code;
mod control;
mod cores;
mod debugger;
mod diff;
mod disk;
mod endings;
mod events;
mod exceptions;
mod firmware;
mod flow;
mod hostile;
mod instructions;
mod interruptions;
mod jump_space;
mod jumps;
mod library;
mod linux;
mod modules;
mod optimised;
mod paging;
mod protected_mode;
mod protocols;
mod remote_protocol;
mod saturation;
mod sites;
mod triple_faults;
mod variables;
mod vcpus;
mod watchpoints;
mod zlib;

use harness::by_each_mechanism;

fn main() {
    let tests = [
        bad_input::tests(),
        boot::tests(),
        branch_traces::tests(),
        by_each_mechanism(calls::tests),
        by_each_mechanism(captures::tests),
        by_each_mechanism(changing_code::tests),
        control::tests(),
        cores::tests(),
        debugger::tests(),
        diff::tests(),
        disk::tests(),
        endings::tests(),
        events::tests(),
        exceptions::tests(),
        firmware::tests(),
        by_each_mechanism(flow::tests),
        hostile::tests(),
        by_each_mechanism(instructions::tests),
        interruptions::tests(),
        jump_space::tests(),
        jumps::tests(),
        library::tests(),
        linux::tests(),
        linux::debugger::tests(),
        linux::events::tests(),
        by_each_mechanism(modules::tests),
        by_each_mechanism(optimised::tests),
        paging::tests(),
        protected_mode::tests(),
        protocols::tests(),
        remote_protocol::tests(),
        by_each_mechanism(saturation::tests),
        sites::tests(),
        triple_faults::tests(),
        by_each_mechanism(variables::tests),
        by_each_mechanism(vcpus::tests),
        watchpoints::tests(),
        by_each_mechanism(zlib::tests),
    ];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests.into_iter().flatten().collect()).exit();
}
