//! `guestflow symbols`.

use wildmatch::WildMatch;

use super::print;
use super::setup::Code;
use crate::error::{Result, bail};
use crate::report::render::columns;
use crate::report::render::columns::Align::*;
use crate::symbols::SymbolKind;
use crate::text;

const EXAMPLES: &str = "Examples:
  guestflow symbols kernel.elf
  guestflow symbols kernel.elf 'heap_*'
  guestflow symbols dummy.ko --kernel vmlinuz";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    code: Code,
    /// List only the names that match, with * and ?
    glob: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (program, glob) = (self.code.load()?, self.glob.as_deref().unwrap_or("*"));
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
