//! Captured values as text that is the same in two builds if they mean the same.

use std::fmt::Write;

use crate::fields::Decoded;
use crate::recording::{Catalog, FieldId};
use crate::value::Value;

/// A number without a type may be an address from here on. Below, a guest's symbols lie among everyday numbers.
const LOWEST_ADDRESS: u64 = 0x10_0000;

pub(super) struct Spelling<'a> {
    pub catalog: &'a Catalog,
    pub ignores_addresses: bool,
    pub time_ns: u64,
}

impl Spelling<'_> {
    pub fn write(&self, field: FieldId, value: &Value, out: &mut String) {
        let symbol = |addr| self.catalog.labels().at(addr, self.time_ns);
        let type_name = self.catalog.fields.get(&field).and_then(|field| field.type_name.as_deref());
        match (self.catalog.layouts.get(&field).and_then(|layout| layout.decode(value, &symbol)), value) {
            (Some(decoded), _) => self.write_decoded(&decoded, out),
            (None, &Value::Unsigned(number)) if type_name.is_none_or(is_for_addresses) && may_be_address(number) => {
                self.write_decoded(&Decoded::Pointer(number, symbol(number)), out)
            }
            _ => self.write_plain(value, out),
        }
    }

    fn write_decoded(&self, decoded: &Decoded, out: &mut String) {
        match decoded {
            Decoded::Pointer(1.., _) if self.ignores_addresses => out.push_str("(address)"),
            Decoded::Pointer(_, Some(symbol)) => out.extend(["<", symbol, ">"]),
            Decoded::Pointer(addr, None) => self.write_plain(&Value::Unsigned(*addr), out),
            Decoded::Value(value) => self.write_plain(value, out),
            Decoded::Struct(members) => {
                self.write_all(members.iter().map(|(name, it)| (Some(name), it)), ['{', '}'], out)
            }
            Decoded::Array(elements) => self.write_all(elements.iter().map(|it| (None, it)), ['[', ']'], out),
        }
    }

    fn write_all<'d>(
        &self,
        parts: impl Iterator<Item = (Option<&'d String>, &'d Decoded)>,
        [open, close]: [char; 2],
        out: &mut String,
    ) {
        out.push(open);
        for (index, (name, part)) in parts.enumerate() {
            out.push_str(if index > 0 { ", " } else { "" });
            out.extend(name.into_iter().flat_map(|name| [name, "="]));
            self.write_decoded(part, out);
        }
        out.push(close);
    }

    fn write_plain(&self, value: &Value, out: &mut String) {
        let _ = match value {
            Value::Fault(fault) if self.ignores_addresses => write!(out, "<{}>", fault.kind),
            // Kernels keep addresses in plain integers too.
            Value::Unsigned(number) if self.ignores_addresses && is_in_upper_half(*number) => write!(out, "(address)"),
            Value::Text(text) => write!(out, "{text:?}"),
            other => write!(out, "{other}"),
        };
    }
}

fn is_for_addresses(type_name: &str) -> bool {
    type_name.ends_with('*') || type_name.contains("intptr") || type_name.contains("addr")
}

/// The last pages hold small negative numbers.
fn is_in_upper_half(number: u64) -> bool {
    (0xffff_8000_0000_0000..0xffff_ffff_ffff_0000).contains(&number)
}

fn may_be_address(number: u64) -> bool {
    let is_negative_int = (0xffff_0000..=0xffff_ffff).contains(&number);
    (LOWEST_ADDRESS..1 << 47).contains(&number) && !is_negative_int || is_in_upper_half(number)
}
