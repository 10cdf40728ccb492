//! What the names in a probe's expressions mean: parameters first, then registers, then symbols.

use iced_x86::Register as Iced;

use super::captures::Stage;
use crate::addr::VirtAddr;
use crate::expr::types::{TypeId, Types};
use crate::expr::{self, Binding, Compiled, Expr, Scope};
use crate::image::Protocol;
use crate::recording::Task;
use crate::symbols::{Home, Program, Signature};
use crate::text;
use crate::value::{FaultKind, Value};
use crate::x86::{Bitness, Register};

const ARGUMENTS: [(&str, Iced); 6] = [
    ("arg0", Iced::RDI),
    ("arg1", Iced::RSI),
    ("arg2", Iced::RDX),
    ("arg3", Iced::RCX),
    ("arg4", Iced::R8),
    ("arg5", Iced::R9),
];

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

pub(super) struct SiteScope<'a> {
    pub program: &'a Program,
    pub addr: VirtAddr,
    /// Of the function that starts at `addr`.
    pub signature: Option<Signature>,
    pub stage: Stage,
}

impl SiteScope<'_> {
    /// What `args` stands for.
    pub fn arguments(&self) -> Vec<(String, Compiled<Input>)> {
        let named: Vec<(String, Binding<Input>)> = match &self.signature {
            Some(signature) => {
                let name = |index, name: &str| if name.is_empty() { format!("arg{index}") } else { name.into() };
                let parameters = signature.parameters.iter().enumerate();
                parameters
                    .map(|(index, parameter)| {
                        (name(index, &parameter.name), typed(parameter.ty, &parameter.home, Input::AtEntry))
                    })
                    .collect()
            }
            None => {
                (0..ARGUMENTS.len()).map(|index| (ARGUMENTS[index].0.into(), self.argument(index).into())).collect()
            }
        };
        named.into_iter().map(|(name, binding)| (name, expr::finish(binding, self.types()))).collect()
    }

    pub fn returns_nothing(&self) -> bool {
        self.signature.as_ref().is_some_and(|signature| signature.result.is_none())
    }

    fn address(&self, linked: VirtAddr) -> Expr<Input> {
        if self.program.is_user { Expr::Input(Input::Slide).plus(linked.0) } else { Expr::number(linked.0) }
    }

    fn has_tasks(&self) -> bool {
        self.program.image.protocol == Protocol::Linux || self.program.is_user
    }

    /// By the System V convention, which passes everything on the stack in 32-bit code.
    fn argument(&self, index: usize) -> Expr<Input> {
        let input =
            if matches!(self.stage, Stage::Return | Stage::TailCall) { Input::AtEntry } else { Input::Register };
        let register = |register| Expr::Input(input(Register::General(register)));
        match self.program.bitness() {
            Bitness::Bits64 => register(ARGUMENTS[index].1),
            narrow => Expr::Load(narrow.word(), register(Iced::ESP).plus(((index + 1) * narrow.word()) as u64).into()),
        }
    }

    fn parameter_names(&self) -> impl Iterator<Item = &str> {
        self.signature.iter().flat_map(|signature| &signature.parameters).map(|parameter| parameter.name.as_str())
    }
}

fn typed(ty: TypeId, home: &Home, input: fn(Register) -> Input) -> Binding<Input> {
    let (expr, in_memory) = match *home {
        Home::Register(register) => (Expr::Input(input(register)), false),
        Home::Indirect(register) => (Expr::Input(input(register)), true),
        Home::Stack(offset) => (Expr::Input(input(Register::General(Iced::RSP))).plus(offset), true),
        Home::Constant(bits) => (Expr::number(bits), false),
        Home::Unavailable => (Expr::Constant(Value::Fault(FaultKind::Unavailable.into())), false),
    };
    Binding { expr, ty: Some(ty), in_memory }
}

impl Scope for SiteScope<'_> {
    type Input = Input;
    const HAS_MEMORY: bool = true;

    fn is_text(input: &Input) -> bool {
        matches!(input, Input::Task(field) if matches!(field(Task::default()), Value::Text(_)))
    }

    fn resolve(&self, name: &str) -> Option<Binding<Input>> {
        let signature = self.signature.as_ref();
        if let Some(parameter) =
            signature.and_then(|signature| signature.parameters.iter().find(|parameter| parameter.name == name))
        {
            return Some(typed(parameter.ty, &parameter.home, Input::AtEntry));
        }
        let untyped = match (name, signature.and_then(|signature| signature.result.as_ref())) {
            ("retval", _) if matches!(self.stage, Stage::Entry | Stage::Block) => return None,
            ("retval", _) if self.stage == Stage::TailCall => {
                Expr::Constant(Value::Fault(FaultKind::Unavailable.into()))
            }
            ("retval", Some((ty, home))) if self.stage == Stage::Return => {
                return Some(typed(*ty, home, Input::Register));
            }
            ("retval", _) => Expr::Input(Input::Register(Register::General(Iced::RAX))),
            ("vcpu", _) => Expr::Input(Input::Vcpu),
            ("pid", _) if self.has_tasks() => Expr::Input(Input::Task(|task| Value::Unsigned(task.pid.into()))),
            ("tid", _) if self.has_tasks() => Expr::Input(Input::Task(|task| Value::Unsigned(task.tid.into()))),
            ("comm", _) if self.has_tasks() => Expr::Input(Input::Task(|task| Value::Text(task.comm))),
            _ => (ARGUMENTS
                .iter()
                .position(|(known, _)| known.eq_ignore_ascii_case(name))
                .map(|index| self.argument(index)))
            .or_else(|| Register::named(name).map(|register| Expr::Input(Input::Register(register))))
            .or_else(|| self.program.named(name).first().map(|symbol| self.address(symbol.addr)))?,
        };
        Some(untyped.into())
    }

    fn unknown(&self, name: &str) -> String {
        if name == "retval" {
            return "`retval` is known only at the return; put it in `capture_return`, and filter on it with --where"
                .into();
        }
        let function = self.program.containing(self.addr);
        let belongs_to_function =
            |signature: Signature| signature.parameters.iter().any(|parameter| parameter.name == name);
        if let Some(function) =
            function.filter(|function| self.program.signature(function.addr).is_some_and(belongs_to_function))
        {
            return format!(
                "the parameter `{name}` is known only at the entry and the return of `{}`; elsewhere, capture a register",
                function.name
            );
        }
        let builtin =
            ARGUMENTS.iter().map(|(name, _)| *name).chain(["retval", "vcpu", "args"]).chain(Register::names());
        let known = self
            .parameter_names()
            .chain(builtin.map(|name| -> &str { name }))
            .chain(self.program.symbols().iter().map(|symbol| symbol.name.as_str()));
        let place = self.program.label(self.addr).unwrap_or_else(|| self.addr.to_string());
        format!(
            "unknown name `{name}`: it is no register, symbol or parameter at {place}{}",
            text::suggestion(name, known)
        )
    }

    fn types(&self) -> Option<&dyn Types> {
        self.signature.as_ref().and_then(|_| self.program.types())
    }
}
