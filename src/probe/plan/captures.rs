//! A probe's condition and captures, compiled for one place.

use std::sync::OnceLock;

use super::scope::{Input, SiteScope};
use super::stage::{Kept, Stage};
use crate::config::{Probe, Text, When};
use crate::error::Result;
use crate::expr::{self, Binary, Compiled, Expr};
use crate::recording::FieldId;
use crate::x86::Register;

const MAX_CAPTURES: usize = 64;
const MAX_NAME: usize = 256;

#[derive(Default)]
pub(crate) struct Captures {
    pub condition: Option<Expr<Input>>,
    pub values: Vec<Capture>,
    pub kept: Kept,
}

pub(crate) struct Capture {
    pub name: String,
    pub compiled: Compiled<Input>,
    /// A record leaves it out where it is empty or unavailable, since it does not apply then.
    pub is_optional: bool,
    /// Set once there is a recording.
    pub field: OnceLock<FieldId>,
}

impl Captures {
    pub(super) fn compile(spec: &Probe, common: &[Text], stage: Stage, scope: &SiteScope) -> Result<Self> {
        let own: [&[Text]; 2] = match stage {
            Stage::Entry if spec.when == When::Call => [&spec.capture_entry, &spec.capture],
            Stage::Entry if !spec.capture_entry.is_empty() => [&spec.capture_entry, &[]],
            Stage::Return | Stage::TailCall => [&spec.capture_return, &[]],
            _ => [&spec.capture, &[]],
        };
        let compile = |text: &Text, start: usize| {
            expr::compile(&text.text[start..], scope).map_err(|mistake| {
                text.error_at(start + mistake.span.start..start + mistake.span.end, &mistake.message)
            })
        };
        // A call's entry decides for its return too, so that pairs stay whole.
        let condition = spec.condition.as_ref().filter(|_| (stage, spec.when) != (Stage::Return, When::Call));
        let condition = condition.map(|text| compile(text, 0)).transpose()?.map(|compiled| compiled.expr);
        let mut captures = Self { condition, ..Self::default() };
        let mut written: Vec<(String, &str)> = Vec::new();
        for (index, text) in own.into_iter().flatten().chain(common).enumerate() {
            let (name, start) = split_name(&text.text);
            let source = text.text[start..].trim();
            if index >= MAX_CAPTURES {
                return Err(text.error(format_args!("a record may have at most {MAX_CAPTURES} captures")));
            } else if name.len() > MAX_NAME {
                compile(text, start)?;
                let why = format!("a capture's name may have at most {MAX_NAME} bytes; put a short `name=` before it");
                return Err(text.error(why));
            }
            match written.iter().find(|(known, _)| *known == name) {
                Some((_, known)) if known.eq_ignore_ascii_case(source) => continue,
                Some(_) => {
                    return Err(text.error(format_args!("two different captures are called `{name}`; rename one")));
                }
                None => written.push((name.clone(), source)),
            }
            match text.text.as_str() {
                "args" => scope.arguments().into_iter().for_each(|(name, compiled)| captures.add(name, compiled)),
                "retval" if scope.returns_nothing() => {}
                _ => captures.add(name, compile(text, start)?),
            }
        }
        Ok(Self { kept: scope.kept.get(), ..captures })
    }

    /// The condition and the values.
    pub(super) fn exprs(&self) -> impl Iterator<Item = &Expr<Input>> {
        self.condition.iter().chain(self.values.iter().map(|capture| &capture.compiled.expr))
    }

    /// The same, for hits at which `guard` holds too.
    pub(super) fn guarded(self, guard: Option<Expr<Input>>) -> Self {
        let condition = guard.into_iter().chain(self.condition).reduce(|guard, own| guard.binary(Binary::And, own));
        Self { condition, ..self }
    }

    /// The same, after the `own` values of a watchpoint or an event, each with whether it is optional.
    pub(super) fn after(mut self, own: impl IntoIterator<Item = (String, Compiled<Input>, bool)>) -> Self {
        let own = own.into_iter().filter(|(name, ..)| self.values.iter().all(|capture| capture.name != *name));
        let own =
            own.map(|(name, compiled, is_optional)| Capture { name, compiled, is_optional, field: OnceLock::new() });
        self.values.splice(..0, Vec::from_iter(own));
        self
    }

    /// A parameter may be captured both by `args` and by name; the later, more particular capture wins.
    pub fn add(&mut self, name: String, compiled: Compiled<Input>) {
        self.values.retain(|capture| capture.name != name);
        self.values.push(Capture { name, compiled, is_optional: false, field: OnceLock::new() });
    }
}

/// A capture's name, and where its expression starts.
pub(super) fn split_name(text: &str) -> (String, usize) {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    match text.split_once('=') {
        Some((name, rest)) if is_name(name.trim()) && !rest.starts_with('=') => (name.trim().into(), name.len() + 1),
        _ => {
            let bare = text.trim_start_matches(['$', '%']);
            (if Register::named(bare).is_some() { bare.to_ascii_lowercase() } else { text.into() }, 0)
        }
    }
}
