//! Code with its functions and source lines.

use crate::addr::VirtAddr;
use crate::recording::branches::{Function, Line, Section};
use crate::symbols::{Program, SymbolKind};
use crate::x86;

/// `bytes`, which lie at `start` in `program`, with all that it says about them.
pub(crate) fn describe(program: &Program, start: VirtAddr, bytes: Vec<u8>) -> Section {
    let (symbols, size) = (program.symbols(), bytes.len() as u64);
    let within = symbols[symbols.partition_point(|symbol| symbol.addr < start)..].iter();
    let named = within.take_while(|symbol| symbol.addr - start < size).map(|symbol| symbol.addr).chain([start]);
    let owners = named.filter_map(|addr| program.containing(addr)).filter(|symbol| symbol.kind != SymbolKind::Data);
    let mut functions = Vec::from_iter(owners.map(|symbol| {
        // A function that starts before the bytes gets an offset below zero.
        Function { offset: symbol.addr - start, size: symbol.size, name: symbol.name.clone() }
    }));
    functions.sort_by_key(|function| function.offset as i64);
    functions.dedup_by_key(|function| function.offset);

    let mut lines = Vec::<Line>::new();
    for function in &functions {
        let [first, end] = [0, function.size].map(|at| (function.offset.wrapping_add(at) as i64).max(0) as usize);
        let first = first.max(lines.last().map_or(0, |line| line.offset as usize));
        let code = bytes.get(first..end.min(bytes.len())).unwrap_or_default();
        for instruction in x86::sweep(code, start + first as u64, program.bitness()) {
            let position = program.locate(VirtAddr(instruction.ip())).innermost();
            if position.as_ref() != lines.last().and_then(|line| line.position.as_ref()) {
                let source = position.as_ref().and_then(|(file, line)| program.source_line(file, *line));
                lines.push(Line { offset: VirtAddr(instruction.ip()) - start, position, source });
            }
        }
    }
    Section { name: program.image.path.display().to_string(), bytes, functions, lines }
}
