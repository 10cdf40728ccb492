//! C++ and Rust names as their source code spells them.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// A short mangled name can stand for an exponentially long one.
pub(super) const MAX_NAME: usize = 4096;

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME { Err(fmt::Error) } else { Ok(()) }
    }
}

fn cpp(raw: &str, options: DemangleOptions) -> Option<String> {
    let mut name = Bounded::default();
    let symbol = cpp_demangle::Symbol::new(Some(raw).filter(|raw| raw.starts_with("_Z"))?).ok()?;
    symbol.structured_demangle(&mut name, &options).ok().map(|()| name.0)
}

/// Without parameters or hash, but with a suffix such as `.cold`. `None` if `raw` is not mangled.
pub(super) fn short(raw: &str) -> Option<String> {
    if !raw.starts_with("_Z") && !raw.starts_with("_R") || raw.len() > MAX_NAME {
        return None;
    } else if let Ok(rust) = rustc_demangle::try_demangle(raw) {
        let mut name = Bounded::default();
        return write!(name, "{rust:#}").ok().map(|()| name.0);
    }
    let (mangled, suffix) = raw.split_at(raw.find('.').unwrap_or(raw.len()));
    Some(cpp(mangled, DemangleOptions::new().no_params().no_return_type())? + suffix)
}

/// A C++ function's name with its parameters.
pub(crate) fn signature(raw: &str) -> Option<String> {
    cpp(raw, DemangleOptions::new().no_return_type()).filter(|_| rustc_demangle::try_demangle(raw).is_err())
}

/// Whether `raw` is the C++ function `signature`, spaces aside, with or without its return type.
pub(crate) fn has_signature(raw: &str, signature: &str) -> bool {
    let spellings = [DemangleOptions::new(), DemangleOptions::new().no_return_type()];
    spellings.into_iter().filter_map(|options| cpp(raw, options)).any(|full| comparable(&full) == comparable(signature))
}

/// Without spaces, and with each `const char *` as `char const *`.
fn comparable(signature: &str) -> String {
    let parts = signature.split_inclusive(['(', '<', ',']).map(|part| match part.trim_start().strip_prefix("const ") {
        Some(rest) => {
            let (base, declarator) = rest.split_at(rest.find(['*', '&', ',', ')', '>']).unwrap_or(rest.len()));
            format!("{base}const{declarator}")
        }
        None => part.into(),
    });
    String::from_iter(parts).replace(' ', "")
}

/// The name in a C++ signature.
pub(super) fn without_parameters(signature: &str) -> &str {
    let is_parameters = |(at, _): &(usize, &str)| {
        *at > 0 && !signature[..*at].ends_with("operator") && !signature[..*at].ends_with("::")
    };
    signature.match_indices('(').find(is_parameters).map_or(signature, |(at, _)| signature[..at].trim_end())
}

/// Whether the function `name` is the one `asked` for, in either of Rust's manglings, with or without generic arguments.
pub(crate) fn answers_to(name: &str, asked: &str) -> bool {
    name == asked
        || [true, false]
            .into_iter()
            .any(|keeps| respell(name, keeps).replace(' ', "") == respell(asked, true).replace(' ', ""))
}

/// `name` without generic arguments, and spelt alike for both of Rust's manglings.
pub(crate) fn bare(name: &str) -> Cow<'_, str> {
    if name.contains(['<', '{', '[']) { respell(name, false).into() } else { name.into() }
}

/// Turns `<T>::f` and `m::<impl T>::f` into `T::f`, and `m::<impl Trait for T>::f` into `<T as Trait>::f`.
fn respell(name: &str, keeps_arguments: bool) -> String {
    let (mut spelt, mut rest) = (String::new(), name);
    while let Some(start) = rest.find(['<', '{', '[']).filter(|_| name.len() <= MAX_NAME) {
        spelt += &rest[..start];
        let is_operator = spelt.trim_end_matches('<').ends_with("operator");
        let Some(length) = bracketed(&rest[start..]).filter(|_| !is_operator) else {
            (spelt, rest) = (spelt + &rest[start..=start], &rest[start + 1..]);
            continue;
        };
        let (whole, inner) = (&rest[start..start + length], &rest[start + 1..start + length - 1]);
        let path_start = spelt.trim_end_matches(|c: char| c.is_alphanumeric() || "_:".contains(c)).len();
        let respelt = |part| respell(part, keeps_arguments);
        match whole.as_bytes()[0] {
            b'{' => spelt += if inner.trim_start_matches('{').starts_with("closure") { "{closure}" } else { whole },
            b'[' if inner.starts_with("abi:") => {}
            b'[' => spelt += &format!("[{}]", respelt(inner)),
            _ if let Some(implemented) = inner.strip_prefix("impl ").filter(|_| spelt.ends_with("::")) => {
                spelt.truncate(path_start);
                spelt += &implemented.split_once(" for ").map_or_else(
                    || respelt(implemented),
                    |(what, ty)| format!("<{} as {}>", respelt(ty), respelt(what)),
                );
            }
            _ if path_start == spelt.len() && !spelt.ends_with(['}', ')']) && !spelt.contains("operator") => {
                let inner = respelt(inner);
                spelt += &if inner.contains(" as ") { format!("<{inner}>") } else { inner };
            }
            _ => {
                spelt.truncate(spelt.trim_end().trim_end_matches("::").len());
                spelt.extend(keeps_arguments.then(|| format!("<{}>", respelt(inner))));
            }
        }
        rest = &rest[start + length..];
    }
    spelt + rest
}

/// The length of the brackets that `text` starts with, and of all between them.
fn bracketed(text: &str) -> Option<usize> {
    let (bytes, mut depth) = (text.as_bytes(), 0);
    let open = bytes[0];
    let close = match open {
        b'<' => b'>',
        b'[' => b']',
        _ => b'}',
    };
    let closes = |at: &usize| {
        depth += i32::from(bytes[*at] == open) - i32::from(bytes[*at] == close && !text[..*at].ends_with('-'));
        depth == 0
    };
    (0..bytes.len()).filter(|at| text.is_char_boundary(*at)).find(closes).map(|end| end + 1)
}
