//! Planning the probes that name no code: watchpoints, events and tracepoints.

use std::collections::BTreeSet;
use std::sync::Arc;

use iced_x86::Register::{R8, R9, R10, RDI, RDX, RSI};
use wildmatch::WildMatch;

use super::captures::{self, Captures};
use super::point::{Point, Role};
use super::scope::{ARGUMENTS, Input, SiteScope};
use super::source::{Field, Source, WATCH_FIELDS};
use super::stage::Stage;
use super::watch::Watch;
use super::{objects, sites};
use crate::addr::VirtAddr;
use crate::config::{Mechanism, On, Probe, Subject, Text, When};
use crate::error::Result;
use crate::expr::types::{Shape, Types};
use crate::expr::{self, Binding, Compiled, Expr, Place, Space, Storage};
use crate::fields::{Kind, Part, TypeLayout};
use crate::symbols::{Meaning, Program, Site, Tracepoint};
use crate::text;
use crate::value::Value;
use crate::x86::Register;

pub(super) fn check_keys(spec: &Probe, at: &Text) -> Result<()> {
    let is_watch = spec.subject == Subject::Memory;
    let is_system_call = !is_watch && Source::named(&at.text) == Some(Source::SystemCall);
    match (spec.when, spec.mechanism) {
        (when, _) if when != When::Before && !(when == When::Call && is_system_call) => Err(at.error(match is_watch {
            true => "a watchpoint has no `when`; choose its accesses with `on`",
            false => "an event has no `when`, but for when = \"call\" on `syscall`",
        })),
        (_, Mechanism::Hardware) if is_watch => {
            Err(at.error("a debug register would miss writes through other mappings; leave out `mechanism`"))
        }
        (_, Mechanism::Hardware | Mechanism::Jump) => Err(at.error("this probe needs an exit; leave out `mechanism`")),
        _ => Ok(()),
    }
}

pub(super) fn points(spec: &Probe, common: &[Text], program: &Program) -> Result<Vec<Point>> {
    let (at, planner) = (&spec.at[0], Subjects { spec, common, program });
    if spec.subject == Subject::Memory {
        return Ok(vec![planner.watch(&objects::split_watched(at).map_or_else(|| at.clone(), |(_, rest)| rest))?]);
    } else if let Some(glob) = tracepoint_glob(spec) {
        return planner.tracepoints(glob);
    }
    let Some(source) = Source::named(&at.text) else {
        let known = Vec::from_iter(Source::NAMES.iter().map(|(name, _)| *name).chain(["tracepoint:NAME"]));
        let nearest = text::suggestion(&at.text, &known);
        return Err(at.error(format_args!("unknown event `{}`{nearest} There are: {}", at.text, known.join(", "))));
    };
    Ok(vec![planner.event(source)?])
}

/// What a user must know to read the probe's hits.
pub(super) fn notes(spec: &Probe, program: &Program) -> Vec<String> {
    let all = tracepoint_glob(spec).map(|glob| tracepoints(glob, program)).unwrap_or_default();
    let asked = BTreeSet::from_iter(all.iter().filter(|it| it.call.is_none()).map(|it| it.name.as_str()));
    let names = Vec::from_iter(asked).join(", ");
    let note = format!("some code reaches these tracepoints only while the guest has them on: {names}");
    Vec::from_iter((!names.is_empty()).then_some(note))
}

fn tracepoint_glob(spec: &Probe) -> Option<&str> {
    let (kind, name) = spec.at[0].text.split_once(':').filter(|_| spec.subject == Subject::Event)?;
    // perf and ftrace put the subsystem first.
    kind.trim().eq_ignore_ascii_case("tracepoint").then(|| name.rsplit([':', '/']).next().unwrap_or(name).trim())
}

fn tracepoints(glob: &str, program: &Program) -> Vec<Tracepoint> {
    let pattern = WildMatch::new(glob);
    program.tracepoints(|name| pattern.matches(name))
}

fn input(index: usize, field: Field) -> Expr<Input> {
    Expr::Input(if field.is_text { Input::Text(index) } else { Input::Number(index) })
}

fn untyped(expr: Expr<Input>) -> Compiled<Input> {
    Compiled { expr, type_name: None, layout: None }
}

/// So that a reader names the variable that it points into.
fn as_pointer(compiled: Compiled<Input>) -> Compiled<Input> {
    Compiled { layout: Some(TypeLayout { parts: vec![Part { size: 8, kind: Kind::Pointer }] }.into()), ..compiled }
}

struct Subjects<'a> {
    spec: &'a Probe,
    common: &'a [Text],
    program: &'a Program,
}

impl Subjects<'_> {
    fn point(&self, addr: VirtAddr, role: Role, captures: Captures) -> Point {
        let point = Point::new(self.program, addr, role, self.spec.when, captures.into());
        Point { jump: Err("it needs a stopped vCPU"), ..point }
    }

    /// The probe's own captures and condition, which may use `fields` and `more` names.
    fn compile(&self, stage: Stage, fields: &[Field], more: Vec<(&'static str, Binding<Input>)>) -> Result<Captures> {
        let nowhere = Site::new(VirtAddr(0));
        let mut scope = SiteScope::new(self.program, &nowhere, None, stage, self.spec.when);
        let named = fields.iter().enumerate().map(|(index, field)| (field.name, input(index, *field).into()));
        scope.own_names = named.chain(more).collect();
        let spec = self.spec;
        for capture in
            [&spec.capture, &spec.capture_entry, &spec.capture_return].into_iter().flatten().chain(self.common)
        {
            let (name, start) = captures::split_name(&capture.text);
            if start > 0 && scope.own_names.iter().any(|(own, _)| *own == name && !ARGUMENTS.contains(own)) {
                return Err(capture.error(format_args!("this probe has a value `{name}` already; choose another name")));
            }
        }
        Captures::compile(spec, self.common, stage, &scope)
    }

    fn event(&self, source: Source) -> Result<Point> {
        let captures = |stage| {
            let registers =
                [RDI, RSI, RDX, R10, R8, R9].map(|it| Expr::Input(Input::AtEntry(Register::General(it))).into());
            let arguments = ARGUMENTS.into_iter().zip(registers).filter(|_| source == Source::SystemCall);
            let fields = source.fields(stage == Stage::Return);
            let own = fields
                .iter()
                .enumerate()
                .map(|(index, it)| (it.name.into(), untyped(input(index, *it)), it.is_optional));
            self.compile(stage, &fields, arguments.collect()).map(|captures| captures.after(own))
        };
        let at_return = (self.spec.when == When::Call).then(|| captures(Stage::Return)).transpose()?;
        Ok(self.point(VirtAddr(0), Role::Event(source, at_return.map(Arc::new)), captures(Stage::Entry)?))
    }

    fn place(&self, text: &Text, site: &Site) -> Result<Place<Input>> {
        let signature = (site.addr.0 != 0).then(|| self.program.signature_at(site)).flatten();
        let scope = SiteScope::new(self.program, site, signature, Stage::Instruction, When::Before);
        expr::compile_place(&text.text, &scope).map_err(|mistake| text.error_at(mistake.span, &mistake.message))
    }

    fn watch(&self, text: &Text) -> Result<Point> {
        let triggers = sites::of_arm_at(self.spec, self.program)?;
        let nowhere = Site::new(VirtAddr(0));
        let first = triggers.first().unwrap_or(&nowhere);
        let Place { space, address, size, ty } = self.place(text, first)?;
        let mut watch = Watch { space, size, addresses: vec![(first.addr, address)] };
        for site in triggers.iter().skip(1) {
            watch.addresses.push((site.addr, self.place(text, site)?.address));
        }

        let [address, length, device, changed] = [0, 1, 2, 3].map(|index| input(index, WATCH_FIELDS[index]));
        let [old, new] = Watch::OLD_AND_NEW.map(|start| match ty.filter(|_| watch.is_shown_whole()) {
            Some(ty) => Binding { storage: Storage::Memory(Expr::number(start)), ty: Some(ty) },
            None => {
                let length = if watch.is_shown_whole() { Expr::number(size) } else { length.clone() };
                Expr::Bytes(Space::Virtual, Box::new([Expr::number(start), length])).into()
            }
        });
        let address = if space == Space::Virtual { as_pointer(untyped(address)) } else { untyped(address) };
        let own = [
            ("address", address, false),
            ("size", untyped(length), false),
            ("old", self.shown(&old), false),
            ("new", self.shown(&new), false),
            ("device", untyped(device), true),
        ];
        let captures = self.compile(Stage::Instruction, &WATCH_FIELDS[..3], vec![("old", old), ("new", new)])?;
        let captures = captures.guarded((self.spec.on == Some(On::Change)).then_some(changed));
        let captures = captures.after(own.map(|(name, compiled, is_optional)| (name.into(), compiled, is_optional)));
        Ok(self.point(VirtAddr(0), Role::Watch(watch.into()), captures))
    }

    /// As a capture shows it, but for a `char *`: the text that it used to point to may be gone.
    fn shown(&self, value: &Binding<Input>) -> Compiled<Input> {
        let (types, compiled) = (Some(self.program as &dyn Types), value.finish(Some(self.program)));
        match value.ty.map(|ty| self.program.describe(ty).shape) {
            Some(Shape::Pointer(_)) => as_pointer(Compiled { expr: value.value(types), ..compiled }),
            _ => compiled,
        }
    }

    fn tracepoints(&self, glob: &str) -> Result<Vec<Point>> {
        let (at, program) = (&self.spec.at[0], self.program);
        let found = Vec::from_iter(tracepoints(glob, program).into_iter().filter(|it| it.call.is_some()));
        if !program.is_linux() {
            return Err(at.error("only Linux has tracepoints"));
        } else if program.tracepoint_names().is_empty() {
            return Err(
                at.error("this kernel's tracepoints cannot be found without CONFIG_KALLSYMS_ALL and CONFIG_JUMP_LABEL")
            );
        } else if found.is_empty() {
            let nearest = text::suggestion(glob, program.tracepoint_names());
            return Err(at.error(format_args!("the kernel's own code has no tracepoint `{glob}`{nearest}")));
        }
        found.into_iter().map(|tracepoint| self.tracepoint(tracepoint)).collect()
    }

    fn tracepoint(&self, tracepoint: Tracepoint) -> Result<Point> {
        let callee = Site { meaning: Meaning::Function, ..Site::new(tracepoint.iterator) };
        let signature = self.program.signature_at(&callee);
        let mut scope = SiteScope::new(self.program, &callee, signature, Stage::Entry, When::Before);
        let name = Expr::Constant(Value::Text(tracepoint.name.clone()));
        scope.own_names = vec![("tracepoint", name.clone().into())];
        // The first is a callback's own data.
        let own = [("tracepoint".into(), untyped(name))].into_iter().chain(scope.arguments().into_iter().skip(1));
        let captures = Captures::compile(self.spec, self.common, Stage::Entry, &scope)?;
        let captures = captures.after(own.map(|(name, compiled)| (name, compiled, false)));
        Ok(self.point(tracepoint.site, Role::Tracepoint(tracepoint.into()), captures))
    }
}
