//! Expressions over records, for `--where` and `--by`.
//!
//! The HTML page has the same language in `export/html/language/`, and a test compares the two.

use crate::error::{Error, Result};
use crate::expr::types::Types;
use crate::expr::{self, Binding, ColumnKind, Env, Expr, Scope, Space};
use crate::fields::Slot;
use crate::recording::{Catalog, Column, Detail, Entry, FieldId, Group, Numbers, Phase, Place, Row, Site, Table, Task};
use crate::report::names::is_named;
use crate::text;
use crate::value::{Fault, FaultKind, Value};
use crate::x86::Register;

pub(in crate::report) struct Query<'a> {
    catalog: &'a Catalog,
    pub(super) expr: Expr<Input>,
}

type Getter = fn(&Subject) -> Option<Value>;

/// What a name stands for: the first of `captured` that the record or its entry has, else the record's own `field`.
#[derive(Clone, PartialEq)]
pub(super) struct Input {
    /// Each with the part of it that is meant, unless that is the whole.
    pub captured: Vec<(FieldId, Option<Slot>)>,
    /// An index into [`FIELDS`].
    field: Option<usize>,
}

/// The record that an expression looks at.
#[derive(Clone, Copy)]
pub(in crate::report) struct Subject<'a> {
    catalog: &'a Catalog,
    pub entry: &'a Entry,
    pub site: &'a Site,
    /// The entry whose values it sees too.
    entered: Option<&'a Entry>,
}

impl Input {
    pub fn field_name(&self) -> Option<&'static str> {
        self.field.map(|index| FIELDS[index].0)
    }

    /// Its value among those of `row`.
    pub fn value_in(&self, row: &Row, catalog: &Catalog) -> Option<Result<Value, Fault>> {
        let wanted = |id: &FieldId| self.captured.iter().find(|(known, _)| known == id);
        Some(match row.values.iter().find_map(|(id, value)| Some((wanted(id)?, value)))? {
            (_, Value::Fault(fault)) => Err(*fault),
            ((_, None), value) => Ok(value.clone()),
            ((id, slot), value) => catalog.layouts[id].select(value, *slot).ok_or(FaultKind::Unavailable.into()),
        })
    }

    /// The value of its field.
    pub fn field_of(&self, subject: &Subject<'_>) -> Option<Value> {
        FIELDS[self.field?].1(subject)
    }
}

impl<'a> Subject<'a> {
    /// A return comes with its entry, if the cursor has paired them.
    pub fn new(catalog: &'a Catalog, entry: &'a Entry, site: &'a Site) -> Self {
        Self { catalog, entry, site, entered: entry.entered.as_deref() }
    }

    /// A return that comes with its entry, as the two would be by themselves: the entry, and the return.
    pub fn apart(self) -> Option<[Self; 2]> {
        let entered = self.entered?;
        Some([
            Self::new(self.catalog, entered, self.catalog.sites.get(&entered.row.site)?),
            Self { entered: None, ..self },
        ])
    }

    fn place(&self) -> Option<&Place> {
        self.catalog.place(self.entry.row.place).map(|place| &**place)
    }
}

const FIELDS: &[(&str, Getter)] = &[
    ("seq", |it| Some(it.entry.seq.into())),
    ("time_ns", |it| Some(it.entry.time_ns.into())),
    ("vcpu", |it| Some(Value::Unsigned(it.entry.row.vcpu.into()))),
    ("module", |it| Some(it.catalog.probe_of(it.site).module.as_str().into())),
    ("probe", |it| Some(it.catalog.probe_of(it.site).name.as_str().into())),
    ("phase", |it| Some(it.site.phase.name().into())),
    ("addr", |it| Some(it.entry.row.addr.0.into())),
    ("symbol", |it| Some(it.place()?.symbol.as_str().into())),
    ("function", |it| Some(it.place()?.function.as_str().into())),
    ("file", |it| Some(it.place()?.position().0?.into())),
    ("line", |it| Some(Value::Unsigned(it.place()?.position().1?.into()))),
    ("id", |it| Some(it.entry.row.id()?.into())),
    ("parent", |it| Some(it.entry.row.parent()?.into())),
    ("depth", |it| Some(Value::Unsigned(it.entry.row.depth()?.into()))),
    ("caller", |it| Some(it.catalog.place(it.entry.row.caller()?.1)?.function.as_str().into())),
    ("duration_ns", |it| Some(it.entry.row.duration_ns()?.into())),
    ("overhead_ns", |it| Some(it.entry.row.overhead_ns()?.into())),
    ("net_ns", |it| Some(it.entry.row.net_ns()?.into())),
    ("never_returned", |it| Some(Value::Unsigned(it.catalog.never_returned(&it.entry.row, it.site).into()))),
    ("tracing_stopped", |it| Some(Value::Unsigned(it.catalog.tracing_stopped(&it.entry.row, it.site).into()))),
    ("stack_cut", |it| Some(Value::Unsigned(it.entry.row.stack_is_cut().into()))),
    ("pid", |it| Some(Value::Unsigned(it.entry.row.task()?.pid.into()))),
    ("tid", |it| Some(Value::Unsigned(it.entry.row.task()?.tid.into()))),
    ("comm", |it| Some(it.entry.row.task()?.comm.as_str().into())),
    ("range", |it| Some(it.entry.row.range()?.into())),
    ("correlation", |it| Some(it.entry.row.correlation()?.into())),
    ("error", |it| Some(it.entry.row.error()?.into())),
];

/// The fields that every record has. A captured value of the same name needs [`VALUES_PREFIX`].
const CONSTANT_FIELDS: usize = 7;
const VALUES_PREFIX: &str = "values.";

/// The names of a record's own fields, and how many at the start no captured value can hide.
pub(in crate::report) fn field_names() -> (Vec<&'static str>, usize) {
    (FIELDS.iter().map(|(name, _)| *name).collect(), CONSTANT_FIELDS)
}

impl<'a> Query<'a> {
    pub fn new(catalog: &'a Catalog, text: &str) -> Result<Self> {
        let names = Names::new(catalog);
        // A capture's name need not be an expression.
        if let Some(expr @ Expr::Input(_)) = names.resolve(text).map(|binding| binding.value(None)) {
            return Ok(Self { catalog, expr });
        }
        match expr::compile(text, &names) {
            Ok(compiled) => Ok(Self { catalog, expr: compiled.expr }),
            Err(mistake) => Err(Error::new(format!("in `{text}`: {}", mistake.message))),
        }
    }

    pub fn holds(&self, subject: &Subject<'_>) -> bool {
        self.expr.holds(subject) == Ok(true)
    }

    /// Another over the same recording.
    pub(super) fn with(&self, expr: Expr<Input>) -> Self {
        Self { catalog: self.catalog, expr }
    }

    pub fn names_values(&self) -> bool {
        self.expr.inputs().iter().any(|input| !input.captured.is_empty())
    }

    /// Whether it names a value that the return `subject` has from its entry alone.
    pub(super) fn borrows(&self, subject: &Subject<'_>) -> bool {
        let has = |entry: &Entry, input: &Input| input.value_in(&entry.row, self.catalog).is_some();
        let is_borrowed =
            |input: &&Input| !has(subject.entry, input) && subject.entered.is_some_and(|it| has(it, input));
        self.expr.inputs().iter().any(is_borrowed)
    }

    /// Whether it holds for whatever `task` does. `None` unless it is about tasks alone.
    pub(super) fn holds_for_task(&self, task: Option<&Task>) -> Option<bool> {
        let is_of_task =
            |input: &&Input| input.captured.is_empty() && matches!(input.field_name(), Some("pid" | "tid" | "comm"));
        let inputs = self.expr.inputs();
        (!inputs.is_empty() && inputs.iter().all(is_of_task)).then(|| {
            let mut entry = Entry::default();
            entry.row.details.extend(task.cloned().map(Detail::Task));
            let site = Site { probe: Default::default(), addr: entry.row.addr, place: None, phase: Phase::Before };
            self.holds(&Subject::new(self.catalog, &entry, &site))
        })
    }

    /// As [`Self::holds`], with 1 or 0 for each row of `group`. `None` unless it is about captured integers alone.
    pub fn holds_for_group(&self, table: &Table<'_>, group: &Group<'_>, out: &mut Numbers) -> Option<()> {
        let inputs = |input: &Input, out: &mut Numbers| {
            let is_whole = input.captured.iter().all(|(_, part)| part.is_none());
            match table.column(|id| input.captured.iter().any(|(known, _)| *known == id)) {
                Column::Integer { index, is_signed } if is_whole => {
                    group.unpack(index, out);
                    Some(ColumnKind::of_integer(is_signed))
                }
                Column::Missing if input.field.is_none() => Some(ColumnKind::Missing),
                _ => None,
            }
        };
        self.expr.holds_for_columns(&inputs, out)
    }

    pub fn evaluate(&self, subject: &Subject<'_>) -> Result<Value, Fault> {
        self.expr.evaluate(subject)
    }
}

impl Env<Input> for Subject<'_> {
    const LENIENT: bool = true;

    fn input(&self, input: &Input) -> Result<Value, Fault> {
        let captured = |entry: &Entry| input.value_in(&entry.row, self.catalog);
        let captured = captured(self.entry).or_else(|| captured(self.entered?));
        captured.unwrap_or_else(|| input.field_of(self).ok_or(FaultKind::Unavailable.into()))
    }

    fn read(&self, _: Space, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Err(FaultKind::Unavailable.into())
    }
}

struct Names<'a> {
    catalog: &'a Catalog,
    captured: Vec<(String, FieldId)>,
}

/// `text` without spaces, and with its registers in lower case.
fn normalize(text: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let pieces = text.split_inclusive(|c| !is_word(c)).map(|piece| {
        let lower = piece.to_ascii_lowercase();
        if Register::named(lower.trim_end_matches(|c| !is_word(c))).is_some() { lower } else { piece.into() }
    });
    pieces.collect::<String>().replace(char::is_whitespace, "")
}

impl<'a> Names<'a> {
    fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, captured: catalog.fields.iter().map(|(id, field)| (normalize(&field.name), *id)).collect() }
    }

    fn captured(&self, name: &str) -> Option<Vec<(FieldId, Option<Slot>)>> {
        let name = normalize(name);
        let whole = self.captured.iter().filter(|(known, _)| *known == name).map(|(_, id)| (*id, None));
        let part = |(known, id): &(String, FieldId)| Some((*id, Some(self.part(known, *id, &name)?)));
        [Vec::from_iter(whole), self.captured.iter().filter_map(part).collect()].into_iter().find(|it| !it.is_empty())
    }

    /// Where in the struct or array `whole` the part lies that `text` names: `whole.pid`, `(*q).pid` or `q->pid`.
    fn part(&self, whole: &str, id: FieldId, text: &str) -> Option<Slot> {
        let layout = self.catalog.layouts.get(&id)?;
        let direct = || text.strip_prefix(whole).or_else(|| text.strip_prefix(&format!("({whole})")));
        let through = || Some(format!(".{}", text.strip_prefix(whole.strip_prefix('*')?)?.strip_prefix("->")?));
        layout.slot(&direct().map(String::from).or_else(through).filter(|path| !path.is_empty())?)
    }
}

impl Scope for Names<'_> {
    type Input = Input;
    const HAS_MEMORY: bool = false;

    fn resolve(&self, text: &str) -> Option<Binding<Input>> {
        let index = FIELDS.iter().position(|(name, _)| *name == text);
        let captured = self.captured(text).filter(|_| index.is_none_or(|index| index >= CONSTANT_FIELDS));
        let captured = captured.or_else(|| self.captured(text.strip_prefix(VALUES_PREFIX)?)).unwrap_or_default();
        if captured.is_empty() && index.is_none() {
            let (_, addr, _) = self.catalog.symbols.iter().find(|(name, ..)| is_named(name, text))?;
            return Some(Expr::number(addr.0).into());
        }
        Some(Expr::Input(Input { captured, field: index }).into())
    }

    fn unknown(&self, name: &str) -> String {
        let mut captured: Vec<_> = self.catalog.fields.values().map(|field| field.name.as_str()).collect();
        captured.sort_unstable();
        let symbols = self.catalog.symbols.iter().map(|(name, ..)| name.as_str());
        let known = captured.into_iter().chain(FIELDS.iter().map(|(name, _)| *name)).chain(symbols);
        let nearest = text::suggestion(name, known);
        format!("`{name}` is not a captured value, a field or a symbol of this recording{nearest}")
    }

    fn types(&self) -> Option<&dyn Types> {
        None
    }
}
