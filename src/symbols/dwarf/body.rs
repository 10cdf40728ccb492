//! What lies within one function's code: inlined copies of others, and calls.

use std::sync::Arc;

use gimli::{Operation, constants as dw};

use super::{Body, Computation, Die, Dwarf, Instance, Offset, Passed, Point};

impl Instance {
    fn new(die: &Die, parent: Option<usize>) -> Self {
        let (ranges, view) = (die.ranges(), die.number(dw::DW_AT_GNU_entry_view).unwrap_or(0) as u32);
        let entry = if parent.is_some() { die.address(dw::DW_AT_entry_pc) } else { ranges.first().map(|it| it.start) };
        Self {
            die: die.offset(),
            original: die.original().offset(),
            parent,
            ranges,
            entry: entry.map(|addr| Point { addr, view }),
            declared_at: die.declared_at(),
            called_at: die.called_at(),
        }
    }

    pub fn contains(&self, addr: u64) -> bool {
        self.ranges.iter().any(|range| range.contains(&addr))
    }
}

impl Body {
    fn parse(function: &Die) -> Self {
        let mut body = Self::default();
        // `within` is the instance around an entry; `None` in a nested function.
        function.walk(|entry, within: &mut Option<usize>| {
            let (depth, die) = (entry.depth(), || Die { entry: entry.clone(), ..*function });
            match entry.tag() {
                dw::DW_TAG_subprogram if depth > 0 => *within = None,
                dw::DW_TAG_subprogram | dw::DW_TAG_inlined_subroutine if depth == 0 || within.is_some() => {
                    body.instances.push(Instance::new(&die(), *within));
                    *within = Some(body.instances.len() - 1);
                }
                dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site => {
                    let call = die();
                    let next = call.address(dw::DW_AT_call_return_pc).or_else(|| call.address(dw::DW_AT_low_pc));
                    body.calls.extend(next.map(|next| (next, call.offset())));
                }
                _ => {}
            }
        });
        body
    }

    /// The innermost instance that has `addr`.
    pub fn innermost(&self, addr: u64) -> Option<usize> {
        self.instances.iter().rposition(|instance| instance.contains(addr))
    }

    /// Whether `copy` is a function's tail that GCC has split off and inlined again, and so goes on with the call that
    /// the function began. Such a copy seems to be called where it is declared.
    pub fn is_split_part(&self, copy: &Instance) -> bool {
        copy.called_at.is_some()
            && copy.called_at == copy.declared_at
            && copy.parent.is_some_and(|parent| self.instances[parent].original == copy.original)
    }
}

impl Dwarf {
    pub fn body(&self, function: Offset) -> Arc<Body> {
        self.bodies.get(function, || self.die(function).map(|die| Body::parse(&die)).unwrap_or_default().into())
    }

    /// How the caller, `body`, can work out what it `passed` in the call that returns to `next`.
    pub fn argument(&self, body: &Body, next: u64, passed: Passed) -> Option<Computation<'_>> {
        let is_wanted = |argument: &Die| match passed {
            Passed::Register(number) => argument.computation(dw::DW_AT_location).is_some_and(|location| {
                location.sole_operation() == Some(Operation::Register { register: gimli::Register(number) })
            }),
            Passed::Parameter(parameter) => [dw::DW_AT_call_parameter, dw::DW_AT_abstract_origin]
                .into_iter()
                .filter_map(|name| argument.follow(name))
                .any(|own| Some(own.original().offset()) == self.die(parameter).map(|it| it.original().offset())),
        };
        let argument = self.die(*body.calls.get(&next)?)?.children().into_iter().find(is_wanted)?;
        argument.computation(dw::DW_AT_call_value).or_else(|| argument.computation(dw::DW_AT_GNU_call_site_value))
    }
}
