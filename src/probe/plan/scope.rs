//! What the names in a probe's expressions mean: parameters first, then registers, then local variables, then symbols.

use std::cell::Cell;

use iced_x86::Register as Iced;

use super::stage::{Kept, Stage};
use crate::addr::VirtAddr;
use crate::config::When;
use crate::expr::types::{TypeId, Types};
use crate::expr::{Binary, Binding, Compiled, Expr, Int, Scope, Storage, Variable};
use crate::recording::Task;
use crate::symbols::{Local, MICROSOFT_ARGUMENTS, Meaning, Operand, Program, SYSTEM_V_ARGUMENTS, Signature, Site};
use crate::text;
use crate::value::Value;
use crate::x86::{Bitness, Register};

pub(super) const ARGUMENTS: [&str; 6] = ["arg0", "arg1", "arg2", "arg3", "arg4", "arg5"];

/// What an expression can ask of a vCPU.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(unpredictable_function_pointer_comparisons, reason = "only addresses are compared, and none has a task")]
pub(crate) enum Input {
    Register(Register),
    /// A register as it was at the function's first instruction.
    AtEntry(Register),
    Vcpu,
    Task(fn(Task) -> Value),
    /// How far a program lies from where it was linked.
    Slide,
    /// What Linux adds to the address of a per-CPU variable on this vCPU.
    PerCpuOffset,
    /// One of the values of an event or of an access to watched memory, by its place among them.
    Number(usize),
    Text(usize),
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
    /// The names of a watchpoint or an event, which hide all others.
    pub own_names: Vec<(&'static str, Binding<Input>)>,
}

impl<'a> SiteScope<'a> {
    pub fn new(program: &'a Program, site: &'a Site, signature: Option<Signature>, stage: Stage, when: When) -> Self {
        Self {
            program,
            site,
            signature,
            stage,
            when,
            depends_on_site: false.into(),
            kept: Cell::default(),
            own_names: Vec::new(),
        }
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

    fn own(&self, name: &str) -> Option<Binding<Input>> {
        self.own_names.iter().find(|(known, _)| *known == name).map(|(_, binding)| binding.clone())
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
        if let Some(own) = self.own(ARGUMENTS[index]) {
            return own.value(None);
        }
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

    fn lookup(&self, name: &str) -> Option<Named> {
        let symbol = || self.program.symbol_for(self.site, name).ok().flatten().map(|addr| Named::Static(addr, None));
        if !name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            self.depends_on_site.set(self.depends_on_site.get() || self.program.named(name).len() > 1);
            return symbol();
        }
        self.depends_on_site.set(true);
        match self.program.local(self.site, name) {
            Some(Local::Static(addr, ty)) => Some(Named::Static(addr, Some(ty))),
            // DWARF knows of no variable past the function's exit.
            Some(Local::Automatic { ty, storage, is_in_scope }) if !self.is_at_exit() => {
                let is_after = matches!(self.when, When::After | When::Both);
                (is_after || !is_in_scope).then(symbol).flatten().or_else(|| {
                    let storage = if is_after { self.around_instruction(name, ty, storage) } else { storage };
                    Some(Named::Automatic(typed(ty, &storage, Input::present)))
                })
            }
            _ => symbol(),
        }
    }

    /// Where a local is both `before` the site's instruction and after it, as rip tells. After a jump, that is nowhere.
    fn around_instruction(&self, name: &str, ty: TypeId, before: Storage<Operand>) -> Storage<Operand> {
        let (program, addr) = (self.program, self.site.addr);
        let Some(next) = program.next_instruction(addr) else { return Storage::UNAVAILABLE };
        let after = match program.local_at(self.site, name, Some(next)) {
            Some(Local::Automatic { storage, .. }) => storage,
            _ => Storage::UNAVAILABLE,
        };
        let rip = || Expr::Input(Operand::Register(Register::Ip(64)));
        let is_at = |addr| rip().binary(Binary::Equal, program.running_address(addr));
        let either = |before, after| is_at(next).choose(after, is_at(addr).choose(before, Expr::unavailable()));
        match (before, after, program.describe(ty).size) {
            (Storage::Memory(before), Storage::Memory(after), _) => Storage::Memory(either(before, after)),
            (before, after, size @ 1..=8) => Storage::Bits(either(before.integer(size), after.integer(size))),
            (before, after, _) if before == after => after.wrap(&|expr| either(expr.clone(), expr)),
            (_, after, _) => after.wrap(&|expr| either(Expr::unavailable(), expr)),
        }
    }

    fn address(&self, addr: VirtAddr) -> Expr<Input> {
        self.program.running_address(addr).map(&Input::present)
    }

    fn named_parameter(&self, name: &str) -> Option<Binding<Input>> {
        let parameter = self.signature.as_ref()?.parameters.iter().find(|parameter| parameter.name == name)?;
        Some(self.parameter(parameter.ty, &parameter.storage))
    }

    /// Linux's `current`.
    fn current_task(&self) -> Option<Binding<Input>> {
        let kernel = Some(self.program.kernel()).filter(|kernel| kernel.is_linux())?;
        let pointer = Expr::Input(Input::PerCpuOffset).plus(kernel.current_task_pointer()?.0);
        Some(Binding { storage: Storage::Memory(pointer), ty: Some(self.type_named("struct task_struct", 1).ok()?) })
    }
}

/// A variable, or any other symbol.
enum Named {
    Automatic(Binding<Input>),
    /// With its type, if that has come with it.
    Static(VirtAddr, Option<TypeId>),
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
            || matches!(input, Input::Text(_))
    }

    fn resolve(&self, name: &str) -> Option<Binding<Input>> {
        let bare = |named| match named {
            Named::Automatic(binding) => binding,
            Named::Static(addr, _) => self.address(addr).into(),
        };
        match self.own(name).or_else(|| self.named_parameter(name)) {
            None if name == "retval" && matches!(self.stage, Stage::Entry | Stage::Block) => None,
            None => (self.builtin(name).or_else(|| self.lookup(name).map(bare)))
                .or_else(|| (name == "curtask").then(|| self.current_task())?),
            parameter => parameter,
        }
    }

    fn variable(&self, name: &str) -> Option<Variable<Input>> {
        let program = self.program;
        let placed = match self.named_parameter(name).map(Named::Automatic).or_else(|| self.lookup(name)) {
            Some(Named::Automatic(binding)) => return Some(binding.into()),
            Some(Named::Static(addr, ty)) => Some((addr, ty)),
            None => None,
        };
        self.depends_on_site.set(true);
        let ty = placed.and_then(|(addr, ty)| ty.or_else(|| program.global_type(name, addr)));
        let is_local = matches!(placed, Some((_, Some(_))));
        if let Some((ty, storage)) = program.scattered_global(self.site, name, ty.is_none()).filter(|_| !is_local) {
            return Some(Variable { is_global: true, ..typed(ty, &storage, Input::present).into() });
        }
        let (addr, _) = placed?;
        let binding = Binding { storage: Storage::Memory(self.address(addr)), ty };
        Some(Variable {
            binding,
            is_global: true,
            size: program.global_size(addr),
            is_per_cpu: program.is_per_cpu(name, addr),
        })
    }

    fn type_named(&self, name: &str, pointers: u8) -> Result<TypeId, String> {
        self.depends_on_site.set(true);
        self.program.type_named(Some(self.site), name, pointers).map_err(|error| error.to_string())
    }

    fn per_cpu_offset(&self, cpu: Option<Expr<Input>>) -> Result<Expr<Input>, String> {
        let kernel = self.program.kernel();
        if !kernel.is_linux() {
            return Err("only Linux and its modules have per-CPU variables".into());
        }
        let Some(cpu) = cpu.map(|cpu| cpu.cast(Int::unsigned(8))) else { return Ok(Expr::Input(Input::PerCpuOffset)) };
        let address = |name| {
            let addr = kernel.address(name).ok_or_else(|| format!("`per_cpu` needs the kernel's symbol `{name}`"));
            addr.map(|addr| Expr::number(addr.0))
        };
        let exists = cpu.clone().binary(Binary::Less, Expr::Load(4, address("nr_cpu_ids")?.into()));
        let entry = address("__per_cpu_offset")?.offset_by(cpu.binary(Binary::Multiply, Expr::number(8)));
        Ok(exists.choose(Expr::Load(8, entry.into()), Expr::unavailable()))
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
                "the variable `{name}` is gone at the return; probe a line of its function, with when = \"before\""
            );
        } else if name == "curtask" {
            return "`curtask` is known only in a Linux kernel that has BTF or DWARF, and in its modules".into();
        } else if program.scattered_global(self.site, name, true).is_some() {
            return format!("the compiler has left `{name}` without an address; its value is `*{name}`");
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
            .chain(self.own_names.iter().map(|(name, _)| -> &str { name }))
            .chain(builtin.map(|name| -> &str { name }))
            .chain(program.symbols().iter().map(|symbol| symbol.name.as_str()));
        let place = program.label(self.site.addr).unwrap_or_else(|| self.site.addr.to_string());
        let missing = program.missing_debug_info();
        let hint = missing.map_or_else(|| text::suggestion(name, known), |missing| format!("; {missing}"));
        if self.site.addr.0 == 0 {
            return format!("unknown name `{name}`: it is no register, symbol or value of this probe{hint}");
        }
        format!("unknown name `{name}`: it is no register, symbol, parameter or variable at {place}{hint}")
    }

    fn types(&self) -> Option<&dyn Types> {
        Some(self.program)
    }
}
