//! Expressions that stand for a piece of memory or speak of a type: variables, `&`, `sizeof`, casts and their kin.

use super::check::{Checked, Checker, conversion, mistake};
use super::scope::{Scope, Variable};
use super::syntax::{Form, Node};
use super::types::{Shape, TypeId};
use super::{Binary, Binding, Expr, Mistake, Space, Storage};
use crate::value::Value;

/// A piece of the guest's memory.
pub(crate) struct Place<I> {
    pub space: Space,
    pub address: Expr<I>,
    /// In bytes, and never 0.
    pub size: u64,
    pub ty: Option<TypeId>,
}

/// The memory that `text` names: a variable, a part of one, `*p`, `u32[addr]`, `bytes(addr, n)` or `phys(addr, n)`.
pub(crate) fn compile_place<S: Scope>(text: &str, scope: &S) -> Result<Place<S::Input>, Mistake> {
    let checker = Checker { text, scope };
    let node = checker.parse()?;
    let (space, variable) = checker.place(&node)?;
    let (ty, is_symbol) = (variable.binding.ty, variable.is_global);
    let size = checker.size(&node, &variable).map_err(|unknown| {
        mistake(&node, format!("{}; give one, as in `bytes({}, 8)`", unknown.message, checker.source(&node)))
    });
    let (size, address) = (size?, checker.address(&node, variable.binding)?);
    if size == 0 {
        return Err(mistake(&node, format!("`{}` has no bytes", checker.source(&node))));
    }
    let as_number =
        || (is_symbol && matches!(size, 1 | 2 | 4 | 8)).then(|| scope.type_named(&format!("u{}", 8 * size), 0));
    Ok(Place { space, address, size, ty: ty.or_else(|| as_number()?.ok()) })
}

impl<S: Scope> Checker<'_, S> {
    /// The variable behind a bare name that by itself gives an address or a register.
    pub(super) fn variable_behind(&self, node: &Node) -> Result<Option<Variable<S::Input>>, Mistake> {
        let Form::Name(name) = &node.form else { return Ok(None) };
        if self.scope.resolve(name).is_some_and(|binding| binding.ty.is_some()) {
            return Ok(None);
        }
        match self.scope.variable(name) {
            Some(Variable { is_per_cpu: Some(true), .. }) => {
                Err(mistake(node, format!("each CPU has its own `{name}`; write `this_cpu({name})`")))
            }
            variable => Ok(variable),
        }
    }

    /// What stands before `.`, `->` or `[`.
    pub(super) fn operand(&self, node: &Node) -> Checked<S> {
        self.variable_behind(node)?.map_or_else(|| self.check(node), |variable| self.typed(node, variable))
    }

    pub(super) fn typed(&self, node: &Node, variable: Variable<S::Input>) -> Checked<S> {
        let name = self.source(node);
        let addr = if matches!(node.form, Form::Name(_)) { name.into() } else { format!("&{name}") };
        let fix = format!("load from its address, as in `u64[{addr}]`, or cast that, as in `(struct name *){addr}`");
        let untyped = || mistake(node, format!("`{name}` has no known type; build it with -g, {fix}"));
        Some(variable.binding).filter(|binding| binding.ty.is_some()).ok_or_else(untyped)
    }

    fn place(&self, node: &Node) -> Result<(Space, Variable<S::Input>), Mistake> {
        let range = |addr, size, ty| {
            let binding = Binding { storage: Storage::Memory(self.number(addr)?), ty };
            Ok(Variable { size: Some(size), ..binding.into() })
        };
        let variable = match (&node.form, &node.children[..]) {
            (Form::Call(name), [addr, length]) if matches!(&*name.to_ascii_lowercase(), "bytes" | "phys") => {
                let size = self.number(length)?.folded();
                let size = size.ok_or_else(|| mistake(length, "this length must be a constant".into()))?;
                let space = if name.eq_ignore_ascii_case("phys") { Space::Physical } else { Space::Virtual };
                return Ok((space, range(addr, size, None)?));
            }
            (Form::Index, [base, addr]) if let Some((size, _)) = conversion::<()>(self.source(base)) => {
                range(addr, size as u64, self.scope.type_named(&self.source(base).to_ascii_lowercase(), 0).ok())?
            }
            (Form::Call(name), _) if is_variable(name) => self.chosen_variable(node, name)?,
            _ => self.variable_behind(node)?.map_or_else(|| self.check(node).map(Into::into), Ok)?,
        };
        Ok((Space::Virtual, variable))
    }

    fn address(&self, node: &Node, binding: Binding<S::Input>) -> Result<Expr<S::Input>, Mistake> {
        match binding {
            Binding { storage: Storage::Memory(addr), .. }
            | Binding { storage: Storage::Bits(addr @ Expr::Constant(_)), ty: None } => Ok(addr),
            _ => {
                let why = "is a bit field or is not in memory, so it has no address";
                Err(mistake(node, format!("`{}` {why}", self.source(node))))
            }
        }
    }

    fn size(&self, node: &Node, variable: &Variable<S::Input>) -> Result<u64, Mistake> {
        let described = variable.binding.ty.zip(self.scope.types()).map(|(id, types)| types.describe(id));
        // An array of no stated length, or a struct that is only declared, has no size of its own.
        let described = described.filter(|ty| ty.size > 0 || matches!(ty.shape, Shape::Record(_)));
        let unknown = || mistake(node, format!("the size of `{}` is not known", self.source(node)));
        described.map(|ty| ty.size).or(variable.size).ok_or_else(unknown)
    }

    /// `&node`.
    pub(super) fn address_of(&self, node: &Node) -> Checked<S> {
        // A symbol is its address already, even that of a per-CPU variable.
        if let Form::Name(name) = &node.form
            && let Some(addr @ Binding { storage: Storage::Bits(Expr::Constant(_)), ty: None }) =
                self.scope.resolve(name)
        {
            return Ok(addr);
        }
        Ok(self.address(node, self.place(node)?.1.binding)?.into())
    }

    /// `var(name)`, `this_cpu(name)` or `per_cpu(name, cpu)`.
    fn chosen_variable(&self, node: &Node, function: &str) -> Result<Variable<S::Input>, Mistake> {
        let (named, name, cpu) = match (function, &node.children[..]) {
            ("var" | "this_cpu", [named @ Node { form: Form::Name(name), .. }]) => (named, name, None),
            ("per_cpu", [named @ Node { form: Form::Name(name), .. }, cpu]) => (named, name, Some(self.number(cpu)?)),
            ("per_cpu", _) => return Err(mistake(node, "`per_cpu` takes a variable's name and a CPU's number".into())),
            _ => return Err(mistake(node, format!("`{function}` takes a variable's name"))),
        };
        let offset = (function != "var").then(|| self.scope.per_cpu_offset(cpu));
        let offset = offset.transpose().map_err(|why| mistake(node, why))?;
        let mut variable = self.scope.variable(name).ok_or_else(|| mistake(named, self.scope.unknown(name)))?;
        match (offset, variable.is_per_cpu, &mut variable.binding.storage) {
            (None, Some(true), _) => return self.variable_behind(named).map(|_| variable),
            (None, ..) => {}
            (Some(offset), Some(true) | None, Storage::Memory(addr)) => *addr = offset.offset_by(addr.clone()),
            _ => return Err(mistake(named, format!("`{name}` is not a per-CPU variable"))),
        }
        Ok(variable)
    }

    /// A function that takes a type or a variable.
    pub(super) fn typed_call(&self, node: &Node, name: &str) -> Checked<S> {
        // As with a literal, a comparison with a signed value stays signed.
        let constant = |number: u64| Ok(Expr::Constant(Value::Signed(number as i64)).into());
        match (name, &node.children[..]) {
            ("sizeof", [operand]) => constant(self.size(operand, &self.place(operand)?.1)?),
            ("offsetof", [path]) => constant(self.offset(path)?),
            ("container_of", [pointer, path]) => {
                let start = self.number(pointer)?.offset_by(Expr::number(self.offset(path)?.wrapping_neg()));
                Ok(Binding { storage: Storage::Bits(start), ty: Some(self.type_of(path.root(), 1)?) })
            }
            _ if is_variable(name) => self.typed(node, self.chosen_variable(node, name)?),
            _ => Err(mistake(node, format!("`{name}` takes one type or value"))),
        }
    }

    /// Of a `path` of members and elements that starts at a type.
    fn offset(&self, path: &Node) -> Result<u64, Mistake> {
        let offset = self.address(path, self.check(path)?)?.folded();
        offset
            .ok_or_else(|| mistake(path, "this has no fixed offset: it follows a pointer, or its index varies".into()))
    }

    /// The type that `node` names, with `more` levels of pointers.
    pub(super) fn type_of(&self, node: &Node, more: u8) -> Result<TypeId, Mistake> {
        let Form::Type(name, pointers) = &node.form else { return Err(mistake(node, "expected a type".into())) };
        self.scope.type_named(name, pointers.saturating_add(more)).map_err(|why| mistake(node, why))
    }

    pub(super) fn cast(&self, target: &Node, operand: &Node) -> Checked<S> {
        let (id, number) = (self.type_of(target, 0)?, self.number(operand)?);
        let ty = self.scope.types().map(|types| types.describe(id)).filter(|ty| (1..=8).contains(&ty.size));
        let bits = match ty.map(|ty| ty.shape) {
            Some(Shape::Int(_)) if matches!(self.source(target), "bool" | "_Bool") => {
                number.binary(Binary::NotEqual, Expr::number(0))
            }
            Some(Shape::Int(_) | Shape::Char | Shape::Enum(..) | Shape::Pointer(_)) => number,
            Some(Shape::Float) => number.binary(Binary::Multiply, Expr::Constant(Value::Float(1.0))),
            _ => {
                let name = self.source(target);
                let fix = format!("for what lies at an address, write `*({name} *){}`", self.source(operand));
                return Err(mistake(target, format!("a cast gives a number or a pointer; {fix}")));
            }
        };
        Ok(Binding { storage: Storage::Bits(bits), ty: Some(id) })
    }

    /// A global's bare name is its address, which nobody means as the index into another global.
    pub(super) fn refuse_address_as_index(&self, base: &Node, index: &Node) -> Result<(), Mistake> {
        let is_register =
            |name| matches!(self.scope.resolve(name), Some(Binding { storage: Storage::Bits(Expr::Input(_)), .. }));
        let is_global =
            |node: &Node| matches!(self.variable_behind(node), Ok(Some(it)) if it.is_global && it.binding.ty.is_some());
        if conversion::<()>(self.source(base.root())).is_none()
            && !is_register(self.source(index))
            && is_global(index)
            && is_global(base.root())
        {
            let name = self.source(index);
            return Err(mistake(index, format!("`{name}` alone is that variable's address; write `*{name}`")));
        }
        Ok(())
    }
}

fn is_variable(function: &str) -> bool {
    matches!(function, "var" | "this_cpu" | "per_cpu")
}
