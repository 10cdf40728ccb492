//! The exports of the branch trace, which are several files each.

use std::path::Path;

use super::Format;
use crate::error::Result;
use crate::pt::exchange::export::{Export, Reader};
use crate::recording::Recording;
use crate::report::Filter;
use crate::report::filter::Matcher;

pub(super) const NEEDS_A_PATH: &str = "this export is several files; name a place for them with -o";

/// Returns how many instructions it wrote.
pub(super) fn write(recording: &Recording, filter: &Filter, format: Format, path: &Path) -> Result<u64> {
    let (trace, matcher) = (recording.branch_trace()?, Matcher::new(recording, filter)?);
    let reader = if format == Format::Perf { Reader::Perf } else { Reader::Lldb };
    let export = Export::new(&trace, reader, &|vcpu, time_ns, addr| matcher.includes_item(vcpu, time_ns, addr))?;
    if format == Format::Perf {
        export.write_perf(path)?
    } else {
        export.write_lldb(path, format == Format::CompactLldb)?
    }
    Ok(export.instructions)
}
