//! Where a function's arguments are when it is entered, and its result when it has returned.
//!
//! What DWARF and the function's own code show comes first. A calling convention fills the gaps, but only where the
//! compiler cannot have changed it, and only with an answer that all conventions give which fit the evidence.

mod abi;
mod evidence;
mod home;
mod origin;
mod prologue;
mod result;

use self::abi::{Abi, Placement};
pub(crate) use self::abi::{MICROSOFT_ARGUMENTS, SYSTEM_V_ARGUMENTS};
use self::evidence::Evidence;
use self::home::{Home, STACK};
use super::activation::DwarfFunction;
use super::code::callers::Use;
use super::collect::unanimous;
use super::dwarf::{Compiler, Convention, Function};
use super::{Operand, Program, Symbol, SymbolKind};
use crate::addr::VirtAddr;
use crate::expr::Storage;
use crate::expr::types::{self, Shape, TypeId, Types};
use crate::x86::{Bitness, Register};

#[derive(Debug, Clone)]
pub(crate) struct Signature {
    pub parameters: Vec<Parameter>,
    /// `None` for void.
    pub result: Option<(TypeId, Storage<Operand>)>,
    /// Nothing shows that the arguments are elsewhere than the usual convention puts them.
    pub is_usual: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Parameter {
    pub name: String,
    pub ty: TypeId,
    pub storage: Storage<Operand>,
}

impl Program {
    /// The signature of the function that starts at `entry`, if DWARF or BTF has it.
    pub fn signature(&self, entry: VirtAddr) -> Option<Signature> {
        self.signature_as(entry, None)
    }

    /// The same by the declaration of `name`, where several functions share the code.
    pub(super) fn signature_as(&self, entry: VirtAddr, name: Option<&str>) -> Option<Signature> {
        let (function, described) = self.declared(entry, name)?;
        let evidence = match &described {
            Some(described) => evidence::gather(described, &function),
            None => function.parameters.iter().map(|_| Evidence::NONE).collect(),
        };
        let is_rewritten = self.may_be_rewritten(&function, &evidence, entry);
        let candidates = Abi::candidates(function.convention, self.bitness, self.uses_microsoft_abi()).iter();
        let placements = candidates.map(|abi| (*abi, abi.place(self, &function)));
        let mut fitting =
            Vec::from_iter(placements.filter(|(abi, placement)| self.fits(*abi, placement, &evidence, entry)));
        let usual = Abi::candidates(Convention::Native, self.bitness, self.uses_microsoft_abi()).first();
        let is_usual =
            !self.table.at(entry).any(Symbol::is_clone) && fitting.first().is_some_and(|(abi, _)| Some(abi) == usual);
        fitting.retain(|_| !is_rewritten && function.compiler != Compiler::Rustc);
        let agreed = |ask: &dyn Fn(&Placement) -> Option<&Storage<Operand>>| {
            unanimous(fitting.iter().map(|(_, placement)| ask(placement)))?.cloned()
        };
        let taken = Vec::from_iter(evidence.iter().flat_map(|it| Home::carriers(&it.storage)));
        let result = agreed(&|placement| placement.result.as_ref())
            .or_else(|| self.unconventional_result(&function, entry, is_rewritten, &taken));
        let parameters = function.parameters.iter().zip(evidence).enumerate().map(|(index, (declared, evidence))| {
            let is_read =
                |&(_, home): &(u64, Home)| matches!(home, Home::Register(it) if self.use_of(it, entry) == Use::Read);
            // LLVM lets callers pass anything in a register that the function does not use.
            let is_passed = |storage: &Storage<Operand>| {
                function.compiler == Compiler::Gcc
                    || evidence.is_spilled
                    || evidence.is_located && !matches!(storage, Storage::Pieces(_))
                    || Home::all(storage).iter().all(is_read)
            };
            let conventional = agreed(&|placement| placement.parameters.get(index)).filter(is_passed);
            let ty = self.describe(declared.ty);
            let is_computed =
                || Home::all(&evidence.storage).is_empty() && self.is_whole(&evidence.storage, declared.ty);
            let is_usable = self.bitness != Bitness::Bits16 || matches!(evidence.storage, Storage::Bits(_));
            let storage = match conventional {
                _ if function.is_old_style && matches!(ty.shape, Shape::Float) && ty.size == 4 => Storage::UNAVAILABLE,
                Some(conventional) if !is_computed() => conventional,
                _ if is_usable => evidence.storage,
                _ => Storage::UNAVAILABLE,
            };
            Parameter { name: declared.name.clone(), ty: declared.ty, storage }
        });
        let result = function.result.map(|ty| (ty, result.unwrap_or(Storage::UNAVAILABLE)));
        Some(Signature { parameters: parameters.collect(), result, is_usual })
    }

    /// The declaration of the function at `entry`, and its description if that is DWARF's.
    pub(super) fn declared(
        &self,
        entry: VirtAddr,
        name: Option<&str>,
    ) -> Option<(Function, Option<DwarfFunction<'_>>)> {
        let is_asked_for =
            |it: &DwarfFunction| it.dwarf.function_name(it.die()).is_some_and(|(own, _)| Some(&*own) == name);
        let all = self.all_described(entry).filter(|function| function.entry() == entry);
        let described = all.min_by_key(|function| !is_asked_for(function));
        let Some((mut function, described)) = described.and_then(|it| Some((it.declaration()?, it))) else {
            return Some((self.function_by_name(entry, name)?, None));
        };
        // The compiler has folded the function that was asked for into this one, which takes its arguments alike.
        let is_folded = !is_asked_for(&described) && self.table.at(entry).nth(1).is_some();
        let codeless = name.filter(|_| is_folded).and_then(|name| described.dwarf.codeless_function(name));
        let folded = codeless.and_then(|die| described.dwarf.function(die));
        if let Some(folded) = folded.filter(|folded| folded.parameters.len() == function.parameters.len()) {
            for (own, theirs) in function.parameters.iter_mut().zip(folded.parameters) {
                (own.name, own.ty) = (theirs.name, theirs.ty);
            }
            function.result = folded.result;
        }
        Some((function, Some(described)))
    }

    /// BTF knows functions by name alone, so it has nothing for a clone, and cannot tell namesakes apart.
    fn function_by_name(&self, entry: VirtAddr, asked_for: Option<&str>) -> Option<Function> {
        let btf = self.btf()?;
        let is_alone =
            |name| self.named(name).iter().all(|other| other.addr == entry || other.kind == SymbolKind::Data);
        let names =
            self.table.at(entry).filter(|symbol| symbol.kind == SymbolKind::Function).map(|symbol| symbol.raw_name());
        let mut names = Vec::from_iter(names.filter(|name| !name.contains('.') && is_alone(name)));
        names.sort_by_key(|name| Some(*name) != asked_for);
        names.into_iter().find_map(|name| btf.function(name))
    }

    /// Whether the compiler may have changed what the function takes or returns. GCC gives such a function a new name;
    /// LLVM does it to any that it sees all calls of.
    fn may_be_rewritten(&self, function: &Function, evidence: &[Evidence], entry: VirtAddr) -> bool {
        let is_unoptimised =
            function.compiler == Compiler::Llvm && !function.describes_calls && evidence.iter().all(|it| it.is_spilled);
        let is_local = || !self.table.at(entry).any(|symbol| symbol.is_global && !symbol.raw_name().contains(".llvm."));
        function.convention == Convention::Other
            || self.table.at(entry).any(Symbol::is_clone)
            || function.compiler != Compiler::Gcc
                && !is_unoptimised
                && is_local()
                && self.callers(entry).next().is_some()
    }

    /// Whether a convention agrees with the evidence, and puts nothing that the function needs where it never looks.
    fn fits(&self, abi: Abi, placement: &Placement, evidence: &[Evidence], entry: VirtAddr) -> bool {
        let is_looked_at = |home: Home| match home.carrier() {
            Home::Register(register) => self.use_of(register, entry) >= Use::Unknown,
            Home::Memory(..) => true,
        };
        let agrees = |(expected, evidence): (&Storage<Operand>, &Evidence)| {
            let found = Home::all(&evidence.storage);
            let is_as_expected = |(offset, home): &(u64, Home)| match (Home::of(&expected.at(*offset)), home) {
                // The callee may keep the first four arguments in the slots that the caller leaves for them.
                (_, Home::Memory(STACK, ..40)) if abi == Abi::Microsoft => true,
                (expected, found) => expected.is_none_or(|expected| expected == *found),
            };
            found.iter().all(is_as_expected)
                && (!found.is_empty() || !evidence.is_spilled || Home::of(expected).is_none_or(is_looked_at))
        };
        let mut carriers = evidence.iter().flat_map(|it| Home::carriers(&it.storage));
        carriers
            .all(|carrier| !matches!(carrier, Home::Register(Register::General(it)) if !abi.registers().contains(&it)))
            && placement.parameters.iter().zip(evidence).all(agrees)
            && placement.result_pointer.map(Home::Register).is_none_or(is_looked_at)
    }

    fn is_whole(&self, storage: &Storage<Operand>, ty: TypeId) -> bool {
        let is_small = self.describe(ty).size <= prologue::MAX_COPY;
        is_small
            && types::used_bytes(self, ty).into_iter().zip(0..).all(|(is_used, offset)| !is_used || storage.has(offset))
    }
}
