//! Types. A [`TypeId`] holds a file, an entry's offset, and how many dimensions of an array are already indexed.

use gimli::{DwTag, Operation, constants as dw};

use super::{Die, Dwarf, MAX_CHAIN, Offset};
use crate::expr::Int;
use crate::expr::types::{Member, Shape, Type, TypeId, Variant, Variants, Wide, declarator};

const FILE_SHIFT: u32 = 56;
const DIMENSION_SHIFT: u32 = 40;

/// What C++ lets a call do with a class.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::symbols) enum Passing {
    Copied,
    Unknown,
    ByReference,
}

pub(super) fn is_record(tag: DwTag) -> bool {
    matches!(tag, dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type)
}

fn is_reference(tag: DwTag) -> bool {
    matches!(tag, dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type)
}

fn is_pointer(tag: DwTag) -> bool {
    tag == dw::DW_TAG_pointer_type || is_reference(tag)
}

fn qualifier(tag: DwTag) -> Option<&'static str> {
    match tag {
        dw::DW_TAG_const_type => Some("const"),
        dw::DW_TAG_volatile_type => Some("volatile"),
        dw::DW_TAG_restrict_type => Some("restrict"),
        dw::DW_TAG_atomic_type => Some("_Atomic"),
        _ => None,
    }
}

/// The number of the file that describes a type.
pub(in crate::symbols) fn file_of(id: TypeId) -> usize {
    id.0 >> FILE_SHIFT
}

impl Dwarf {
    /// The struct, class, union or enum called `name`.
    pub fn type_named(&self, name: &str) -> Option<TypeId> {
        Some(self.definition(name)?.type_id())
    }

    fn definition(&self, name: &str) -> Option<Die<'_>> {
        self.die(self.index().definitions.get(name)?.as_ref()?.0)
    }

    /// With the number of dimensions that are already indexed.
    fn type_entry(&self, id: TypeId) -> Option<(Die<'_>, usize)> {
        Some((self.die(Offset(id.0 % (1 << DIMENSION_SHIFT)))?, (id.0 % (1 << FILE_SHIFT)) >> DIMENSION_SHIFT))
    }

    pub fn passing(&self, id: TypeId) -> Option<Passing> {
        Some(self.type_entry(id)?.0.resolved()?.passing())
    }

    /// The greatest alignment that the type, or a member of it, asks for.
    pub fn stated_alignment(&self, id: TypeId) -> Option<u64> {
        let with_members =
            |die: Die<'_>| die.children().iter().chain([&die]).filter_map(|it| it.number(dw::DW_AT_alignment)).max();
        self.type_entry(id)?.0.aliases().filter_map(with_members).max()
    }

    pub fn describe(&self, id: TypeId) -> Option<Type> {
        let (die, indexed) = self.type_entry(id)?;
        let die = die.resolved()?;
        let size = die.size(indexed, MAX_CHAIN).unwrap_or(0);
        Some(Type { size, shape: die.shape(indexed, size).unwrap_or(Shape::Opaque) })
    }

    pub fn type_name(&self, id: TypeId) -> Option<String> {
        self.type_entry(id).map(|(die, indexed)| die.spelling(indexed, MAX_CHAIN))
    }
}

impl<'d> Die<'d> {
    pub(super) fn type_id(&self) -> TypeId {
        TypeId(self.dwarf.file << FILE_SHIFT | self.offset().0)
    }

    fn target(&self) -> Option<Self> {
        self.follow(dw::DW_AT_type)
    }

    fn is_alias(&self) -> bool {
        self.tag() == dw::DW_TAG_typedef || qualifier(self.tag()).is_some()
    }

    fn aliases(self) -> impl Iterator<Item = Self> + use<'d> {
        std::iter::successors(Some(self), |die| die.is_alias().then(|| die.target())?).take(MAX_CHAIN)
    }

    /// The type behind typedefs, qualifiers and declarations; `None` for void.
    pub(super) fn resolved(self) -> Option<Self> {
        let die = self.aliases().find(|die| !die.is_alias())?;
        let definition = || die.dwarf.definition(&die.name()?);
        die.flag(dw::DW_AT_declaration).then(definition).flatten().or(Some(die))
    }

    fn children_tagged(&self, tag: DwTag) -> impl Iterator<Item = Self> {
        self.children().into_iter().filter(move |child| child.tag() == tag)
    }

    /// An array's lengths, outermost first.
    fn dimensions(&self) -> Vec<Option<u64>> {
        let length = |range: Self| {
            range.number(dw::DW_AT_count).or_else(|| Some(range.number(dw::DW_AT_upper_bound)?.wrapping_add(1)))
        };
        self.children_tagged(dw::DW_TAG_subrange_type).map(length).take(MAX_CHAIN).collect()
    }

    fn size(&self, indexed: usize, depth: usize) -> Option<u64> {
        let of_target = || self.target()?.resolved()?.size(0, depth.checked_sub(1)?);
        match self.tag() {
            dw::DW_TAG_array_type => {
                let mut lengths = self.dimensions().into_iter().skip(indexed);
                lengths.try_fold(of_target()?, |size, length| size.checked_mul(length?))
            }
            tag if is_pointer(tag) => Some(self.unit.parsed.header.address_size().into()),
            _ => self.number(dw::DW_AT_byte_size).or_else(of_target),
        }
    }

    fn is_signed(&self) -> bool {
        matches!(self.encoding(), Some(dw::DW_ATE_signed | dw::DW_ATE_signed_char))
    }

    fn shape(&self, indexed: usize, size: u64) -> Option<Shape> {
        let int = |signed| (1..=8).contains(&size).then(|| Int { bits: size as u32 * 8, signed });
        Some(match self.tag() {
            dw::DW_TAG_base_type => match self.encoding()? {
                dw::DW_ATE_float if matches!(size, 4 | 8) => Shape::Float,
                dw::DW_ATE_signed_char | dw::DW_ATE_unsigned_char if self.name()? == "char" => Shape::Char,
                dw::DW_ATE_float if size > 8 && self.name()? == "long double" => Shape::Wide(Wide::X87),
                dw::DW_ATE_float => Shape::Wide(Wide::Vector),
                dw::DW_ATE_complex_float => Shape::Wide(Wide::Complex),
                dw::DW_ATE_signed | dw::DW_ATE_unsigned if size == 16 => Shape::Wide(Wide::Int),
                dw::DW_ATE_decimal_float => return None,
                _ => Shape::Int(int(self.is_signed())?),
            },
            dw::DW_TAG_enumeration_type => {
                let signed =
                    self.is_signed() || self.target().and_then(Self::resolved).is_some_and(|base| base.is_signed());
                let int = int(signed)?;
                let unused = if signed { 64 - int.bits } else { 0 };
                let enumerator = |child: &Self| {
                    Some(((child.number(dw::DW_AT_const_value)? as i64) << unused >> unused, child.name()?))
                };
                Shape::Enum(int, self.children().iter().filter_map(enumerator).collect())
            }
            dw::DW_TAG_array_type if self.flag(dw::DW_AT_GNU_vector) => Shape::Wide(Wide::Vector),
            dw::DW_TAG_array_type if indexed + 1 < self.dimensions().len() => {
                Shape::Array(TypeId(self.type_id().0 | (indexed + 1) << DIMENSION_SHIFT))
            }
            dw::DW_TAG_array_type => Shape::Array(self.target()?.type_id()),
            tag if is_pointer(tag) => Shape::Pointer(self.target().map(|target| target.type_id())),
            tag if is_record(tag) && !self.flag(dw::DW_AT_declaration) => {
                let children = self.children();
                match children.iter().find(|child| child.tag() == dw::DW_TAG_variant_part) {
                    Some(part) => Shape::Variants(part.variants()?),
                    None => Shape::Record(children.iter().filter_map(|child| child.member()).collect()),
                }
            }
            _ => return None,
        })
    }

    fn variants(&self) -> Option<Variants> {
        let variant = |variant: Self| {
            let data = variant.children().iter().find_map(|child| child.member())?;
            let tag = variant.number(dw::DW_AT_discr_value);
            (tag.is_some() || !variant.entry.has_attr(dw::DW_AT_discr_value)).then_some(Variant { tag, data })
        };
        let all = self.children_tagged(dw::DW_TAG_variant).map(variant).collect::<Option<_>>()?;
        Some(Variants { tag: self.follow(dw::DW_AT_discr).and_then(|tag| tag.member()), all })
    }

    fn member(&self) -> Option<Member> {
        if !matches!(self.tag(), dw::DW_TAG_member | dw::DW_TAG_inheritance) || self.flag(dw::DW_AT_declaration) {
            return None;
        }
        let ty = self.target()?;
        let bits = self.number(dw::DW_AT_bit_size);
        let start = match self.computation(dw::DW_AT_data_member_location).map(|it| it.sole_operation()) {
            // DWARF 2 gives every offset so.
            Some(Some(Operation::PlusConstant { value })) => value.checked_mul(8)?,
            // A virtual base class has no fixed place.
            Some(_) => return None,
            None => match self.number(dw::DW_AT_data_member_location) {
                Some(offset) => offset.checked_mul(8)?,
                None => self.number(dw::DW_AT_data_bit_offset).unwrap_or(0),
            },
        };
        // Before DWARF 5, a bit field is placed from the top of its storage unit.
        let unit = || self.number(dw::DW_AT_byte_size).or_else(|| ty.clone().resolved()?.size(0, MAX_CHAIN));
        let within = self.number(dw::DW_AT_bit_offset).zip(bits).and_then(|found| Some((found, unit()?)));
        let within =
            within.map_or(0, |((from_top, bits), size)| size.wrapping_mul(8).wrapping_sub(from_top).wrapping_sub(bits));
        let (name, bits) = (self.name().unwrap_or_default(), bits.map(|bits| bits.min(64) as u32));
        Some(Member { name, ty: ty.type_id(), bit_offset: start.wrapping_add(within), bits })
    }

    fn passing(&self) -> Passing {
        let own_name = self.name().unwrap_or_default();
        let of_child = |child: &Self| {
            let name = child.name().unwrap_or_default();
            let is_written = child.tag() == dw::DW_TAG_subprogram
                && !child.flag(dw::DW_AT_artificial)
                && child.number(dw::DW_AT_defaulted) != Some(dw::DW_DEFAULTED_in_class.0.into());
            let takes_reference = || {
                let mut types = child.children().into_iter().filter_map(|parameter| parameter.target()?.resolved());
                types.any(|ty| is_reference(ty.tag()))
            };
            let is_virtual = child.number(dw::DW_AT_virtuality) > Some(0) || name.starts_with("_vptr");
            if is_virtual || is_written && name.starts_with('~') {
                Passing::ByReference
            } else if is_written && own_name.split('<').next() == Some(&name) && takes_reference() {
                Passing::Unknown
            } else {
                Passing::Copied
            }
        };
        match self.number(dw::DW_AT_calling_convention).map(|number| gimli::DwCc(number as u8)) {
            Some(dw::DW_CC_pass_by_reference) => Passing::ByReference,
            Some(dw::DW_CC_pass_by_value) => Passing::Copied,
            _ => self.children().iter().map(of_child).max().unwrap_or(Passing::Copied),
        }
    }

    fn spelling(&self, indexed: usize, depth: usize) -> String {
        let target = || match (self.target(), depth) {
            (None, _) => "void".into(),
            (Some(_), 0) => "?".into(),
            (Some(target), _) => target.spelling(0, depth - 1),
        };
        let after = |mark| declarator(&target(), mark);
        let keyword = match self.tag() {
            dw::DW_TAG_structure_type => Some("struct"),
            dw::DW_TAG_class_type => Some("class"),
            dw::DW_TAG_union_type => Some("union"),
            dw::DW_TAG_enumeration_type => Some("enum"),
            _ => None,
        };
        match (self.name(), keyword, qualifier(self.tag())) {
            (Some(name), Some(keyword), _) if self.is_c() => format!("{keyword} {name}"),
            (Some(name), ..) => name,
            (_, Some(keyword), _) => format!("{keyword} {{...}}"),
            (.., Some(word)) if self.target().is_some_and(|target| is_pointer(target.tag())) => after(word),
            (.., Some(word)) => format!("{word} {}", target()),
            _ => match self.tag() {
                dw::DW_TAG_pointer_type => after("*"),
                dw::DW_TAG_reference_type => after("&"),
                dw::DW_TAG_rvalue_reference_type => after("&&"),
                dw::DW_TAG_subroutine_type => after("(...)"),
                dw::DW_TAG_array_type => self.dimensions().iter().skip(indexed).fold(target(), |text, length| {
                    format!("{text}[{}]", length.map(|length| length.to_string()).unwrap_or_default())
                }),
                _ => "?".into(),
            },
        }
    }
}
