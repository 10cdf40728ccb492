//! All that `info` says, as one JSON object.

use std::io::Write;

use serde::Serialize;
use serde_json::{Value, json};

use crate::addr::VirtAddr;
use crate::error::Result;
use crate::pt::{BranchTrace, Counts, Stream};
use crate::recording::{Account, Crash, Phase, Recording};
use crate::report::render::json::{self, Shown};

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
    rest: Value,
    site_hits: Vec<SiteJson<'a>>,
}

#[derive(Serialize)]
struct InfoJson<'a> {
    #[serde(flatten)]
    rest: Value,
    probes: Vec<AccountJson<'a>>,
}

pub(crate) fn write(recording: &Recording, out: &mut dyn Write) -> Result<()> {
    let end = recording.end().map(|end| match &end.crash {
        Some(crash) => json!({"reason": Shown(end.reason), "code": end.code, "crash": crash_json(crash)}),
        None => json!({"reason": Shown(end.reason), "code": end.code}),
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

fn header_json(recording: &Recording) -> Value {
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
        "properties": Value::from_iter(header.properties.iter().cloned()),
        "images": images.collect::<Vec<_>>(),
        "exit_cost_ns": header.exit_cost_ns,
    })
}

fn stream_json(stream: Stream<'_>) -> Value {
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

fn crash_json(crash: &Crash) -> Value {
    let registers = crash.registers.iter().map(|(name, value)| (name, format!("{value:#x}")));
    json!({
        "cause": crash.cause,
        "vcpu": crash.vcpu,
        "addr": crash.known_addr().map(Shown),
        "symbol": crash.symbol,
        "location": crash.location,
        "registers": Value::from_iter(registers),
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
        "reached_max_hits": account.reached_max_hits,
        "was_disabled": account.was_disabled,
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
