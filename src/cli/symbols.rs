//! `guestflow symbols`.

use std::io::Write;

use wildmatch::WildMatch;

use super::print;
use super::setup::Code;
use crate::error::{Result, bail};
use crate::report::render::columns;
use crate::report::render::columns::Align::*;
use crate::symbols::{Outline, PlacedMember, SymbolKind};
use crate::text;

const EXAMPLES: &str = "Examples:
  guestflow symbols kernel.elf
  guestflow symbols kernel.elf 'heap_*'
  guestflow symbols kernel.elf --type 'struct proc'
  guestflow symbols dummy.ko --kernel vmlinuz";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    code: Code,
    /// List only the names that match, with * and ?
    glob: Option<String>,
    /// Show this type instead, or that of this global variable: its members with their offsets
    #[arg(long = "type", value_name = "NAME", conflicts_with = "glob")]
    type_name: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (program, glob) = (self.code.load()?, self.glob.as_deref().unwrap_or("*"));
        if let Some(name) = &self.type_name {
            let outline = program.outline(name)?;
            return print::to_stdout(|out| write_type(outline, out));
        }
        let pattern = WildMatch::new(glob);
        let mut symbols = Vec::from_iter(program.symbols().iter().filter(|symbol| pattern.matches(&symbol.name)));
        if symbols.is_empty() {
            symbols = program.named(glob);
        }
        if program.symbols().is_empty() {
            bail!("the image has no symbols; give them with --symbols");
        } else if symbols.is_empty() {
            let names = program.symbols().iter().map(|symbol| &symbol.name);
            let hint = match names.clone().any(|name| name.contains(glob)) {
                true => format!("; did you mean '*{glob}*'?"),
                false => text::suggestion(glob, names),
            };
            bail!("no symbol matches `{glob}`{hint}");
        }
        let rows = symbols.into_iter().map(|symbol| {
            let kind = match symbol.kind {
                SymbolKind::Function => "function",
                SymbolKind::Label => "label",
                SymbolKind::Data => "data",
            };
            let source = program.short_source(symbol.addr).unwrap_or_default();
            [symbol.addr.to_string(), symbol.size.to_string(), kind.into(), source, program.declaration(symbol)]
        });
        let headings = [("ADDRESS", Right), ("SIZE", Right), ("KIND", Left), ("SOURCE", Left), ("NAME", Left)];
        print::to_stdout(|out| columns::write(headings, rows, None, out))
    }
}

fn write_type(outline: Outline, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "{}: {}", text::printable(&outline.name), text::count(outline.size, "byte"))?;
    if !outline.enumerators.is_empty() {
        let rows = outline.enumerators.into_iter().map(|(number, name)| [number.to_string(), name]);
        return columns::write([("VALUE", Right), ("NAME", Left)], rows, None, out);
    } else if outline.members.is_empty() {
        return Ok(());
    }
    let rows = outline.members.into_iter().map(|PlacedMember { member, size, type_name }| {
        let (offset, below) = (member.bit_offset / 8, member.bit_offset % 8);
        let (size, bits) = match member.bits.map(u64::from) {
            Some(bits) => ((below + bits).div_ceil(8), format!("{below}..{}", (below + bits).saturating_sub(1))),
            None => (size, String::new()),
        };
        [offset.to_string(), size.to_string(), bits, member.name, type_name]
    });
    columns::write(
        [("OFFSET", Right), ("SIZE", Right), ("BITS", Left), ("NAME", Left), ("TYPE", Left)],
        rows,
        None,
        out,
    )
}
