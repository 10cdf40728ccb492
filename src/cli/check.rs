//! `guestflow check`.

use std::io::Write;

use super::print;
use super::setup::Setup;
use crate::config::Mechanism;
use crate::error::Result;
use crate::probe::plan::{self, Point, ProbePlan, Role};
use crate::report::render::columns;
use crate::symbols::Program;
use crate::text::{self, printable};
use crate::x86;
use crate::x86::graph::Departure;

/// How far a wrapped line is indented.
const INDENT: usize = 6;

const EXAMPLES: &str = "Examples:
  guestflow check -c probes.toml
  guestflow check kernel.elf -p 'heap_*' --when call";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    setup: Setup,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let config = self.setup.into_config()?;
        let program = std::sync::Arc::new(Program::load(&config.guest)?);
        let plans = plan::plan(&config, &plan::JumpAnalysis::on_this_host(&config, &program).into())?;
        let flow = plan::FlowPlan::new(&config, &program)?;
        print::to_stdout(|out| {
            if let Some(flow) = &flow {
                writeln!(out, "branch trace:")?;
                for range in flow.ranges.iter().map(|range| &range.addrs) {
                    let label = program.label(range.start).unwrap_or_default();
                    writeln!(out, "  {}..{}  {}", range.start, range.end.back(1), printable(&label))?;
                }
            }
            for module in &plans {
                for probe in &module.probes {
                    list(&module.spec.name, probe, out)?;
                }
            }
            let probes = plans.iter().map(|module| module.probes.len() as u64).sum();
            Ok(writeln!(out, "{}, no mistakes", text::count(probes, "probe"))?)
        })
    }
}

fn list(module: &str, probe: &ProbePlan, out: &mut dyn Write) -> Result<()> {
    let spec = probe.spec();
    let waits = spec.arm_at.as_ref().map(|at| format!(", armed at {}", at.text)).unwrap_or_default();
    let chosen = if spec.mechanism == Mechanism::Auto { "chosen by auto" } else { "as asked" };
    let heading =
        format!("{}: module {module}, {}, {} {chosen}{waits}", probe.name, spec.occasion(), probe.mechanism());
    let width = print::width();
    columns::wrap(&printable(&heading), width, INDENT, out)?;
    for point in &probe.points {
        if let Role::Watch(watch) = &point.role {
            writeln!(out, "  {}", printable(&watch.describe(&probe.planner.program)))?;
        }
    }
    let rows = Vec::from_iter(probe.points.iter().filter(|it| it.role.has_site()).map(|point| row(probe, point)));
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = [0, 1, 2, 3].map(|column| widest(column).min(40));
    for row in &rows {
        let padded = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:<width$}"));
        let (site, cost) = (printable(&String::from_iter(padded)).into_owned(), &row[4]);
        if width.is_none_or(|width| site.chars().count() + 2 + cost.len() <= width) {
            writeln!(out, "{site}  {cost}")?;
        } else {
            columns::wrap(&site, width, INDENT, out)?;
            columns::wrap(&format!("{:INDENT$}{cost}", ""), width, INDENT, out)?;
        }
    }
    probe.notes.iter().try_for_each(|note| columns::wrap(&format!("  note: {}", printable(note)), width, INDENT, out))
}

/// Address, symbol, role, instruction, and the mechanism with its cost.
fn row(probe: &ProbePlan, point: &Point) -> [String; 5] {
    let program = &probe.planner.program;
    let role = match point.role {
        Role::Entry(_) => "entry",
        Role::Copy => "inlined entry",
        Role::Block => "block",
        Role::Exit(Some(Departure::Return), _) => "return",
        Role::Exit(Some(Departure::TailCall(_)), _) => "tail call",
        Role::Exit(Some(Departure::Unknown), _) => "indirect jump",
        Role::Exit(None, _) => "loop to entry",
        Role::Tracepoint(_) => "tracepoint",
        _ => probe.spec().when.name(),
    };
    let addr = if point.is_on_edge { point.stop } else { point.addr };
    let role = if point.is_on_edge { format!("{role}, if on to {}", point.addr) } else { role.into() };
    let code = program.code(addr);
    let instruction = x86::decode(code, addr.0, program.bitness());
    let (text, cost) = match x86::is_emulated(&instruction, program.bitness()) {
        _ if code.is_empty() => ("(not in the image)".into(), "decoded when it runs"),
        true => (x86::disassemble(&instruction), "emulated, 1 exit"),
        false => (x86::disassemble(&instruction), "stepped, 2 exits"),
    };
    let label = program.label_as(addr, point.function.as_deref()).unwrap_or_default();
    let mechanism = match &point.jump {
        Ok(jump) => format!("jump: no exit, {} bytes move from {}", jump.span.bytes.len(), jump.span.range().start),
        Err(_) if matches!(probe.spec().mechanism, Mechanism::Trap | Mechanism::Hardware) => {
            format!("{}: {cost}", probe.mechanism())
        }
        Err(obstacle) => format!("trap: {cost}; {obstacle}"),
    };
    [addr.to_string(), label, role, text, mechanism]
}
