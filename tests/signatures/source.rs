//! A random program as C or as Rust. Its numbers come from a table that the optimiser cannot see through.

use std::fmt::Write;

use crate::model::{CALLS, Function, Kind, Language, Leaf, Linkage, Program, Usage, Value};

pub fn write(program: &Program, language: Language) -> String {
    let numbers = Vec::from_iter(program.numbers.iter().map(|number| format!("{number:#x}"))).join(", ");
    let writer = Writer { program, is_rust: language == Language::Rust };
    let mut text = match language {
        Language::Rust => format!(
            "#![no_std]\n#![no_main]\n#![allow(warnings)]\nuse core::hint::black_box;\n\
             extern \"C\" {{ fn report(id: u32, bits: u64); fn escape(pointer: *const u8); }}\n\
             #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! {{ loop {{}} }}\n\
             static NUMBERS: [u64; {}] = [{numbers}];\n\
             #[inline(never)] fn number(id: usize) -> u64 {{ unsafe {{ NUMBERS.as_ptr().add(id).read_volatile() }} }}\n",
            program.numbers.len()
        ),
        Language::C { .. } => format!(
            "typedef unsigned long long u64;\ntypedef float vector __attribute__((vector_size(16)));\n\
             void report(unsigned id, u64 bits), escape(const void *pointer);\n\
             static volatile u64 numbers[] = {{ {numbers} }};\nu64 pointees[] = {{ {numbers} }};\n"
        ),
    };
    program.functions.iter().enumerate().for_each(|(index, function)| writer.function(index, function, &mut text));
    let calls = String::from_iter((0..program.functions.len()).map(|index| format!("    call{index}();\n")));
    text + if writer.is_rust { "#[no_mangle] unsafe extern \"C\" fn run() {\n" } else { "void run(void) {\n" }
        + &calls
        + "}\n"
}

struct Writer<'p> {
    program: &'p Program,
    is_rust: bool,
}

impl Writer<'_> {
    fn scalar(&self, kind: Kind) -> String {
        match (kind, self.is_rust) {
            (Kind::Int { bits, signed }, true) => format!("{}{bits}", if signed { 'i' } else { 'u' }),
            (Kind::Int { bits, signed }, false) => {
                let name = ["char", "short", "int", "long long"][bits.ilog2() as usize - 3];
                format!("{} {name}", if signed { "signed" } else { "unsigned" })
            }
            (Kind::Float { bits }, true) => format!("f{bits}"),
            (Kind::Float { bits }, false) => if bits == 32 { "float" } else { "double" }.into(),
            (Kind::Bool, is_rust) => if is_rust { "bool" } else { "_Bool" }.into(),
            (Kind::Int128, is_rust) => if is_rust { "u128" } else { "unsigned __int128" }.into(),
            (Kind::Pointer, is_rust) => if is_rust { "&'static u64" } else { "const u64 *" }.into(),
            (Kind::LongDouble, _) => "long double".into(),
            (Kind::Vector, _) => "vector".into(),
            (Kind::Str, _) => "&'static str".into(),
            (Kind::Slice, _) => "&'static [u64]".into(),
            (Kind::Option { bits }, _) => format!("Option<u{bits}>"),
            (Kind::Result { bits }, _) => format!("Result<u{bits}, u{bits}>"),
        }
    }

    /// The value's type, after its definition has been added to `text`.
    fn define(&self, value: &Value, text: &mut String) -> String {
        if !value.is_struct {
            return self.scalar(value.leaves[0].kind);
        }
        let (name, members) =
            (format!("S{}", value.leaves[0].id), value.leaves.iter().map(|leaf| self.scalar(leaf.kind)).enumerate());
        match self.is_rust {
            true => writeln!(
                text,
                "pub struct {name} {{ {}}}",
                String::from_iter(members.map(|(index, ty)| format!("m{index}: {ty}, ")))
            ),
            false => writeln!(
                text,
                "typedef struct {{ {}}} {name};",
                String::from_iter(members.map(|(index, ty)| format!("{ty} m{index}; ")))
            ),
        }
        .unwrap();
        name
    }

    fn leaf(&self, leaf: &Leaf, call: usize, is_constant: bool) -> String {
        let (id, ty) = (leaf.id + call, self.scalar(leaf.kind));
        let known = self.program.numbers[id];
        let hidden = |literal: String| if is_constant { literal } else { format!("black_box({literal})") };
        let number = match (is_constant, self.is_rust) {
            (true, true) => format!("{known}u64"),
            (true, false) => format!("{known}ull"),
            (false, true) => format!("number({id})"),
            (false, false) => format!("numbers[{id}]"),
        };
        match (leaf.kind, self.is_rust) {
            (Kind::Bool, _) => format!("{number} != 0"),
            (Kind::Int128, true) => format!("({number} as u128) << 64 | {number} as u128"),
            (Kind::Int128, false) => format!("({ty}){number} << 64 | {number}"),
            (Kind::Float { .. }, true) => format!("{number} as {ty} + 0.5"),
            (Kind::Float { .. } | Kind::LongDouble, false) => format!("({ty})(int){number} + 0.5f"),
            (Kind::Vector, _) => format!("(vector){{ (int){number} }}"),
            (Kind::Pointer, true) => hidden(format!("&{known}u64")),
            (Kind::Pointer, false) => format!("&pointees[{id}]"),
            (Kind::Str, _) => hidden(format!("\"s{known}\"")),
            (Kind::Slice, _) => hidden(format!("&[0, {known}u64] as &[u64]")),
            (Kind::Option { bits }, _) => {
                format!("match {number} {{ n if n % 3 == 0 => None, n => Some(n as u{bits}) }}")
            }
            (Kind::Result { bits }, _) => {
                format!("match {number} {{ n if n % 3 == 0 => Err(n as u{bits}), n => Ok(n as u{bits}) }}")
            }
            (_, true) => format!("{number} as {ty}"),
            (_, false) => format!("({ty}){number}"),
        }
    }

    fn value(&self, value: &Value, ty: &str, call: usize) -> String {
        let mut leaves = value.leaves.iter().map(|leaf| self.leaf(leaf, call, value.usage == Usage::Constant));
        match (value.is_struct, self.is_rust) {
            (false, _) => leaves.next().unwrap(),
            (true, true) => format!(
                "{ty} {{ {}}}",
                String::from_iter(leaves.enumerate().map(|(index, leaf)| format!("m{index}: {leaf}, ")))
            ),
            (true, false) => format!("({ty}){{ {} }}", Vec::from_iter(leaves).join(", ")),
        }
    }

    /// Statements that report the value `name`, as far as it is read.
    fn reports(&self, value: &Value, name: &str) -> String {
        let report = |(path, leaf): (String, &Leaf)| {
            let path = if value.usage == Usage::Changed { format!("({path} ^ 5)") } else { path };
            let bits = match (leaf.kind, self.is_rust) {
                (Kind::Str, _) => format!("{path}.len() as u64"),
                (Kind::Slice, _) => format!("*{name}.get_unchecked(1)"),
                (Kind::Option { .. }, _) => format!("match {path} {{ Some(n) => n as u64, None => 0 }}"),
                (Kind::Result { .. }, _) => {
                    format!("match {path} {{ Ok(n) => n as u64, Err(n) => black_box(n) as u64 }}")
                }
                (_, true) => format!("{path} as u64"),
                (Kind::Vector, _) => format!("(int){path}[0]"),
                (Kind::Float { .. } | Kind::LongDouble, _) => format!("(int){path}"),
                _ => path,
            };
            format!("    report({}, {bits});\n", leaf.id)
        };
        let before = match (value.usage, self.is_rust) {
            (Usage::Changed, _) => format!("    {name} ^= 5;\n"),
            (Usage::AddressTaken, true) => format!("    escape(&raw const {name} as _);\n"),
            (Usage::AddressTaken, false) => format!("    escape(&{name});\n"),
            _ => String::new(),
        };
        before + &String::from_iter(value.read_paths(name).map(report))
    }

    fn function(&self, index: usize, function: &Function, text: &mut String) {
        let types = Vec::from_iter(function.parameters.iter().map(|value| self.define(value, text)));
        let result = function.result.as_ref().map(|value| (value, self.define(value, text)));
        let declare =
            |(number, ty)| if self.is_rust { format!("mut p{number}: {ty}") } else { format!("{ty} p{number}") };
        let parameters = Vec::from_iter(types.iter().enumerate().map(declare)).join(", ");
        let result_type = result.as_ref().map_or(if self.is_rust { "()" } else { "void" }, |(_, ty)| ty);
        let attribute = function.attribute.map(|name| format!("__attribute__(({name})) ")).unwrap_or_default();
        *text += &match (self.is_rust, function.linkage) {
            (true, linkage) => {
                let inline = if linkage == Linkage::Inline { "always" } else { "never" };
                let exported = if linkage == Linkage::External { "#[no_mangle] pub " } else { "" };
                format!("#[inline({inline})] {exported}unsafe fn f{index}({parameters}) -> {result_type}")
            }
            (false, linkage) => {
                let linkage = [
                    "__attribute__((noinline))",
                    "static __attribute__((noinline))",
                    "static inline __attribute__((always_inline))",
                ][linkage as usize];
                format!(
                    "{linkage} {attribute}{result_type} f{index}({})",
                    if types.is_empty() { "void" } else { &parameters }
                )
            }
        };
        // Each function differs from all others, so that none is folded.
        *text += &format!(" {{\n    report({}, {index});\n", u32::MAX);
        text.extend(
            function.parameters.iter().enumerate().map(|(number, value)| self.reports(value, &format!("p{number}"))),
        );
        text.extend(result.iter().map(|(value, ty)| format!("    return {};\n", self.value(value, ty, 0))));
        *text += &if self.is_rust {
            format!("}}\n#[inline(never)] unsafe fn call{index}() {{\n")
        } else {
            format!("}}\n__attribute__((noinline)) void call{index}(void) {{\n")
        };
        for call in 0..CALLS {
            let arguments =
                Vec::from_iter(function.parameters.iter().zip(&types).map(|(value, ty)| self.value(value, ty, call)));
            let called = format!("f{index}({});\n", arguments.join(", "));
            *text += &match &result {
                Some((value, ty)) => format!(
                    "    {} r{call} = {called}{}",
                    if self.is_rust { "let" } else { ty },
                    self.reports(value, &format!("r{call}"))
                ),
                None => format!("    {called}"),
            };
        }
        *text += "}\n";
    }
}
