//! What a recording says about its run as a whole. The facts here are about how it was made.

pub(crate) mod crash;
pub(crate) mod json;
pub(crate) mod summary;
pub(crate) mod timeline;

use std::io::Write;

use crate::error::Result;
use crate::pt::{BranchTrace, Counts};
use crate::recording::{Header, Recording};
use crate::text::{self, printable};
use crate::units;

pub(crate) fn write_facts(recording: &Recording, out: &mut dyn Write) -> Result<()> {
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
        let cpus = text::count(header.cpus.into(), "vCPU");
        line("machine", &format!("{cpus}, {} of memory", units::size(header.memory)));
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
    if recording.timeline_has_tasks() {
        let changes = text::count(recording.timeline().len() as u64, "change");
        line("timeline", &format!("{changes}; `info --timeline` lists them"));
    }
    for stream in recording.branch_trace().iter().flat_map(BranchTrace::streams) {
        let Counts { instructions, events, errors } = stream.counts();
        let counts = [(stream.size(), "byte"), (instructions, "instruction"), (events, "event"), (errors, "error")];
        let counts = counts.map(|(count, noun)| text::count(count, noun)).join(", ");
        let evicted = match stream.evicted() {
            0 => String::new(),
            bytes => format!("; {bytes} older bytes evicted"),
        };
        line("branches", &format!("vCPU {}, from {}: {counts}{evicted}", stream.vcpu(), stream.source()));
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
