//! What the names in a probe's expressions mean: parameters first, then registers, then local variables, then symbols.

use std::cell::Cell;

use iced_x86::Register as Iced;

use super::stage::{Kept, Stage};
use crate::config::When;
use crate::expr::types::{TypeId, Types};
use crate::expr::{Binding, Compiled, Expr, Int, Scope, Storage};
use crate::recording::Task;
use crate::symbols::{Local, MICROSOFT_ARGUMENTS, Meaning, Operand, Program, SYSTEM_V_ARGUMENTS, Signature, Site};
use crate::text;
use crate::value::Value;
use crate::x86::{Bitness, Register};

const ARGUMENTS: [&str; 6] = ["arg0", "arg1", "arg2", "arg3", "arg4", "arg5"];

/// What an expression can ask of a vCPU.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Input {
    Register(Register),
    /// A register as it was at the function's first instruction.
    AtEntry(Register),
    Vcpu,
    Task(fn(Task) -> Value),
    /// How far a program lies from where it was linked.
    Slide,
}

impl Input {
    /// For a value that is where it is now.
    pub(super) fn present(operand: Operand) -> Expr<Self> {
        Expr::Input(match operand {
            Operand::Register(register) => Self::Register(register),
            Operand::AtEntry(register) => Self::AtEntry(register),
            Operand::Slide => Self::Slide,
        })
    }

    /// For a parameter, which is where it was at the entry.
    fn at_entry(operand: Operand) -> Expr<Self> {
        Self::present(if let Operand::Register(register) = operand { Operand::AtEntry(register) } else { operand })
    }
}

pub(super) struct SiteScope<'a> {
    program: &'a Program,
    site: &'a Site,
    /// Of the function that is entered at the site.
    signature: Option<Signature>,
    stage: Stage,
    when: When,
    /// Whether a name has come up that may mean something else at another site.
    pub depends_on_site: Cell<bool>,
    /// What the parameters that have come up need of the entry.
    pub kept: Cell<Kept>,
}

impl<'a> SiteScope<'a> {
    pub fn new(program: &'a Program, site: &'a Site, signature: Option<Signature>, stage: Stage, when: When) -> Self {
        Self { program, site, signature, stage, when, depends_on_site: false.into(), kept: Cell::default() }
    }

    /// What `args` stands for.
    pub fn arguments(&self) -> Vec<(String, Compiled<Input>)> {
        let named: Vec<(String, Binding<Input>)> = match &self.signature {
            Some(signature) => {
                let name = |index, name: &str| if name.is_empty() { format!("arg{index}") } else { name.into() };
                let parameters = signature.parameters.iter().enumerate();
                parameters.map(|(index, it)| (name(index, &it.name), self.parameter(it.ty, &it.storage))).collect()
            }
            None => (0..ARGUMENTS.len()).map(|index| (ARGUMENTS[index].into(), self.argument(index).into())).collect(),
        };
        named.into_iter().map(|(name, binding)| (name, binding.finish(self.types()))).collect()
    }

    pub fn returns_nothing(&self) -> bool {
        self.signature.as_ref().is_some_and(|signature| signature.result.is_none())
    }

    fn has_tasks(&self) -> bool {
        self.program.is_linux() || self.program.is_user
    }

    fn is_at_exit(&self) -> bool {
        matches!(self.stage, Stage::Return | Stage::TailCall)
    }

    fn parameter(&self, ty: TypeId, storage: &Storage<Operand>) -> Binding<Input> {
        if self.is_at_exit() {
            self.kept.set(self.kept.get().with(storage, self.program.describe(ty).size));
        }
        typed(ty, storage, Input::at_entry)
    }

    /// By the usual convention, which passes everything on the stack in 32-bit code. A function that is known not to
    /// follow it has its parameters' bits instead.
    fn argument(&self, index: usize) -> Expr<Input> {
        let word = self.program.bitness().word();
        let is_changed = matches!(self.site.meaning, Meaning::Clone | Meaning::Copy(_));
        let registers: &[Iced] = match self.program.bitness() {
            Bitness::Bits64 if self.program.uses_microsoft_abi() => &MICROSOFT_ARGUMENTS,
            Bitness::Bits64 => &SYSTEM_V_ARGUMENTS,
            _ => &[],
        };
        let storage = match &self.signature {
            Some(signature) if !signature.is_usual => {
                let Some(parameter) = signature.parameters.get(index) else { return Expr::unavailable() };
                let size = self.program.describe(parameter.ty).size.clamp(1, 8);
                let storage = self.parameter(parameter.ty, &parameter.storage).storage;
                return storage.integer(size).cast(Int::unsigned(size));
            }
            None if is_changed => return Expr::unavailable(),
            _ if let Some(register) = registers.get(index) => Storage::Bits(general(*register)),
            _ if self.program.bitness() == Bitness::Bits64 => {
                Storage::Memory(general(Iced::RSP).plus((index as u64 + 1) * 8))
            }
            _ => Storage::Memory(general(Iced::ESP).plus(((index + 1) * word) as u64)),
        };
        self.kept.set(self.kept.get().with(&storage, if self.is_at_exit() { word as u64 } else { 0 }));
        storage.integer(word as u64).map(&if self.is_at_exit() { Input::at_entry } else { Input::present })
    }

    fn builtin(&self, name: &str) -> Option<Binding<Input>> {
        let untyped = match (name, self.signature.as_ref().and_then(|signature| signature.result.as_ref())) {
            ("retval", _) if self.stage == Stage::TailCall => Expr::unavailable(),
            ("retval", Some((ty, storage))) if self.stage == Stage::Return => {
                return Some(typed(*ty, storage, Input::present));
            }
            ("retval", _) if self.stage == Stage::Return && self.site.meaning == Meaning::Clone => Expr::unavailable(),
            ("retval", _) => Expr::Input(Input::Register(Register::General(Iced::RAX))),
            ("vcpu", _) => Expr::Input(Input::Vcpu),
            ("pid", _) if self.has_tasks() => Expr::Input(Input::Task(|task| Value::Unsigned(task.pid.into()))),
            ("tid", _) if self.has_tasks() => Expr::Input(Input::Task(|task| Value::Unsigned(task.tid.into()))),
            ("comm", _) if self.has_tasks() => Expr::Input(Input::Task(|task| Value::Text(task.comm))),
            _ => match ARGUMENTS.iter().position(|known| known.eq_ignore_ascii_case(name)) {
                Some(index) => self.argument(index),
                None => Expr::Input(Input::Register(Register::named(name)?)),
            },
        };
        Some(untyped.into())
    }

    /// DWARF says where a variable is before an instruction, and for none past the function's exit.
    fn knows_locals(&self) -> bool {
        !self.is_at_exit() && !matches!(self.when, When::After | When::Both)
    }

    fn variable(&self, name: &str) -> Option<Binding<Input>> {
        let address = |addr| Binding::from(self.program.running_address(addr).map(&Input::present));
        let symbol = || self.program.symbol_for(self.site, name).ok().flatten().map(address);
        if !name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            self.depends_on_site.set(self.depends_on_site.get() || self.program.named(name).len() > 1);
            return symbol();
        }
        self.depends_on_site.set(true);
        match self.program.local(self.site, name) {
            Some(Local::Static(addr)) => Some(address(addr)),
            Some(Local::Automatic { ty, storage, is_in_scope }) if self.knows_locals() => {
                (!is_in_scope).then(symbol).flatten().or_else(|| Some(typed(ty, &storage, Input::present)))
            }
            _ => symbol(),
        }
    }
}

fn general(register: Iced) -> Expr<Operand> {
    Expr::Input(Operand::Register(Register::General(register)))
}

fn typed(ty: TypeId, storage: &Storage<Operand>, input: fn(Operand) -> Expr<Input>) -> Binding<Input> {
    Binding { storage: storage.clone().wrap(&|expr| expr.map(&input)), ty: Some(ty) }
}

impl Scope for SiteScope<'_> {
    type Input = Input;
    const HAS_MEMORY: bool = true;

    fn is_text(input: &Input) -> bool {
        matches!(input, Input::Task(field) if matches!(field(Task::default()), Value::Text(_)))
    }

    fn resolve(&self, name: &str) -> Option<Binding<Input>> {
        let mut parameters = self.signature.iter().flat_map(|signature| &signature.parameters);
        match parameters.find(|parameter| parameter.name == name) {
            Some(parameter) => Some(self.parameter(parameter.ty, &parameter.storage)),
            None if name == "retval" && matches!(self.stage, Stage::Entry | Stage::Block) => None,
            None => self.builtin(name).or_else(|| self.variable(name)),
        }
    }

    fn unknown(&self, name: &str) -> String {
        let (program, locals) = (self.program, self.program.local_names(self.site));
        if name == "retval" {
            return "`retval` is known only at the return; put it in `capture_return`, and filter on it with --where"
                .into();
        } else if let Err(ambiguity) = program.symbol_for(self.site, name) {
            return ambiguity.to_string();
        } else if locals.iter().any(|local| local == name) {
            return format!(
                "the variable `{name}` is known only before an instruction of its function; use when = \"before\""
            );
        }
        let entry = program.containing(self.site.addr).map(|function| (function, program.signature(function.addr)));
        if let Some((function, Some(signature))) = &entry
            && signature.parameters.iter().any(|parameter| parameter.name == name)
        {
            return format!(
                "the parameter `{name}` is known only at the entry and the return of `{}`; elsewhere, capture a register",
                function.name
            );
        }
        let builtin = ARGUMENTS.into_iter().chain(["retval", "vcpu", "args"]).chain(Register::names());
        let parameters = self.signature.iter().flat_map(|signature| &signature.parameters);
        let known = (parameters.map(|parameter| parameter.name.as_str()).chain(locals.iter().map(String::as_str)))
            .chain(builtin.map(|name| -> &str { name }))
            .chain(program.symbols().iter().map(|symbol| symbol.name.as_str()));
        let place = program.label(self.site.addr).unwrap_or_else(|| self.site.addr.to_string());
        let missing = program.missing_debug_info();
        let hint = missing.map_or_else(|| text::suggestion(name, known), |missing| format!("; {missing}"));
        format!("unknown name `{name}`: it is no register, symbol, parameter or variable at {place}{hint}")
    }

    fn types(&self) -> Option<&dyn Types> {
        self.program.types()
    }
}
