//! `guestflow doctor`.

use std::io::Write;

use serde_json::json;

use super::print::{self, FAILURE};
use crate::config::Ring;
use crate::error::Result;
use crate::probe::flow::{self, Source};
use crate::units;
use crate::vm::host::{self, Behaviour};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let found = host::behaviour(Ring::Kernel).and_then(|kernel| Ok([kernel, host::behaviour(Ring::User)?]));
        print::to_stdout(|out| if self.json { print_json(&found, out) } else { print_text(&found, out) })?;
        Ok(if found.is_ok() { 0 } else { FAILURE })
    }
}

fn print_json(found: &Result<[Behaviour; 2]>, out: &mut dyn Write) -> Result<()> {
    let findings = match found {
        Ok([kernel, user]) => json!({
            "kvm": true,
            "route_ring0": kernel.route.to_string(),
            "route_ring3": user.route.to_string(),
            "hardware_breakpoints": kernel.has_hardware_breakpoints,
            "hardware_breakpoints_ring3": user.has_hardware_breakpoints,
            "emulates_ring0": kernel.emulates_guest(),
            "flow_sources": flow::sources().map(|source| source_json(&*source)),
        }),
        Err(error) => json!({ "kvm": false, "problem": error.to_string() }),
    };
    Ok(writeln!(out, "{findings}")?)
}

fn source_json(source: &dyn Source) -> serde_json::Value {
    let settings = source.schema().iter().map(|setting| {
        let (least, most) = setting.range;
        json!({"name": setting.name, "about": setting.about, "default": setting.default, "min": least, "max": most})
    });
    let problem = source.check().err().map(|error| error.to_string());
    json!({"name": source.name(), "works": problem.is_none(), "problem": problem, "settings": Vec::from_iter(settings)})
}

fn print_text(found: &Result<[Behaviour; 2]>, out: &mut dyn Write) -> Result<()> {
    for (key, value) in host::describe() {
        writeln!(out, "{key:<8}{value}")?;
    }
    let rings = match found {
        Ok(rings) => rings,
        Err(error) => {
            writeln!(out, "\nThis host cannot run guests: {error}.")?;
            return Ok(writeln!(out, "It can still read, filter and export recordings.")?);
        }
    };
    for (ring, behaviour) in [0, 3].into_iter().zip(rings) {
        let cost = units::duration(behaviour.exit_cost.as_nanos() as u64);
        let breakpoints = if behaviour.has_hardware_breakpoints { "work" } else { "do not fire" };
        writeln!(out, "ring {ring}  traps by {}, {cost} an exit; hardware breakpoints {breakpoints}", behaviour.route)?;
    }
    for source in flow::sources() {
        let state = source.check().map_or_else(|why| format!("cannot be used: {why}"), |()| "can be used".into());
        writeln!(out, "flow    the {} source {state}", source.name())?;
    }
    writeln!(out, "\nThis host can run and trace guests.")?;
    writeln!(out, "The hardware source of branch traces is untested on hardware; `source = \"software\"` avoids it.")?;
    if rings[0].emulates_guest() {
        writeln!(
            out,
            "It emulates ring 0, slowly, and without vector arithmetic or 32-bit paging. Build guests\n\
             with -mgeneral-regs-only, put heavy work in --ring 3, or run inside\n\
             scripts/rigs/on-kvm-amd, which has stock KVM."
        )?;
    }
    if rings.iter().any(|behaviour| !behaviour.has_hardware_breakpoints) {
        writeln!(out, "Where hardware breakpoints do not fire, leave `mechanism` at its default.")?;
    }
    Ok(())
}
