//! What is read from DWARF once and then kept.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};

/// Names an entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Offset(pub(super) usize);

/// A point in the code. Statements that left no instruction share an address, and GCC numbers these views of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Point {
    pub addr: u64,
    pub view: u32,
}

impl Point {
    /// After all statements at `addr`: what its instruction sees.
    pub fn instruction(addr: u64) -> Self {
        Self { addr, view: u32::MAX }
    }
}

/// A place in the source code. Line 0 is for code that comes from none, and column 0 for an unknown one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(in crate::symbols) struct Coordinates {
    pub file: Arc<Path>,
    pub line: u32,
    pub column: u32,
}

/// Several rows may share an address. The last is that of the instruction; the others are of statements that left none.
#[derive(Debug, Clone)]
pub(in crate::symbols) struct Row {
    pub point: Point,
    pub at: Coordinates,
    pub is_statement: bool,
    pub ends_prologue: bool,
}

#[derive(Default)]
pub(super) struct LineTable {
    /// By their numbers.
    pub(super) files: Vec<Option<Arc<Path>>>,
    /// Runs of rows whose addresses do not fall, by their first address.
    pub(super) sequences: Vec<Vec<Row>>,
}

#[derive(Default)]
pub(in crate::symbols) struct Body {
    /// The function itself, then the copies within it, each after the one that holds it.
    pub instances: Vec<Instance>,
    /// Calls by their return addresses.
    pub(super) calls: FxHashMap<u64, Offset>,
}

/// The code of a function, on its own or inlined.
pub(in crate::symbols) struct Instance {
    pub die: Offset,
    /// The function as the source defines it, which all of its instances share.
    pub original: Offset,
    /// The instance that it is inlined into.
    pub parent: Option<usize>,
    pub ranges: Vec<Range<u64>>,
    /// Where it starts, if the compiler says. GCC does, but only for one copy of code that it has duplicated.
    pub entry: Option<Point>,
    pub declared_at: Option<Coordinates>,
    pub called_at: Option<Coordinates>,
}

/// What a caller passes.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::symbols) enum Passed {
    /// In the register that DWARF gives this number.
    Register(u16),
    /// For a parameter that the callee no longer takes.
    Parameter(Offset),
}

#[derive(Default)]
pub(super) struct Index {
    /// Each part of each function, by address.
    pub(super) parts: Vec<(Range<u64>, Offset)>,
    /// The functions that hold inlined copies, by what the copies refer to.
    pub(super) containers: FxHashMap<Offset, Vec<Offset>>,
    /// The namespaces and classes around the functions and scattered variables that have no mangled name, as `a::b::`.
    pub(super) qualifiers: FxHashMap<Offset, Arc<str>>,
    /// Functions that have a definition but no code of their own, as when they are folded into another.
    pub(super) codeless: Vec<Offset>,
    /// The variables that have a fixed address.
    pub(super) statics: Vec<(Offset, u64)>,
    /// The same with those within functions, by address.
    pub(super) by_address: Vec<(u64, Offset)>,
    /// The variables outside any function that have a value but no one address.
    pub(super) scattered: Vec<Offset>,
    /// The starts of the units in which something has a type.
    pub(super) typed_units: FxHashSet<usize>,
    /// Complete structs, classes, unions and enums, by name; `None` if several of different sizes share it.
    pub definitions: FxHashMap<String, Option<(Offset, Option<u64>)>>,
    /// By their names without generic arguments.
    pub(super) inlined: OnceLock<FxHashMap<String, Vec<Inlined>>>,
    pub(super) statics_by_name: OnceLock<FxHashMap<String, Vec<Static>>>,
    pub(super) scattered_by_name: OnceLock<FxHashMap<String, Vec<Offset>>>,
}

/// A function that has been inlined somewhere.
pub(in crate::symbols) struct Inlined {
    /// As a symbol of it would be called.
    pub name: String,
    pub mangled: Option<String>,
    pub original: Offset,
    /// The functions that hold its copies.
    pub containers: Vec<Offset>,
}

/// A variable that has a fixed address.
pub(in crate::symbols) struct Static {
    pub addr: u64,
    /// The unit that defines it.
    pub unit: Offset,
    pub is_external: bool,
}
