//! Real kernels, checked against bpftool and against the tables that their build made for other ends.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::addr::VirtAddr;
use crate::config::Guest;
use crate::expr::types::Shape;
use crate::symbols::linux::relative;
use crate::symbols::tests::Workshop;
use crate::symbols::{Program, SymbolKind};
use crate::x86::Bitness;
use crate::x86::graph::Departure;

fn find(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let listing = Workshop::new().run(&format!("find -L '{}' -name '{pattern}'", folder.display()));
    assert!(!listing.is_empty(), "no {pattern} in {}", folder.display());
    listing.lines().map(PathBuf::from).collect()
}

fn kernels() -> impl Iterator<Item = Arc<Program>> {
    let folder = std::fs::canonicalize(std::env::var_os("GUESTFLOW_LINUX").expect("GUESTFLOW_LINUX is not set"));
    find(&folder.unwrap(), "vmlinuz").into_iter().map(|path| Arc::new(Program::load(&Guest::new(path)).unwrap()))
}

/// Compares `program` with the entries that bpftool lists, and counts the structs and functions compared.
fn compare(program: &Program, entries: &[Value], base: &[Value]) -> (usize, usize) {
    let by_id: HashMap<_, _> = entries.iter().chain(base).map(|entry| (entry["id"].as_u64(), entry)).collect();
    let name = |entry: &Value| entry["name"].as_str().unwrap().replace("(anon)", "");
    let (btf, mut structs, mut functions) = (program.btf().unwrap(), 0, 0);
    for entry in entries.iter().filter(|entry| !name(entry).is_empty()) {
        if entry["kind"] == "STRUCT" && btf.records(&name(entry)).len() == 1 {
            let ty = program.types().unwrap().describe(btf.records(&name(entry))[0]);
            let Shape::Record(members) = ty.shape else { panic!("{entry}") };
            let found =
                members.into_iter().map(|member| (member.name, Some(member.bit_offset), member.bits.map(u64::from)));
            let expected = entry["members"].as_array().unwrap().iter();
            let expected = expected.map(|it| (name(it), it["bits_offset"].as_u64(), it["bitfield_size"].as_u64()));
            assert!(found.eq(expected) && entry["size"] == ty.size, "{entry}");
            structs += 1;
        } else if let ([symbol], true) = (&program.named(&name(entry))[..], entry["kind"] == "FUNC")
            && program.table.at(symbol.addr).filter(|alias| alias.kind == SymbolKind::Function).count() == 1
            && let (Some(signature), Some(prototype)) =
                (program.signature(symbol.addr), by_id.get(&entry["type_id"].as_u64()))
        {
            let expected = prototype["params"].as_array().unwrap().iter().filter(|it| it["type_id"] != 0).map(name);
            assert!(expected.eq(signature.parameters.into_iter().map(|parameter| parameter.name)), "{entry}");
            functions += 1;
        }
    }
    (structs, functions)
}

#[test]
#[ignore = "needs bpftool, and kernels from images/linux/build in the folder GUESTFLOW_LINUX"]
fn types_agree_with_bpftool() {
    for kernel in kernels() {
        let shop = Workshop::new();
        shop.write("kernel.btf", kernel.files[0].elf.plain_section(".BTF").1);
        let list =
            |command| serde_json::from_str::<HashMap<String, Vec<Value>>>(&shop.run(command)).unwrap().remove("types");
        let base = list("bpftool -j btf dump file kernel.btf").unwrap();
        let (structs, functions) = compare(&kernel, &base, &[]);
        assert!(structs > 5000 && functions > 20_000, "{structs} structs, {functions} functions");
        assert_eq!(kernel.member_offset("module", "name"), Some(24));
        for path in find(kernel.image.path.parent().unwrap(), "dummy.ko*") {
            shop.run(&format!("xz -dcf '{}' > module.ko", path.display()));
            let module = Program::load_module(&path).unwrap().place_anywhere(&kernel).unwrap();
            assert!(compare(&module, &list("bpftool -j -B kernel.btf btf dump file module.ko").unwrap(), &base).1 > 5);
        }
    }
}

/// The kernel's build lists every return, so that it can be patched.
#[test]
#[ignore = "needs kernels from images/linux/build in the folder GUESTFLOW_LINUX"]
fn graphs_find_the_listed_returns() {
    for kernel in kernels() {
        let mut found = BTreeSet::new();
        let starts = kernel.symbols().iter().filter(|symbol| symbol.is_sized && symbol.cold_part_of().is_none());
        for graph in starts.filter_map(|symbol| kernel.graph(symbol.addr, &Default::default())) {
            let returns = graph.blocks.values().filter(|block| block.departure == Some(Departure::Return));
            found.extend(returns.map(|block| VirtAddr(block.last().ip())));
        }
        let table = kernel.files[0].elf.plain_section(".return_sites");
        let listed: Vec<_> = (0..).map_while(|index| relative(table, index * 4)).collect();
        let is_in_function =
            |site: &&VirtAddr| kernel.containing(**site).is_some_and(|it| it.kind == SymbolKind::Function);
        let missed = listed.iter().filter(is_in_function).filter(|site| !found.contains(*site));
        // A weak function that another has replaced stays in the image, with no name.
        let is_nameless = |site: VirtAddr| {
            let before = kernel.listing(&(kernel.containing(site).unwrap().addr..site), Bitness::Bits64);
            before
                .skip(2)
                .any(|it| it.is_call_near() && it.near_branch_target() == kernel.named("__fentry__")[0].addr.0)
        };
        let missed: Vec<_> =
            missed.filter(|site| !is_nameless(**site)).map(|site| kernel.label(*site).unwrap()).collect();
        // What is left are such weak functions that ftrace leaves alone, and assembly that calls into itself.
        assert!(missed.len() < listed.len() / 2000, "{missed:?} of {}", listed.len());
        let is_common = |label: &&String| ["vfs_", "__x64_sys_", "do_", "tcp_"].iter().any(|it| label.starts_with(it));
        assert_eq!(missed.iter().find(is_common), None);
    }
}
