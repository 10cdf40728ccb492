//! What DWARF says about a function's parameters.

use gimli::{AttributeValue, DwLang, Expression, Operation, Reader as _, constants as dw};

use super::{Die, Dwarf, Reader};
use crate::expr::types::TypeId;

pub(in crate::symbols) struct Function {
    pub parameters: Vec<Declared>,
    /// `None` for void.
    pub result: Option<TypeId>,
    pub is_rust: bool,
    /// Nothing says that it departs from the usual calling convention.
    pub is_conventional: bool,
    /// Callers widen its `float` arguments, as in C before prototypes.
    pub is_old_style: bool,
}

pub(in crate::symbols) struct Declared {
    pub name: String,
    pub ty: TypeId,
    pub place: Place,
    /// `place` is stated for the entry in particular, and not for the function's body as a whole.
    pub is_exact: bool,
}

/// Where a parameter is said to be. Registers have DWARF's numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::symbols) enum Place {
    Register(u16),
    /// A register points at it.
    Behind(u16),
    Constant(u64),
    /// This far from the caller's stack pointer.
    Call(i64),
    /// Somewhere in the function's frame.
    Frame,
    Unknown,
}

impl Dwarf {
    /// The function that starts at `entry`. `file` is the number that goes into its types' ids.
    pub fn function(&self, entry: u64, file: usize) -> Option<Function> {
        let die = self.die(*self.index().functions.get(&entry)?)?;
        let root = die.origins().last()?.root()?;
        if root.language() == Some(dw::DW_LANG_Mips_Assembler) {
            return None;
        }
        let type_of = |die: &Die<'_>| die.origins().find_map(|origin| Some(origin.follow(dw::DW_AT_type)?.offset()));
        let frame_base = die.entry.attr_value(dw::DW_AT_frame_base).and_then(|base| base.exprloc_value());
        let counts_from_call =
            matches!(frame_base.map(|base| die.operations(base)).as_deref(), Some([Operation::CallFrameCFA]));
        // A copy of a function may list its parameters in any order, and only some of them.
        let present = die.parameters();
        let original = die.origins().find(|origin| !origin.entry.has_attr(dw::DW_AT_abstract_origin))?;
        let mut parameters = Vec::new();
        for declared in original.parameters() {
            let copy = present.iter().find(|copy| copy.origins().any(|origin| origin.offset() == declared.offset()));
            let name = declared.name().unwrap_or_else(|| format!("arg{}", parameters.len()));
            if copy.is_some() || !matches!(&*name, "__in_chrg" | "__vtt_parm") {
                let (place, is_exact) =
                    copy.and_then(|copy| copy.place(entry, counts_from_call)).unwrap_or((Place::Unknown, false));
                parameters.push(Declared { name, ty: self.die(type_of(&declared)?)?.type_id(file), place, is_exact });
            }
        }
        let convention = die.origins().find_map(|origin| origin.number(dw::DW_AT_calling_convention));
        let producer = root.string(dw::DW_AT_producer).unwrap_or_default();
        let result = type_of(&die).and_then(|offset| self.die(offset)).filter(|ty| ty.clone().resolved().is_some());
        Some(Function {
            parameters,
            result: result.map(|ty| ty.type_id(file)),
            is_rust: root.language() == Some(dw::DW_LANG_Rust),
            is_conventional: convention.is_none_or(|number| number == u64::from(dw::DW_CC_normal.0))
                && !["-mregparm", "-mabi=ms"].iter().any(|flag| producer.contains(flag)),
            is_old_style: root.is_c() && !die.origins().any(|origin| origin.flag(dw::DW_AT_prototyped)),
        })
    }
}

impl Die<'_> {
    fn root(&self) -> Option<Self> {
        Some(Self { entry: self.unit.entry(self.unit.header.root_offset()).ok()?, ..*self })
    }

    fn language(&self) -> Option<DwLang> {
        self.root()?.number(dw::DW_AT_language).map(|number| DwLang(number as u16))
    }

    pub(super) fn is_c(&self) -> bool {
        matches!(
            self.language(),
            Some(dw::DW_LANG_C | dw::DW_LANG_C89 | dw::DW_LANG_C99 | dw::DW_LANG_C11 | dw::DW_LANG_C17)
        )
    }

    fn parameters(&self) -> Vec<Self> {
        const MAX_PARAMETERS: usize = 256;
        let unpack = |child: Self| {
            if child.tag() == dw::DW_TAG_GNU_formal_parameter_pack { child.children() } else { vec![child] }
        };
        let all = self.children().into_iter().flat_map(unpack);
        all.filter(|child| child.tag() == dw::DW_TAG_formal_parameter).take(MAX_PARAMETERS).collect()
    }

    /// The first few operations, which is all that a simple location has.
    fn operations(&self, expression: Expression<Reader>) -> Vec<Operation<Reader>> {
        let mut rest = expression.0;
        let next =
            || (!rest.is_empty()).then(|| Operation::parse(&mut rest, self.unit.encoding()).unwrap_or(Operation::Nop));
        std::iter::from_fn(next).take(3).collect()
    }

    /// Where the parameter is at `entry`, and whether that is said of `entry` in particular.
    fn place(&self, entry: u64, counts_from_call: bool) -> Option<(Place, bool)> {
        if let Some(constant) = self.number(dw::DW_AT_const_value) {
            return Some((Place::Constant(constant), true));
        }
        let (expression, is_exact) = match self.entry.attr_value(dw::DW_AT_location)? {
            AttributeValue::Exprloc(expression) => (expression, false),
            list => {
                let mut list = self.unit.attr_locations(list).ok()??;
                let mut entries = std::iter::from_fn(|| list.next().ok()?);
                (entries.find(|found| (found.range.begin..found.range.end).contains(&entry))?.data, true)
            }
        };
        let place = match self.operations(expression)[..] {
            [Operation::Register { register }] => Place::Register(register.0),
            [Operation::RegisterOffset { register, offset: 0, .. }] => Place::Behind(register.0),
            [Operation::UnsignedConstant { value }, Operation::StackValue] => Place::Constant(value),
            [Operation::SignedConstant { value }, Operation::StackValue] => Place::Constant(value as u64),
            [Operation::FrameOffset { offset }] if counts_from_call => Place::Call(offset),
            [Operation::FrameOffset { .. }, ..] => Place::Frame,
            _ => Place::Unknown,
        };
        Some((place, is_exact))
    }
}
