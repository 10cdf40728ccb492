//! Resolving names and types, so that every mistake shows before the guest boots.

use super::binding::{Binding, Compiled};
use super::scope::Scope;
use super::syntax::{self, Form, Node};
use super::types::{Shape, members};
use super::{Binary, DEFAULT_STRING, Expr, Int, MAX_CAPTURE, Mistake, Space, Storage};
use crate::text;
use crate::value::Value;

/// The most operations in one expression. A Rust variant or `per_cpu` repeats its operand, which can multiply.
const MAX_SIZE: usize = 1 << 17;

pub(crate) fn compile<S: Scope>(text: &str, scope: &S) -> Result<Compiled<S::Input>, Mistake> {
    let checker = Checker { text, scope };
    Ok(checker.check(&checker.parse()?)?.finish(scope.types()))
}

/// `u8` to `i64`, `f32` and `f64`, as a function from bits to a value, with its size in bytes.
pub(super) fn conversion<I>(name: &str) -> Option<(usize, impl FnOnce(Expr<I>) -> Expr<I> + use<I>)> {
    let (kind, bits) = name.split_at_checked(1)?;
    let (kind, bits) = (kind.as_bytes()[0].to_ascii_lowercase(), bits.parse::<u32>().ok()?);
    let convert = move |operand: Expr<I>| match kind {
        b'f' => Expr::Float(bits, operand.into()),
        _ => Expr::Cast(Int { bits, signed: kind == b'i' }, operand.into()),
    };
    matches!((kind, bits), (b'u' | b'i', 8 | 16 | 32 | 64) | (b'f', 32 | 64)).then_some((bits as usize / 8, convert))
}

const CONVERSIONS: [&str; 10] = ["u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f32", "f64"];

/// The functions that take a type or a variable, and not just its value.
const TYPED_FUNCTIONS: [&str; 6] = ["sizeof", "offsetof", "container_of", "var", "this_cpu", "per_cpu"];

pub(super) struct Checker<'a, S> {
    pub text: &'a str,
    pub scope: &'a S,
}

pub(super) type Checked<S> = Result<Binding<<S as Scope>::Input>, Mistake>;

pub(super) fn mistake(node: &Node, message: String) -> Mistake {
    Mistake { message, span: node.span.clone() }
}

impl<S: Scope> Checker<'_, S> {
    pub(super) fn parse(&self) -> Result<Node, Mistake> {
        let scope = self.scope;
        syntax::parse(self.text, &|name| scope.resolve(name).is_none() && scope.type_named(name, 0).is_ok())
    }

    pub(super) fn source(&self, node: &Node) -> &str {
        &self.text[node.span.clone()]
    }

    fn value(&self, node: &Node) -> Result<Expr<S::Input>, Mistake> {
        Ok(self.check(node)?.value(self.scope.types()))
    }

    pub(super) fn number(&self, node: &Node) -> Result<Expr<S::Input>, Mistake> {
        let expr = self.value(node)?;
        if matches!(expr, Expr::Constant(Value::Text(_)) | Expr::Bytes(..) | Expr::String(_)) {
            let why = "strings and bytes can only be compared with `==` and `!=`";
            return Err(mistake(node, format!("`{}` is not a number; {why}", self.source(node))));
        }
        Ok(expr)
    }

    pub(super) fn check(&self, node: &Node) -> Checked<S> {
        let binding = self.check_form(node)?;
        if binding.storage.size() > MAX_SIZE {
            return Err(mistake(node, format!("this takes more than {MAX_SIZE} operations; follow fewer members")));
        }
        Ok(binding)
    }

    fn check_form(&self, node: &Node) -> Checked<S> {
        let text = match &node.form {
            Form::Literal(value) => return Ok(Expr::Constant(value.clone()).into()),
            Form::Name(name) => name,
            _ => self.source(node),
        };
        if let Some(binding) = (!matches!(node.form, Form::Type(..))).then(|| self.scope.resolve(text)).flatten() {
            return Ok(binding);
        }
        let is_cast = matches!(&node.form, Form::Call(name) if conversion::<()>(name).is_some());
        let reads_memory = matches!(
            node.form,
            Form::Index | Form::Member(_) | Form::Dereference | Form::AddressOf | Form::Call(_) | Form::Cast
        );
        match (&node.form, &node.children[..]) {
            _ if reads_memory && !is_cast && !S::HAS_MEMORY => Err(mistake(node, self.scope.unknown(text))),
            (Form::Unary(operator), [operand]) => Ok(Expr::Unary(*operator, self.number(operand)?.into()).into()),
            (Form::Binary(operator), [left, right]) => self.binary(*operator, left, right),
            (Form::Choice, [condition, then, otherwise]) => {
                Ok(self.number(condition)?.choose(self.value(then)?, self.value(otherwise)?).into())
            }
            (Form::Call(name), _) if TYPED_FUNCTIONS.contains(&name.as_str()) => self.typed_call(node, name),
            (Form::Call(name), arguments) => Ok(self.call(node, name, arguments)?.into()),
            (Form::Index, [base, index]) => {
                self.refuse_address_as_index(base, index)?;
                self.index(base, self.number(index)?)
            }
            (Form::Dereference, [pointer]) => match self.variable_behind(pointer)? {
                Some(variable) if variable.is_global => self.typed(pointer, variable),
                _ => self.index(pointer, Expr::number(0)),
            },
            (Form::Member(name), [base]) => self.member(node, base, name),
            (Form::AddressOf, [operand]) => self.address_of(operand),
            (Form::Cast, [target, operand]) => self.cast(target, operand),
            // Members of a value at address 0 have their offsets as addresses.
            (Form::Type(..), _) => {
                Ok(Binding { storage: Storage::Memory(Expr::number(0)), ty: Some(self.type_of(node, 0)?) })
            }
            _ => Err(mistake(node, self.scope.unknown(text))),
        }
    }

    fn binary(&self, operator: Binary, left: &Node, right: &Node) -> Checked<S> {
        if !matches!(operator, Binary::Equal | Binary::NotEqual) {
            return Ok(self.number(left)?.binary(operator, self.number(right)?).into());
        }
        // Beside a string, a `char *` is its text; beside anything else, its address.
        let side = |node: &Node, other: &Node| match other.form {
            Form::Literal(Value::Text(_)) => Ok(self.check(node)?.finish(self.scope.types()).expr),
            _ => self.value(node),
        };
        let sides = [side(left, right)?, side(right, left)?];
        let is_text = |expr: &&Expr<_>| {
            matches!(
                expr,
                Expr::Constant(Value::Text(_) | Value::Fault(_))
                    | Expr::String(_)
                    | Expr::Text(_)
                    | Expr::Bytes(..)
                    | Expr::Join(..)
                    | Expr::Enum(..)
                    | Expr::Variant(..)
                    | Expr::Choice(_)
            ) || matches!(expr, Expr::Input(input) if S::is_text(input))
        };
        let has_literal = [left, right].into_iter().find(|node| matches!(node.form, Form::Literal(Value::Text(_))));
        if let [Expr::Enum(names, _), Expr::Constant(Value::Text(name))]
        | [Expr::Constant(Value::Text(name)), Expr::Enum(names, _)] = &sides
            && names.iter().all(|(_, known)| known != name)
        {
            let nearest = text::suggestion(name, names.iter().map(|(_, known)| known));
            return Err(mistake(has_literal.unwrap_or(right), format!("the enum has no `{name}`{nearest}")));
        }
        match has_literal {
            Some(literal) if S::HAS_MEMORY && sides.iter().filter(is_text).count() < 2 => {
                Err(mistake(literal, "a number is never equal to a string; read the string with `str(addr)`".into()))
            }
            _ => Ok(Expr::Binary(operator, sides.into()).into()),
        }
    }

    fn call(&self, node: &Node, name: &str, arguments: &[Node]) -> Result<Expr<S::Input>, Mistake> {
        let range = |addr: &Node, length: &Node| match self.number(length)? {
            Expr::Constant(size) if size.as_u64().is_none_or(|size| size > MAX_CAPTURE as u64) => {
                Err(mistake(length, format!("one capture may take at most {MAX_CAPTURE} bytes")))
            }
            length => Ok(Box::new([self.number(addr)?, length])),
        };
        match (name.to_ascii_lowercase().as_str(), conversion(name), arguments) {
            ("bytes", _, [addr, length]) => Ok(Expr::Bytes(Space::Virtual, range(addr, length)?)),
            ("phys", _, [addr, length]) => Ok(Expr::Bytes(Space::Physical, range(addr, length)?)),
            ("str", _, [addr, length]) => Ok(Expr::String(range(addr, length)?)),
            ("str", _, [addr]) => Ok(Expr::String(Box::new([self.number(addr)?, Expr::number(DEFAULT_STRING as u64)]))),
            (_, Some((_, convert)), [operand]) => Ok(convert(self.value(operand)?)),
            ("bytes" | "phys" | "str", ..) => Err(mistake(node, format!("`{name}` takes an address and a length"))),
            (_, Some(_), _) => Err(mistake(node, format!("`{name}` takes one value"))),
            _ => {
                let known = ["bytes", "phys", "str"].into_iter().chain(CONVERSIONS).chain(TYPED_FUNCTIONS);
                Err(mistake(node, format!("unknown function `{name}`{}", text::suggestion(name, known))))
            }
        }
    }

    fn index(&self, base: &Node, index: Expr<S::Input>) -> Checked<S> {
        let name = self.source(base);
        if let Some((size, convert)) = conversion(name) {
            return Ok(convert(Expr::Load(size, index.into())).into());
        }
        let is_like_conversion = name.get(1..).is_some_and(|bits| bits.parse::<u32>().is_ok()) || name.contains("int");
        let binding = self.operand(base).map_err(|unknown| match base.form {
            Form::Name(_)
                if is_like_conversion
                    && name.ends_with(|c: char| c.is_ascii_digit())
                    && self.scope.resolve(name).is_none() =>
            {
                mistake(base, format!("unknown type `{name}`{}", text::suggestion(name, CONVERSIONS)))
            }
            _ => unknown,
        })?;
        let untyped =
            || mistake(base, format!("`{name}` has no type to point to; say what to load, as in `u64[{name}]`"));
        let (id, types) = binding.ty.zip(self.scope.types()).ok_or_else(untyped)?;
        let pointer = binding.slice(types).map_or_else(|| binding.clone(), |(start, _)| start);
        let (element, first) = match types.describe(pointer.ty.unwrap_or(id)).shape {
            Shape::Pointer(Some(element)) => (element, Storage::Memory(pointer.value(Some(types)))),
            Shape::Array(element) => (element, binding.storage),
            _ => return Err(untyped()),
        };
        let stride = types.describe(element).size;
        let storage = match (first, index) {
            (Storage::Memory(addr), index) => Storage::Memory(addr.offset_by(match index.folded() {
                Some(index) => Expr::number(index.wrapping_mul(stride)),
                None => index.binary(Binary::Multiply, Expr::number(stride)),
            })),
            (first, Expr::Constant(index)) => {
                let offset = index.as_u64().and_then(|index| index.checked_mul(stride));
                let within = offset.filter(|offset| *offset < types.describe(id).size);
                within.map_or(Storage::UNAVAILABLE, |offset| first.at(offset))
            }
            // No address leads into registers.
            _ => Storage::UNAVAILABLE,
        };
        Ok(Binding { storage, ty: Some(element) })
    }

    fn member(&self, node: &Node, base: &Node, name: &str) -> Checked<S> {
        let mut record = self.operand(base)?;
        let Some((mut id, types)) = record.ty.zip(self.scope.types()) else {
            let base = self.source(base);
            let fix =
                format!("cast it, as in `((struct name *){base})->{name}`, or load from it, as in `u64[{base} + 8]`");
            return Err(mistake(node, format!("`{base}` has no known type; {fix}")));
        };
        if let Some(target) = types.describe(id).shape.target() {
            (record, id) = (Binding { storage: Storage::Memory(record.value(Some(types))), ty: Some(target) }, target);
        }
        let variants = if let Shape::Variants(variants) = types.describe(id).shape { Some(variants) } else { None };
        let members = match &variants {
            Some(variants) => variants.all.iter().map(|variant| variant.data.clone()).collect(),
            None => members(types, id),
        };
        match (members.iter().position(|member| member.name == name), variants) {
            (Some(index), Some(variants)) => Ok(record.variant(&variants, index, types)),
            (Some(index), None) => Ok(record.member(&members[index], types)),
            (None, _) => {
                const MAX_LISTED: usize = 24;
                let nearest = text::suggestion(name, members.iter().map(|member| &member.name));
                let listed = Vec::from_iter(members.iter().take(MAX_LISTED).map(|it| it.name.as_str())).join(", ");
                let more = if members.len() > MAX_LISTED { ", ..." } else { "" };
                let record = types.name(id);
                Err(mistake(node, format!("`{record}` has no member `{name}`{nearest} It has: {listed}{more}")))
            }
        }
    }
}
