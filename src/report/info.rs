//! How a recording was made, how it ended, and each probe's account.

use std::cmp::Reverse;
use std::io::Write;

use serde::Serialize;
use serde_json::{Map, json};

use super::columns::{self, Align::*};
use super::json::{self, Shown};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::pt::{BranchTrace, Counts, Stream};
use crate::recording::{Account, Crash, EndReason, Header, Phase, Recording};
use crate::text::{self, printable};
use crate::units;

pub(crate) fn header(recording: &Recording, out: &mut dyn Write) -> Result<()> {
    for (key, value) in facts(recording) {
        writeln!(out, "{:<11} {}", printable(&key), printable(&value))?;
    }
    Ok(writeln!(out)?)
}

/// How the recording was made, as keys and values.
pub(super) fn facts(recording: &Recording) -> Vec<(String, String)> {
    let (header, mut facts) = (&recording.header, Vec::new());
    let mut line = |key: &str, value: &str| facts.push((key.into(), value.into()));
    line("recording", &recording.name);
    line("run id", &recording.run_id());
    line("complete", if recording.is_complete() { "yes" } else { "no, the file is incomplete" });
    line("command", &header.command_line.join(" "));
    if let Some((path, _)) = &header.probe_file {
        line("probe file", path);
    }
    if !is_imported(recording) {
        line("started", &utc(header.started_unix_ns / 1_000_000_000));
        line(
            "machine",
            &format!("{}, {} of memory", text::count(header.cpus.into(), "vCPU"), units::size(header.memory)),
        );
    }
    for (key, value) in &header.properties {
        line(key, value);
    }
    if !is_imported(recording) {
        line("exit cost", &units::duration(header.exit_cost_ns));
    }
    for image in recording.images() {
        let build_id = image.build_id.as_ref().map(|id| format!(", build id {id}")).unwrap_or_default();
        line("image", &format!("{} at {}, {}{build_id}", image.name, image.base, units::size(image.size)));
    }
    if recording.has_tasks() {
        let changes = text::count(recording.timeline().len() as u64, "change");
        line("timeline", &format!("{changes}; `info --timeline` lists them"));
    }
    for stream in recording.branch_trace().iter().flat_map(BranchTrace::streams) {
        let Counts { instructions, events, errors } = stream.counts();
        let counts = [(stream.size(), "byte"), (instructions, "instruction"), (events, "event"), (errors, "error")];
        let counts = counts.map(|(count, noun)| text::count(count, noun)).join(", ");
        let evicted =
            Some(stream.evicted()).filter(|bytes| *bytes > 0).map(|bytes| format!("; {bytes} older bytes evicted"));
        line(
            "branches",
            &format!("vCPU {}, from {}: {counts}{}", stream.vcpu(), stream.source(), evicted.unwrap_or_default()),
        );
    }
    facts
}

fn is_imported(recording: &Recording) -> bool {
    recording.properties().iter().any(|(key, _)| key == Header::IMPORTED)
}

/// The date and time, from seconds since 1970.
fn utc(seconds: u64) -> String {
    let (mut year, mut month, mut day) = (1970, 1, seconds / 86_400);
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        let Some(later) = day.checked_sub(length) else { break };
        (year, month, day) = (year + month / 12, month % 12 + 1, later);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02} {hour:02}:{minute:02}:{second:02} UTC", day + 1)
}

/// The end, the notes, and the accounts of at most `max_probes` probes, with the rest summed up.
pub(crate) fn summary(
    recording: &Recording,
    max_probes: usize,
    width: Option<usize>,
    out: &mut dyn Write,
) -> Result<()> {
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
        let (probes, hits) = (text::count(rest.len() as u64, "more probe"), text::count(hits, "hit"));
        writeln!(
            out,
            "and {probes} with {hits} ({unhit} armed, 0 hits; {unarmed} never armed); `guestflow info` lists all"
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

pub(super) fn ending(recording: &Recording) -> String {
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

fn write_accounts(accounts: &[&Account], width: Option<usize>, out: &mut dyn Write) -> Result<()> {
    // A column that says the same of every probe stays empty, and so is left out.
    let varies = |text: fn(&Account) -> &str| accounts.iter().any(|account| text(account) != text(accounts[0]));
    let (modules, mechanisms) = (varies(|account| &account.module), varies(|account| &account.mechanism));
    let occurs = |count: fn(&Account) -> u64| accounts.iter().any(|account| count(account) > 0);
    let [filtered, evicted, dropped] = [occurs(|it| it.filtered), occurs(|it| it.evicted), occurs(|it| it.dropped)];
    let cell = |shown: bool, value: &dyn ToString| if shown { value.to_string() } else { String::new() };
    let rows = accounts.iter().map(|account| {
        let state = match (account.armed, account.hits) {
            (0, 0) => "never armed",
            (_, 0) => "armed, 0 hits",
            (_, hits) if hits == account.counted => "counted only",
            _ => "",
        };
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
            state.into(),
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

#[derive(Serialize)]
struct SiteJson<'a> {
    addr: Shown<VirtAddr>,
    symbol: Option<&'a str>,
    phase: Shown<Phase>,
    hits: u64,
    armed: bool,
}

/// `rest` with one more key, whose many values never become a tree in memory.
#[derive(Serialize)]
struct AccountJson<'a> {
    #[serde(flatten)]
    rest: serde_json::Value,
    site_hits: Vec<SiteJson<'a>>,
}

#[derive(Serialize)]
struct InfoJson<'a> {
    #[serde(flatten)]
    rest: serde_json::Value,
    probes: Vec<AccountJson<'a>>,
}

pub(crate) fn json(recording: &Recording, out: &mut dyn Write) -> Result<()> {
    let end = recording.end().map(|end| {
        let mut object = json!({"reason": Shown(end.reason), "code": end.code});
        if let Some(crash) = &end.crash {
            object["crash"] = crash_json(crash);
        }
        object
    });
    let rest = json!({
        "complete": recording.is_complete(),
        "end": end,
        "records": recording.record_count(),
        "warnings": recording.warnings(),
        "notes": recording.notes(),
        "header": header_json(recording),
        "streams": Vec::from_iter(recording.branch_trace().iter().flat_map(BranchTrace::streams).map(stream_json)),
    });
    json::write_line(out, &InfoJson { rest, probes: recording.accounts().iter().map(account_json).collect() })
}

fn header_json(recording: &Recording) -> serde_json::Value {
    let header = &recording.header;
    let images = recording.images().iter().map(
        |image| json!({"name": image.name, "build_id": image.build_id, "base": Shown(image.base), "size": image.size}),
    );
    json!({
        "run_id": recording.run_id(),
        "command_line": header.command_line,
        "probe_file": header.probe_file.as_ref().map(|(path, text)| json!({"path": path, "text": text})),
        "started_unix_ns": Shown(header.started_unix_ns),
        "cpus": header.cpus,
        "memory": header.memory,
        "properties": header.properties.iter().map(|(key, value)| (key.clone(), json!(value))).collect::<Map<_, _>>(),
        "images": images.collect::<Vec<_>>(),
        "exit_cost_ns": header.exit_cost_ns,
    })
}

fn stream_json(stream: Stream<'_>) -> serde_json::Value {
    let Counts { instructions, events, errors } = stream.counts();
    json!({
        "vcpu": stream.vcpu(),
        "source": stream.source(),
        "size": stream.size(),
        "evicted": stream.evicted(),
        "items": instructions + events + errors,
        "instructions": instructions,
        "events": events,
        "errors": errors,
    })
}

fn crash_json(crash: &Crash) -> serde_json::Value {
    let registers = crash.registers.iter().map(|(name, value)| (name.clone(), json!(format!("{value:#x}"))));
    json!({
        "cause": crash.cause,
        "vcpu": crash.vcpu,
        "addr": Shown(crash.addr),
        "symbol": crash.symbol,
        "location": crash.location,
        "registers": registers.collect::<Map<_, _>>(),
        "disassembly": crash.disassembly,
        "stack": crash.stack,
        "advice": crash.advice,
    })
}

fn account_json(account: &Account) -> AccountJson<'_> {
    let rest = json!({
        "name": account.name,
        "module": account.module,
        "when": account.when,
        "mechanism": account.mechanism,
        "sites": account.sites,
        "armed": account.armed,
        "hits": account.hits,
        "recorded": account.recorded,
        "filtered": account.filtered,
        "evicted": account.evicted,
        "dropped": account.dropped,
        "condition_faults": account.condition_faults,
        "counted": account.counted,
    });
    let site_hits = account.site_hits.iter().map(|site| SiteJson {
        addr: Shown(site.addr),
        symbol: site.symbol.as_deref(),
        phase: Shown(site.phase),
        hits: site.hits,
        armed: site.armed,
    });
    AccountJson { rest, site_hits: site_hits.collect() }
}
