//! A first probe file for a guest, from its symbols.

use std::cmp::Reverse;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use super::plan;
use crate::config::{Config, CpuMode, DEFAULT_MODULE, Guest, Module, Probe, When};
use crate::error::{Result, bail};
use crate::image::Protocol;
use crate::symbols::{Program, Symbol, SymbolKind};
use crate::text::printable;

const PROBED: usize = 12;
/// How many functions to try for those.
const TRIED: usize = 200;
/// A kernel has too many to choose from by its symbols alone.
const OF_LINUX: [&str; 3] = ["do_sys_openat2", "kernel_clone", "do_exit"];
/// Called so often that they would drown the rest.
const NOISY: [&str; 12] = [
    "memcpy", "memset", "memmove", "memcmp", "strlen", "strcmp", "putc", "putchar", "inb", "outb", "core::", "alloc::",
];

/// Writes a probe file that is valid as it stands, and with the `#` before any of its settings removed.
pub(crate) fn write(guest: &Guest, program: &Arc<Program>, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "# A probe file for guestflow. Paths are relative to it.")?;
    writeln!(out, "#   guestflow check -c FILE    lists its sites without booting")?;
    writeln!(out, "#   guestflow run -c FILE      records to trace.gflow")?;
    writeln!(out, "# `guestflow symbols` and `guestflow disasm` show what else there is to probe.\n")?;
    write_guest(guest, program, out)?;
    writeln!(out, "\n[trace]\nmax_hits = 100_000      # the probes switch off after this many records")?;
    writeln!(out, "# max_records = 10_000  # keep only the newest")?;
    let (functions, program) = (choose(guest, program), program.principal());
    for function in &functions {
        let source = program.short_source(function.addr).map(|source| format!(", at {source}")).unwrap_or_default();
        writeln!(out, "\n# {}", printable(&(program.declaration(function) + &source)))?;
        writeln!(out, "[[probe]]\nat = {}\nwhen = \"call\"\ncapture = [\"args\"]", quoted(&function.name))?;
        if program.signature(function.addr).is_none_or(|signature| signature.result.is_some()) {
            writeln!(out, "capture_return = [\"retval\"]")?;
        }
    }
    let Some(example) = functions.first().map(|function| quoted(&function.name)) else {
        writeln!(out, "\n# The image names no functions; --symbols gives them. An address is a site too:")?;
        return Ok(writeln!(out, "[[probe]]\nat = \"{:#x}\"\ncapture = [\"rsp\"]", program.image.entry)?);
    };
    Ok(writeln!(
        out,
        r#"
# One instruction, with a condition, some memory and the stack. A site may also be
# symbol+0x12, an address, file.c:42, a glob, or a list of those.
# [[probe]]
# name = "closer-look"
# at = {example}
# if = "arg0 != 0"
# capture = ["rsp", "head=bytes(arg0, 16)", "text=str(arg0)"]
# stack = 16

# How often each block runs, for `guestflow graph` and for coverage.
# [[probe]]
# name = "blocks"
# at = {example}
# when = "blocks"
# count_only = true"#
    )?)
}

fn write_guest(guest: &Guest, program: &Program, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "[guest]")?;
    let name = |path: &PathBuf| match path.to_str() {
        Some(path) => Ok(quoted(path)),
        None => bail!("a probe file cannot name {}; give it a name in UTF-8", path.display()),
    };
    writeln!(out, "image = {}", name(&guest.image)?)?;
    match &guest.symbol_files().map(name).collect::<Result<Vec<_>>>()?[..] {
        [] => {}
        [only] => writeln!(out, "symbols = {only}")?,
        all => writeln!(out, "symbols = [{}]", all.join(", "))?,
    }
    if guest.symbols_offset != 0 {
        writeln!(out, "symbols_offset = \"{:#x}\"", guest.symbols_offset)?;
    }
    if let Some((name, _)) = CpuMode::NAMES.iter().find(|(_, mode)| guest.flat == Some(*mode)) {
        writeln!(out, "flat = \"{name}\"")?;
    }
    if let Some(addr) = guest.load_address {
        writeln!(out, "load_address = \"{addr}\"")?;
    }
    let particular = match program.image.protocol {
        Protocol::Elf64 => {
            "# ring = 3              # far faster where `guestflow doctor` says that ring 0 is emulated\n"
        }
        Protocol::Linux => "# initrd = \"initrd\"\n# cmdline = \"quiet\"\n",
        _ => "",
    };
    Ok(write!(out, "# cpus = 2\n# memory = \"256M\"\n# timeout = \"10s\"\n{particular}")?)
}

/// Functions whose calls can be traced, by address. Where there are many, those with types and then the largest win.
fn choose<'p>(guest: &Guest, image: &'p Arc<Program>) -> Vec<&'p Symbol> {
    let program = image.principal();
    let has_functions = program.symbols().iter().any(|symbol| symbol.kind == SymbolKind::Function);
    let mut functions = Vec::from_iter(program.symbols().iter().filter(|symbol| {
        let name = symbol.name.as_str();
        let is_noisy = NOISY.iter().any(|noisy| name == *noisy || noisy.ends_with(':') && name.starts_with(noisy));
        symbol.kind == if has_functions { SymbolKind::Function } else { SymbolKind::Label }
            && if program.image.protocol == Protocol::Linux { OF_LINUX.contains(&name) } else { !is_noisy }
            && !name.starts_with("__")
            && !name.contains(['.', '*', '?'])
    }));
    functions.dedup_by_key(|symbol| symbol.addr);
    functions.sort_by_cached_key(|symbol| (program.short_source(symbol.addr).is_none(), Reverse(symbol.size)));
    let mut names = std::collections::BTreeSet::new();
    functions.retain(|symbol| names.insert(&symbol.name));
    let analysis = Arc::new(plan::JumpAnalysis::new(&Config::new(guest.clone()), image));
    let can_trace = |symbol: &&Symbol| {
        let probe = Probe::at(&symbol.name).when(When::Call).capture(["args"]);
        plan::plan_module(&Module::new(DEFAULT_MODULE).probe(probe), &analysis, guest).is_ok()
    };
    let mut chosen = Vec::from_iter(functions.into_iter().take(TRIED).filter(can_trace).take(PROBED));
    chosen.sort_by_key(|symbol| symbol.addr);
    chosen
}

/// A TOML string.
fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if crate::text::steers_terminal(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    });
    format!("\"{}\"", String::from_iter(escaped))
}
