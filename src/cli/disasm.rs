//! `guestflow disasm`.

use std::collections::BTreeSet;
use std::io::Write;

use super::print;
use super::setup::Code;
use crate::addr::VirtAddr;
use crate::config::Text;
use crate::error::{Result, bail};
use crate::report::render::columns;
use crate::symbols::{Program, Want};
use crate::text::printable;
use crate::x86;

const EXAMPLES: &str = "Examples:
  guestflow disasm kernel.elf heap_alloc
  guestflow disasm kernel.elf heap.c:42
  guestflow disasm dummy.ko dummy_xmit";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    code: Code,
    /// A function's name or a glob; or an address or file:line, which is marked in its function
    function: String,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let program = self.code.load()?;
        let sites = BTreeSet::from_iter(program.sites(&Text::new(self.function), Want::default())?);
        let entries = sites.iter().map(|site| program.containing(*site).map_or(*site, |symbol| symbol.addr));
        let entries = BTreeSet::from_iter(entries);
        print::to_stdout(|out| {
            for (index, entry) in entries.into_iter().enumerate() {
                out.write_all(if index > 0 { b"\n" } else { b"" })?;
                list(&program, entry, &sites, out)?;
            }
            Ok(())
        })
    }
}

/// Each instruction by address and offset, under its line of source.
fn list(program: &Program, entry: VirtAddr, marked: &BTreeSet<VirtAddr>, out: &mut dyn Write) -> Result<()> {
    let Some(instructions) = program.instructions(entry) else {
        bail!("the code at {entry} is not in the image; give its ELF file with --symbols");
    };
    let (width, mut previous) = (print::width().unwrap_or(usize::MAX), None);
    let heading = program.containing(entry).map_or_else(|| entry.to_string(), |symbol| program.declaration(symbol));
    writeln!(out, "{}", printable(&heading))?;
    for instruction in instructions {
        let addr = VirtAddr(instruction.ip());
        if let Some(source) = program.short_source(addr).filter(|source| previous.as_ref() != Some(source)) {
            let line = format!("  {source}  {}", program.source_at(addr).unwrap_or_default().replace('\t', " ").trim());
            writeln!(out, "{}", columns::shorten(&printable(line.trim_end()), width))?;
            previous = Some(source);
        }
        let is_own = |addr| program.containing(addr).is_none_or(|symbol| symbol.addr == entry) && addr >= entry;
        let name = |addr| if is_own(addr) { Some(format!("+{:#x}", addr - entry)) } else { program.label(addr) };
        let operand = instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
        let target = VirtAddr(operand.unwrap_or(instruction.near_branch_target()));
        let own = program.containing(target).and_then(|_| name(target));
        let remark = own.or_else(|| program.kernel().label(target)).filter(|_| target.0 != 0);
        let remark = remark.map(|name| format!("  <{name}>")).unwrap_or_default();
        let mark = if addr != entry && marked.contains(&addr) { "=>" } else { "" };
        let offset = name(addr).unwrap_or_default();
        let line = format!("{mark:>4} {addr}  {offset:<6}  {}{remark}", x86::disassemble(&instruction));
        writeln!(out, "{}", printable(&line))?;
    }
    Ok(())
}
