//! How the guest ended, and each probe's account.

use std::cmp::Reverse;
use std::io::Write;

use super::is_imported;
use crate::error::Result;
use crate::recording::{Account, EndReason, Recording};
use crate::report::render::columns;
use crate::report::render::columns::Align::*;
use crate::text::{self, printable};

/// The end, the notes, and the accounts of at most `max_probes` probes, with the rest summed up.
pub(crate) fn write(recording: &Recording, max_probes: usize, width: Option<usize>, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "{}; {}.", ending(recording), text::count(recording.record_count(), "record"))?;
    if let Ok(trace) = recording.branch_trace() {
        let size = text::count(trace.streams().map(|stream| stream.size()).sum(), "byte");
        let source = printable(trace.streams().next().map_or("", |stream| stream.source()));
        writeln!(out, "The branch trace has {size} from {source}; `guestflow flow` shows it.")?;
    }
    let mut accounts: Vec<_> = recording.accounts().iter().collect();
    if accounts.len() > max_probes {
        accounts.sort_by_key(|account| Reverse(account.hits));
    }
    let (listed, rest) = accounts.split_at(accounts.len().min(max_probes));
    if !listed.is_empty() {
        write_accounts(listed, width, out)?;
    }
    if !rest.is_empty() {
        let hits = rest.iter().map(|account| account.hits).fold(0, u64::saturating_add);
        let unarmed = rest.iter().filter(|account| account.armed == 0).count();
        let unhit = rest.iter().filter(|account| account.armed > 0 && account.hits == 0).count();
        let stopped = match rest.iter().filter(|account| account.reached_max_hits || account.was_disabled).count() {
            0 => String::new(),
            count => format!("; {count} stopped early"),
        };
        let (probes, hits) = (text::count(rest.len() as u64, "more probe"), text::count(hits, "hit"));
        writeln!(
            out,
            "and {probes} with {hits} ({unhit} armed, 0 hits; {unarmed} never armed{stopped}); `guestflow info` lists all"
        )?;
    }
    for account in listed.iter().filter(|account| account.condition_faults > 0) {
        let (name, hits) = (printable(&account.name), text::count(account.condition_faults, "hit"));
        writeln!(out, "note: the condition of `{name}` could not be evaluated at {hits}, counted as filtered")?;
    }
    for note in recording.notes().iter().take(max_probes) {
        writeln!(out, "note: {}", text::printable_lines(note))?;
    }
    if let Some(more @ 1..) = recording.notes().len().checked_sub(max_probes) {
        writeln!(out, "and {}; `guestflow info` lists all", text::count(more as u64, "more note"))?;
    }
    Ok(())
}

pub(in crate::report) fn ending(recording: &Recording) -> String {
    let Some(end) = recording.end() else { return "The recording stops before the guest's end".into() };
    let what = match end.reason {
        _ if is_imported(recording) => return "The trace is imported".into(),
        EndReason::Exit => return format!("The guest exited with code {}", end.code),
        EndReason::PowerOff => "The guest powered off",
        EndReason::Reset => "The guest reset the machine",
        EndReason::Halted => "Every vCPU halted",
        EndReason::Timeout => "The run timed out",
        EndReason::Interrupted => "The run was interrupted",
        EndReason::Stopped => "The run was stopped",
        EndReason::Crash => "The guest crashed",
        EndReason::Error => "guestflow failed",
    };
    format!("{what} (code {})", end.code)
}

/// What a probe's counts do not say by themselves.
pub(in crate::report) fn state(account: &Account) -> String {
    let hits = match (account.armed, account.hits) {
        (0, 0) => Some("never armed"),
        (_, 0) => Some("armed, 0 hits"),
        (_, hits) => (hits == account.counted).then_some("counted only"),
    };
    let stops =
        [account.reached_max_hits.then_some("stopped by max_hits"), account.was_disabled.then_some("was disabled")];
    Vec::from_iter(hits.into_iter().chain(stops.into_iter().flatten())).join("; ")
}

fn write_accounts(accounts: &[&Account], width: Option<usize>, out: &mut dyn Write) -> Result<()> {
    // A column that says the same of every probe stays empty, and so is left out.
    let varies = |text: fn(&Account) -> &str| accounts.iter().any(|account| text(account) != text(accounts[0]));
    let (modules, mechanisms) = (varies(|account| &account.module), varies(|account| &account.mechanism));
    let occurs = |count: fn(&Account) -> u64| accounts.iter().any(|account| count(account) > 0);
    let [filtered, evicted, dropped] = [occurs(|it| it.filtered), occurs(|it| it.evicted), occurs(|it| it.dropped)];
    let cell = |shown: bool, value: &dyn ToString| if shown { value.to_string() } else { String::new() };
    let rows = accounts.iter().map(|account| {
        [
            account.name.clone(),
            cell(modules, &account.module),
            cell(mechanisms, &account.mechanism),
            format!("{}/{}", account.armed, account.sites),
            account.hits.to_string(),
            account.recorded.to_string(),
            cell(filtered, &account.filtered),
            cell(evicted, &account.evicted),
            cell(dropped, &account.dropped),
            state(account),
        ]
    });
    let headings = [
        ("PROBE", Left),
        ("MODULE", Left),
        ("BY", Left),
        ("ARMED", Right),
        ("HITS", Right),
        ("RECORDED", Right),
        ("FILTERED", Right),
        ("EVICTED", Right),
        ("DROPPED", Right),
        ("", Right),
    ];
    columns::write(headings, rows, width, out)
}
