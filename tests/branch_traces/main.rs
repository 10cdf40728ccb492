//! Tests of branch traces that need no KVM, most of them against libipt, perf or LLDB. docs/testing.md describes them.

mod cursor;
mod decoding;
mod exchange;
mod imports;
mod machine;
mod readers;
mod support;

use libtest_mimic::{Arguments, Completion, Trial};

/// What a test needs beside libipt, whose encoder makes its traces.
#[derive(Clone, Copy)]
enum Needs {
    Nothing,
    Program(&'static str),
    /// A folder that this variable names.
    Folder(&'static str),
}

macro_rules! tests {
    ($($module:ident::$test:ident $(if $needs:expr)?),* $(,)?) => {
        vec![$(trial(
            concat!(stringify!($module), "::", stringify!($test)),
            $module::$test,
            [$($needs,)? Needs::Nothing][0],
        )),*]
    };
}

fn trial(name: &str, body: fn(), needs: Needs) -> Trial {
    Trial::ignorable_test(name, move || {
        let lack = match needs {
            _ if readers::LIBIPT.is_none() => "libipt-dev is not installed".into(),
            Needs::Program(program) if !readers::is_installed(program) => format!("{program} is not installed"),
            Needs::Folder(variable) if std::env::var_os(variable).is_none() => format!("{variable} is not set"),
            _ => {
                body();
                return Ok(Completion::Completed);
            }
        };
        Ok(Completion::ignored_with(lack))
    })
}

fn main() {
    let tests = tests![
        decoding::seeded_streams_decode_as_libipt_decodes_them,
        decoding::packets_start_where_libipt_says,
        decoding::cycles_give_the_time_that_libipt_gives,
        decoding::errata_are_allowed_for_by_model,
        decoding::packets_newer_than_libipt_read_as_in_perf if Needs::Program("perf"),
        decoding::the_host_is_skipped_and_probed_branches_are_put_back,
        decoding::decoding_goes_on_after_each_kind_of_loss,
        decoding::damaged_streams_neither_panic_nor_hang,
        decoding::after_damage_the_next_psb_gives_what_libipt_gives,
        cursor::backwards_and_seeks_agree_with_forwards,
        cursor::a_damaged_chunk_is_a_gap,
        cursor::a_program_adds_its_own_sideband,
        exchange::perf_finds_the_same_instructions if Needs::Program("perf"),
        exchange::lldb_finds_the_same_instructions if Needs::Program("lldb-22"),
        exchange::exports_import_again,
        exchange::calls_and_times_survive_an_export,
        exchange::calls_keep_their_threads,
        exchange::a_return_past_many_open_calls_finds_its_own,
        exchange::a_compact_bundle_has_only_the_code_that_ran,
        exchange::calls_stats_and_graph_work_from_the_trace_alone,
        imports::perf_sideband_follows_forks_execs_and_switches,
        imports::tasks_are_shown_chosen_and_exported if Needs::Program("perf"),
        imports::a_full_ring_is_a_gap_and_padding_is_not,
        imports::bundles_per_cpu_and_of_a_kernel,
        imports::a_malformed_bundle_names_its_field,
        imports::bad_input_is_refused_and_left_alone,
        imports::damaged_perf_files_do_not_panic,
        imports::real_perf_files_have_the_packets_that_perf_shows if Needs::Folder(imports::SAMPLES),
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit();
}
