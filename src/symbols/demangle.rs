//! C++ and Rust names as their source code spells them.

use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// A short mangled name can stand for an exponentially long one.
const MAX_NAME: usize = 4096;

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
