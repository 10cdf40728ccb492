//! What DWARF says about a function's parameters and variables.

use gimli::constants as dw;

use super::{Die, Dwarf, Offset};
use crate::expr::types::TypeId;

pub(in crate::symbols) struct Function {
    pub parameters: Vec<Variable>,
    /// `None` for void.
    pub result: Option<TypeId>,
    pub compiler: Compiler,
    pub convention: Convention,
    /// Callers widen its `float` arguments, as in C before prototypes.
    pub is_old_style: bool,
    /// It has descriptions of its calls, which Clang gives only when it optimises.
    pub describes_calls: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::symbols) enum Compiler {
    Gcc,
    /// Clang, or any other but rustc. LLVM may rewrite a signature and keep the function's name.
    Llvm,
    Rustc,
}

/// What is said about a function's calling convention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::symbols) enum Convention {
    /// Nothing: an attribute or an option may have chosen another than the usual one.
    Unstated,
    /// The usual one of the format that the program is linked for.
    Native,
    SystemV,
    Microsoft,
    /// It has been rewritten, or follows one that is not known here.
    Other,
}

pub(in crate::symbols) struct Variable {
    pub name: String,
    pub ty: TypeId,
    /// The entry that may say where it is.
    pub die: Option<Offset>,
    /// Where it is, if it is static.
    pub fixed_address: Option<u64>,
}

impl Dwarf {
    /// A function or an inlined copy of one, unless only its name and lines are given.
    pub fn function(&self, instance: Offset) -> Option<Function> {
        let die = self.die(instance)?;
        let (original, compiler) = (die.original(), self.compiler(instance)?);
        if !original.flag(dw::DW_AT_prototyped) && !self.has_types(&original) {
            return None;
        }
        // A copy of a function may list its parameters in any order, and only some of them.
        let present = Vec::from_iter(die.parameters().into_iter().map(|copy| (copy.original().offset(), copy)));
        let mut parameters = Vec::new();
        for declared in original.parameters() {
            let copy = present.iter().find(|(original, _)| *original == declared.offset()).map(|(_, copy)| copy);
            let name = declared.name().unwrap_or_else(|| format!("arg{}", parameters.len()));
            if copy.is_some() || !matches!(&*name, "__in_chrg" | "__vtt_parm") {
                let ty = declared.declared_type()?.type_id();
                parameters.push(Variable { name, ty, die: copy.map(Die::offset), fixed_address: None });
            }
        }
        Some(Function {
            parameters,
            result: die.declared_type().filter(|ty| ty.clone().resolved().is_some()).map(|ty| ty.type_id()),
            compiler,
            convention: die.convention(compiler),
            is_old_style: original.is_c() && !die.origins().any(|origin| origin.flag(dw::DW_AT_prototyped)),
            describes_calls: self.describes_calls(instance),
        })
    }

    /// Whether a function's calls are described, or cannot be in this version of DWARF.
    pub fn describes_calls(&self, function: Offset) -> bool {
        let flags = [dw::DW_AT_call_all_calls, dw::DW_AT_GNU_all_call_sites];
        self.die(function)
            .is_some_and(|die| flags.into_iter().any(|name| die.flag(name)) || die.unit.parsed.header.version() < 4)
    }

    /// `None` for an assembler.
    pub fn compiler(&self, function: Offset) -> Option<Compiler> {
        let root = self.die(function)?.original().root()?;
        // `dwz` moves entries into units that say nothing of themselves.
        let root = if root.language().is_some() { root } else { self.die(function)?.root()? };
        match root.language() {
            Some(dw::DW_LANG_Mips_Assembler) => None,
            Some(dw::DW_LANG_Rust) => Some(Compiler::Rustc),
            _ if root.string(dw::DW_AT_producer).is_some_and(|producer| producer.starts_with("GNU")) => {
                Some(Compiler::Gcc)
            }
            _ => Some(Compiler::Llvm),
        }
    }

    /// The parameters and variables of a function or a copy of one, the innermost first. Each has whether it is in
    /// scope at `addr`.
    pub fn variables(&self, instance: Offset, addr: u64) -> Vec<(Variable, bool)> {
        const MAX_SCOPES: usize = 4096;
        let Some(die) = self.die(instance) else { return Vec::new() };
        // What a copy has optimised away, and what is static, is listed only in its original.
        let original = Some(die.original()).filter(|original| original.offset() != instance);
        let mut found = Vec::new();
        for (top, is_own) in original.map(|die| (die, false)).into_iter().chain([(die, true)]) {
            let mut scopes = vec![(top, true)];
            for _ in 0..MAX_SCOPES {
                let Some((scope, is_in_scope)) = scopes.pop() else { break };
                for child in scope.children() {
                    match child.tag() {
                        dw::DW_TAG_lexical_block => {
                            let holds = is_in_scope && child.ranges().iter().any(|range| range.contains(&addr));
                            scopes.push((child, holds));
                        }
                        dw::DW_TAG_variable | dw::DW_TAG_formal_parameter => {
                            found.extend(child.variable(is_own).map(|variable| (variable, is_in_scope)))
                        }
                        _ => {}
                    }
                }
            }
        }
        found.reverse();
        found
    }
}

impl Die<'_> {
    pub(super) fn declared_type(&self) -> Option<Self> {
        self.origins().find_map(|origin| origin.follow(dw::DW_AT_type))
    }

    fn parameters(&self) -> Vec<Self> {
        const MAX_PARAMETERS: usize = 256;
        let unpack = |child: Self| {
            if child.tag() == dw::DW_TAG_GNU_formal_parameter_pack { child.children() } else { vec![child] }
        };
        let all = self.children().into_iter().flat_map(unpack);
        all.filter(|child| child.tag() == dw::DW_TAG_formal_parameter).take(MAX_PARAMETERS).collect()
    }

    /// `None` for a mere `extern` declaration.
    fn variable(&self, is_own: bool) -> Option<Variable> {
        let name = self.inherited_name().filter(|_| !self.original().flag(dw::DW_AT_declaration))?;
        let fixed_address = self.origins().find_map(|origin| origin.fixed_address());
        let ty = self.declared_type()?.type_id();
        Some(Variable { name, ty, die: is_own.then(|| self.offset()), fixed_address })
    }

    fn convention(&self, compiler: Compiler) -> Convention {
        const WIN64: u64 = 0xc1;
        const X86_64_SYSV: u64 = 0xc2;
        /// `stdcall`, `fastcall` and `thiscall`, which are told apart by where the arguments are found.
        const OF_32_BITS: [u64; 3] = [0xb1, 0xb3, 0xb5];
        let stated = self.origins().find_map(|origin| origin.number(dw::DW_AT_calling_convention));
        match stated.filter(|number| *number != u64::from(dw::DW_CC_normal.0) && !OF_32_BITS.contains(number)) {
            Some(WIN64) => Convention::Microsoft,
            Some(X86_64_SYSV) => Convention::SystemV,
            Some(_) => Convention::Other,
            // Clang names any convention of 64-bit code but the usual one.
            None if compiler == Compiler::Llvm && self.unit.parsed.header.address_size() == 8 => Convention::Native,
            None => Convention::Unstated,
        }
    }
}
