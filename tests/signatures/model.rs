//! Random functions, and the values that they are called with.

use fastrand::Rng;

/// Each function is called from so many places.
pub const CALLS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    C { is_64: bool },
    Rust,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Int {
        bits: u32,
        signed: bool,
    },
    Bool,
    Float {
        bits: u32,
    },
    /// Both of its halves are the number.
    Int128,
    /// To a 64-bit integer.
    Pointer,
    /// These two only take room, and move what follows them.
    LongDouble,
    Vector,
    Str,
    /// Of two 64-bit integers, the second of which is the number.
    Slice,
    /// `None` for a multiple of 3.
    Option {
        bits: u32,
    },
    /// `Err` for a multiple of 3.
    Result {
        bits: u32,
    },
}

/// A value of its own, or a member of a struct.
pub struct Leaf {
    pub kind: Kind,
    /// Its numbers are at `id`, `id + 1` and so on in the program's table, one for each call.
    pub id: usize,
}

pub struct Value {
    pub leaves: Vec<Leaf>,
    pub is_struct: bool,
    pub usage: Usage,
}

/// What is done with a parameter by its function, or with a result by its callers.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Read,
    /// Only its first member is read.
    Partly,
    Ignored,
    AddressTaken,
    /// It is changed before it is read.
    Changed,
    /// It is the same literal in every call.
    Constant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Linkage {
    External,
    /// The optimiser sees all of its calls, and may rewrite it.
    Local,
    Inline,
}

pub struct Function {
    pub parameters: Vec<Value>,
    pub result: Option<Value>,
    pub linkage: Linkage,
    /// A calling convention, as C spells it.
    pub attribute: Option<&'static str>,
}

pub struct Program {
    pub functions: Vec<Function>,
    pub numbers: Vec<u64>,
}

impl Kind {
    fn random(language: Language, rng: &mut Rng, is_member: bool) -> Self {
        let (bits, is_c_64) = (8 << rng.u32(..4), language == Language::C { is_64: true });
        match rng.u32(..if is_member { 14 } else { 20 }) {
            10 => Self::Bool,
            11..14 => Self::Float { bits: 32 << rng.u32(..2) },
            14 => Self::Pointer,
            15 if is_c_64 || language == Language::Rust => Self::Int128,
            16 if language == Language::Rust => Self::Str,
            17 if language == Language::Rust => Self::Slice,
            18 if language == Language::Rust => Self::Option { bits },
            19 if language == Language::Rust => Self::Result { bits },
            16 => Self::LongDouble,
            17 if is_c_64 => Self::Vector,
            _ => Self::Int { bits, signed: rng.bool() },
        }
    }

    /// `random` as a number that this kind holds exactly.
    fn narrow(self, random: u64) -> u64 {
        match self {
            Self::Int { bits, signed: true } => (random as i64 >> (64 - bits)) as u64,
            Self::Int { bits, .. } | Self::Option { bits } | Self::Result { bits } => random >> (64 - bits),
            Self::Bool => random >> 63,
            Self::Float { .. } | Self::LongDouble | Self::Vector | Self::Str => random >> 48,
            Self::Int128 | Self::Pointer | Self::Slice => random >> 1,
        }
    }

    /// What the guest reports for a value that stands for `number`.
    pub fn reported(self, number: u64) -> u64 {
        match self {
            Self::Option { .. } if number.is_multiple_of(3) => 0,
            Self::Str => format!("s{number}").len() as u64,
            _ => number,
        }
    }

    /// The same value as a debugger should show it, with integers in decimal. `None` if it is not compared.
    pub fn shown(self, number: u64) -> Option<String> {
        Some(match self {
            Self::LongDouble | Self::Vector => return None,
            Self::Int { signed: true, .. } => (number as i64).to_string(),
            Self::Float { .. } => format!("{number}.5"),
            Self::Int128 => (u128::from(number) << 64 | u128::from(number)).to_string(),
            Self::Str => format!("s{number}"),
            Self::Option { .. } if number.is_multiple_of(3) => "None".into(),
            Self::Option { .. } => format!("Some({number})"),
            Self::Result { .. } => format!("{}({number})", if number.is_multiple_of(3) { "Err" } else { "Ok" }),
            _ => number.to_string(),
        })
    }
}

impl Value {
    /// The expression for each leaf of the value `name`.
    pub fn paths(&self, name: &str) -> impl Iterator<Item = (String, &Leaf)> {
        self.leaves.iter().enumerate().map(move |(index, leaf)| match leaf.kind {
            _ if self.is_struct => (format!("{name}.m{index}"), leaf),
            Kind::Pointer => (format!("*{name}"), leaf),
            Kind::Slice => (format!("{name}[1]"), leaf),
            _ => (name.into(), leaf),
        })
    }

    /// Those that the guest reports.
    pub fn read_paths(&self, name: &str) -> impl Iterator<Item = (String, &Leaf)> {
        let count = match self.usage {
            Usage::Ignored => 0,
            Usage::Partly => 1,
            _ => usize::MAX,
        };
        self.paths(name).take(count)
    }
}

impl Program {
    pub fn random(language: Language, count: usize, seed: u64) -> Self {
        let (mut program, rng) = (Self { functions: Vec::new(), numbers: Vec::new() }, &mut Rng::with_seed(seed));
        let attributes: &[&str] = match language {
            Language::C { is_64: true } => &["ms_abi"],
            Language::C { is_64: false } => &["regparm(1)", "regparm(2)", "regparm(3)", "fastcall", "stdcall"],
            Language::Rust => &[],
        };
        for _ in 0..count {
            let function = Function {
                parameters: (0..rng.usize(..10)).map(|_| program.value(language, rng, false)).collect(),
                result: (rng.u32(..6) > 0).then(|| program.value(language, rng, true)),
                linkage: [Linkage::External, Linkage::External, Linkage::Local, Linkage::Local, Linkage::Inline]
                    [rng.usize(..5)],
                attribute: rng.choice(attributes).copied().filter(|_| rng.u32(..3) == 0),
            };
            program.functions.push(function);
        }
        program
    }

    fn value(&mut self, language: Language, rng: &mut Rng, is_result: bool) -> Value {
        let is_struct = rng.u32(..4) == 0;
        let kinds = Vec::from_iter(
            (0..if is_struct { rng.usize(1..=5) } else { 1 }).map(|_| Kind::random(language, rng, is_struct)),
        );
        let usage = match rng.u32(..12) {
            0 => Usage::Ignored,
            1 => Usage::Constant,
            2 | 3 if is_struct => Usage::Partly,
            4 if !is_result => Usage::AddressTaken,
            5 if !is_result && !is_struct && matches!(kinds[0], Kind::Int { signed: false, .. }) => Usage::Changed,
            _ => Usage::Read,
        };
        let leaf = |kind: Kind| {
            let (id, first) = (self.numbers.len(), kind.narrow(rng.u64(..)));
            let is_fixed = is_result || usage == Usage::Constant;
            self.numbers
                .extend((0..CALLS).map(|call| if is_fixed || call == 0 { first } else { kind.narrow(rng.u64(..)) }));
            Leaf { kind, id }
        };
        Value { leaves: kinds.into_iter().map(leaf).collect(), is_struct, usage }
    }
}
